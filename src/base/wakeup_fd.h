/* A descriptor that is readable while another one is, and also from wakeup_fd_signal() until
 * wakeup_fd_clear(). So those who sleep on it do not share their wake-ups with the other's
 * sleepers.
 */
#pragma once

#include <stdatomic.h>
#include <weft/core.h>

struct wakeup_fd {
    int fd;
    _Atomic int event_fd; /* -1 unless it is open */
};

void wakeup_fd_init(struct wakeup_fd *wakeup_fd);
/* Does nothing if it is open. */
weft_status wakeup_fd_open(struct wakeup_fd *wakeup_fd, int other_fd);
/* From any thread. Does nothing unless it is open. */
void wakeup_fd_signal(struct wakeup_fd *wakeup_fd);
void wakeup_fd_clear(struct wakeup_fd *wakeup_fd);
void wakeup_fd_close(struct wakeup_fd *wakeup_fd);
