/* An epoll set of the other descriptor and an eventfd. */
#include "transport/beacon.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "base/error.h"
#include "base/fd.h"

void beacon_init(struct beacon *beacon) {
    beacon->fd = -1;
    atomic_init(&beacon->event_fd, -1);
}

static bool watch(const struct beacon *beacon, int fd) {
    return epoll_ctl(beacon->fd, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}) == 0;
}

weft_status beacon_open(struct beacon *beacon, int other_fd) {
    if (beacon->fd >= 0)
        return WEFT_OK;
    fd_begin();
    beacon->fd = fd_end(epoll_create1(EPOLL_CLOEXEC));
    fd_begin();
    int event_fd = fd_end(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (beacon->fd < 0 || event_fd < 0 || !watch(beacon, event_fd) || !watch(beacon, other_fd)) {
        fd_close(&event_fd);
        fd_close(&beacon->fd);
        return error_errno("cannot make a worker's descriptor for event loops (see ulimit -n)");
    }
    beacon->event_fd = event_fd;
    return WEFT_OK;
}

void beacon_light(struct beacon *beacon) {
    int event_fd = beacon->event_fd;
    if (event_fd >= 0)
        eventfd_write(event_fd, 1);
}

void beacon_clear(struct beacon *beacon) {
    eventfd_read(beacon->event_fd, &(eventfd_t){0});
}

void beacon_close(struct beacon *beacon) {
    int event_fd = atomic_exchange(&beacon->event_fd, -1);
    fd_close(&event_fd);
    fd_close(&beacon->fd);
}
