/* Weft's descriptors, and what a fork does to them. A child that kept our sockets open would hide
 * our death, so each descriptor is recorded as it is made, and closed in the child:
 *
 *     fd_begin();
 *     int fd = fd_end(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
 *
 * No fork happens between the two calls, so nothing between them may block. */
#pragma once

#include <pthread.h>

#include "base/common.h"

void fd_begin(void);
/* Records one more descriptor, as from SCM_RIGHTS, between the two calls. */
void fd_record(int fd);
/* Records `fd` unless it is negative, and returns it. Keeps errno. */
int fd_end(int fd);
/* Closes a recorded descriptor unless it is negative, and sets it to -1. Keeps errno. */
void fd_close(int *fd);

/* Changes in a forked child. An object made under another value belongs to the parent. */
unsigned fork_generation(void);

/* Starts a thread that has every signal blocked. Returns 0 or an error number. */
int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);

/* How many descriptors may be opened just now for connections that the process can do without: an
 * eighth of its limit, or none once it uses half. */
int fd_spare(void);
