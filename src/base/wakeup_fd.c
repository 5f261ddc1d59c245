/* An epoll set of the other descriptor and an eventfd. */
#include "base/wakeup_fd.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "base/error.h"
#include "base/fd.h"

void wakeup_fd_init(struct wakeup_fd *wakeup_fd) {
    wakeup_fd->fd = -1;
    atomic_init(&wakeup_fd->event_fd, -1);
}

static bool watch(const struct wakeup_fd *wakeup_fd, int fd) {
    return epoll_ctl(wakeup_fd->fd, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}) ==
           0;
}

weft_status wakeup_fd_open(struct wakeup_fd *wakeup_fd, int other_fd) {
    if (wakeup_fd->fd >= 0)
        return WEFT_OK;
    fd_begin();
    wakeup_fd->fd = fd_end(epoll_create1(EPOLL_CLOEXEC));
    fd_begin();
    int event_fd = fd_end(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (wakeup_fd->fd < 0 || event_fd < 0 || !watch(wakeup_fd, event_fd) ||
        !watch(wakeup_fd, other_fd)) {
        fd_close(&event_fd);
        fd_close(&wakeup_fd->fd);
        return error_errno("cannot make a worker's descriptor for event loops (see ulimit -n)");
    }
    wakeup_fd->event_fd = event_fd;
    return WEFT_OK;
}

void wakeup_fd_signal(struct wakeup_fd *wakeup_fd) {
    int event_fd = wakeup_fd->event_fd;
    if (event_fd >= 0)
        eventfd_write(event_fd, 1);
}

void wakeup_fd_clear(struct wakeup_fd *wakeup_fd) {
    eventfd_read(wakeup_fd->event_fd, &(eventfd_t){0});
}

void wakeup_fd_close(struct wakeup_fd *wakeup_fd) {
    int event_fd = atomic_exchange(&wakeup_fd->event_fd, -1);
    fd_close(&event_fd);
    fd_close(&wakeup_fd->fd);
}
