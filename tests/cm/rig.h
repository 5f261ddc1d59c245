/* CM workers with no worker behind them, and plain sockets that play unauthenticated peers. */
#pragma once

#include "base/clock.h"
#include "cm/address.h"
#include "cm/local.h"
#include "support/test.h"

struct rig {
    struct settings settings;
    struct cm *cm;
    struct cm_worker *cm_worker;
    struct cm_worker_args args;
    weft_address address;        /* without the place of its segment, so it takes a handshake */
    weft_address direct_address; /* with it */
    _Atomic bool attention;
};

/* With the default settings and these transports. Change any, then call rig_start(). */
struct rig *rig_new(uint64_t transports);
/* Opens the CM, unless `cm` is set, and its worker. */
struct rig *rig_start(struct rig *rig);
struct rig *rig_open(uint64_t transports);
void rig_close(struct rig *rig);
/* Of the test variant "shm" or "tcp". */
uint64_t variant_transport(void);

/* The next event, or NULL if there is none for that long. */
struct event *rig_poll(struct rig *rig, int milliseconds);
/* Each waits for the next event, and fails the test if it is of another kind. */
struct event *rig_expect(struct rig *rig, enum event_kind kind);
struct connection *rig_connected(struct rig *rig);
struct connection *rig_connect(struct rig *rig, const weft_address *address);
/* The connect must end with this status. Returns why. */
const char *rig_connect_fails(struct rig *rig, const weft_address *address, weft_status status);
/* The addresses of all ranks. */
weft_address *rig_share(const struct rig *rig);

/* Blocking sockets on 127.0.0.1. */
int plain_connect(uint16_t port);
int plain_listen(uint16_t *port);
/* Reads to the end of the connection. Returns how many bytes came. */
size_t plain_drain(int socket);
/* Writes a byte to one socket, and checks that it is the first to arrive at the other. */
void assert_joined(int from, int to);
/* The same for a connection of either kind, whose other end is `at` in the rig `to`. */
void assert_reaches(struct connection *from, const struct rig *to, const struct connection *at);

/* Sends SIGSTOP, and waits until all its threads have stopped. */
void stop_process(pid_t pid);
size_t open_descriptors(void);
/* Lowers the limit and takes every descriptor that is left, until hog_release(). */
void hog_descriptors(void);
void hog_release(void);
/* Sends standard error to a file, from now until captured_errors() returns its text. */
void capture_errors(void);
const char *captured_errors(void);

/* Adds nftables rules to a made-up host's table "weft". Skips the test where that cannot be done.
 */
void firewall(int host, const char *rules);
