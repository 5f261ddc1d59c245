/* Links in memory: "shm" to a local peer, and "self", which is the same with one ring. */
#pragma once

#include "transport/poll_set_state.h"

/* The size of the segment that two peers share. */
uint64_t shm_pair_size(void);
void shm_init(struct poll_set *poll_set);
/* `doorbell_fd` stays -1 if there is no shared memory; then only "self" works. */
weft_status shm_start(struct poll_set *poll_set);
void shm_stop(struct poll_set *poll_set);

/* Makes a link and announces it. `connection` is NULL for "self". */
weft_status shm_link_open(struct poll_set *poll_set, struct connection *connection);
/* The peer has hung up: delivers what it sent, then the end. */
void shm_link_gone(struct link *link);
/* Takes the bytes that woke us. */
void shm_link_hush(struct source *source);

unsigned shm_poll(struct poll_set *poll_set);
/* Stops polling links that have been idle since the last sweep. */
void shm_sweep(struct poll_set *poll_set);
/* False if there is work. Otherwise peers will wake us for it. */
bool shm_arm(struct poll_set *poll_set);

/* For the async thread: sends backlogs. Returns when to call it again, or NEVER. */
uint64_t shm_async_progress(struct poll_set *poll_set, uint64_t now);
/* Waits until closed links have lingered. */
void shm_linger(struct poll_set *poll_set);
/* With the lock held, by the exit of the process: whether it need not wait for these links. */
bool shm_safe_at_exit(struct poll_set *poll_set);
