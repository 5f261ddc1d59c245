/* One connection of a meeting: frames on a nonblocking socket, most of them Noise messages.
 *
 *   0 magic (4 bytes)   4 version   5 kind   6 length of the body (2 bytes)
 *
 * Every version keeps this header, so that each side can name the other's. */
#pragma once

#include "base/cursor.h"
#include "cm/noise.h"

enum { MEET_VERSION = 1, FRAME_HEADER = 8, FRAME_BODY_MAX = 4096 };
enum { PAYLOAD_MAX = FRAME_BODY_MAX - NOISE_OVERHEAD_MAX };

/* A refusal has no body. It answers a first message of another version or under another key. */
enum frame_kind { FRAME_NOISE = 1, FRAME_REFUSAL };

struct channel {
    int fd;
    struct noise noise;
    size_t filled;
    uint8_t frame[FRAME_HEADER + FRAME_BODY_MAX];
};

enum heard {
    HEARD_MESSAGE,
    HEARD_NOTHING,       /* yet */
    HEARD_END,           /* the connection was closed or broke */
    HEARD_FOREIGN,       /* it is no meeting's frame */
    HEARD_OTHER_VERSION, /* see channel_version() */
    HEARD_OTHER_KEY      /* a refusal, or a message that is not authentic */
};

/* Takes the descriptor over. */
void channel_open(struct channel *channel, int fd, bool initiator, const uint8_t key[NOISE_KEY]);
void channel_close(struct channel *channel);
/* Never blocks. On HEARD_MESSAGE the cursor covers the payload, which is put in `room`. */
enum heard channel_read(struct channel *channel, uint8_t room[FRAME_BODY_MAX],
                        struct cursor *payload);
/* Of the last frame. */
unsigned channel_version(const struct channel *channel);
/* Blocks only while the socket is full. False if the connection broke or the deadline came. */
bool channel_write(struct channel *channel, const void *payload, size_t size, uint64_t deadline);
void channel_refuse(struct channel *channel);

/* Writes all the bytes to any socket, on the terms of channel_write(). */
bool send_all(int fd, const void *bytes, size_t size, uint64_t deadline);
