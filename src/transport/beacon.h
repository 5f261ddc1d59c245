/* A descriptor that is readable while another one is, and also from beacon_light() until
 * beacon_clear(). So those who sleep on it do not share their wake-ups with the other's sleepers.
 */
#pragma once

#include <stdatomic.h>
#include <weft/core.h>

struct beacon {
    int fd;
    _Atomic int event_fd; /* -1 unless it is open */
};

void beacon_init(struct beacon *beacon);
/* Does nothing if it is open. */
weft_status beacon_open(struct beacon *beacon, int other_fd);
/* From any thread. Does nothing unless it is open. */
void beacon_light(struct beacon *beacon);
void beacon_clear(struct beacon *beacon);
void beacon_close(struct beacon *beacon);
