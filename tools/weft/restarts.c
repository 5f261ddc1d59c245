/* Counts restarts, and knows which restarted ranks are waiting to join. */
#include "restarts.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "launch.h"

/* The others may join, finish and exit before a restarted rank has said that it has joined too. */
static const double ABANDON_AFTER = 2;

struct restarts *restarts_open(int ranks, int times) {
    struct restarts *restarts =
        allocate(1, sizeof *restarts + (size_t)ranks * sizeof(struct restarted_rank));
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    uint64_t unique = 0;
    restarts->left = times;
    restarts->count = ranks;
    restarts->socket = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    bool named = getrandom(&unique, sizeof unique, 0) == sizeof unique;
    size_t length =
        (size_t)snprintf(restarts->name, sizeof restarts->name, "weft-keeper-%016" PRIx64, unique);
    memcpy(address.sun_path + 1, restarts->name, length);
    if (!named || restarts->socket < 0 ||
        setsockopt(restarts->socket, SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int)) ||
        bind(restarts->socket, (struct sockaddr *)&address,
             (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length)))
        die("cannot make a socket for restarted ranks: %m");
    return restarts;
}

bool restarts_set_variables(const struct restarts *restarts, int rank) {
    char times[16];
    (void)snprintf(times, sizeof times, "%d", restarts->ranks[rank].times);
    return !setenv("WEFT_RESTARTS", times, 1) && !setenv("_WEFT_KEEPER", restarts->name, 1);
}

void restarts_close_outputs(const struct restarts *restarts, int ranks) {
    for (int rank = 0; restarts && rank < ranks; rank++)
        close_all(restarts->ranks[rank].outputs, 2);
}

bool restarts_take(struct restarts *restarts, int rank, int how) {
    if (!restarts->left)
        return false;
    restarts_read(restarts); /* what its last process said */
    restarts->left--;
    restarts->ranks[rank].times++;
    restarts->ranks[rank].last_failure = how;
    restarts->ranks[rank].waiting = false;
    return true;
}

void restarts_stop(struct restarts *restarts) {
    restarts->left = 0;
    if (!restarts->stopped_at)
        restarts->stopped_at = seconds_now();
}

/* Any process can send to an abstract socket, so only this user's are believed. */
void restarts_read(struct restarts *restarts) {
    for (;;) {
        int32_t notice[2] = {-1, 0};
        _Alignas(struct cmsghdr) char room[CMSG_SPACE(sizeof(struct ucred))];
        struct msghdr message = {.msg_iov = &(struct iovec){notice, sizeof notice},
                                 .msg_iovlen = 1,
                                 .msg_control = room,
                                 .msg_controllen = sizeof room};
        if (recvmsg(restarts->socket, &message, 0) < 0)
            return;
        const struct cmsghdr *control = CMSG_FIRSTHDR(&message);
        struct ucred sender;
        if (!control || control->cmsg_type != SCM_CREDENTIALS)
            continue;
        memcpy(&sender, CMSG_DATA(control), sizeof sender);
        if (sender.uid == getuid() && notice[0] >= 0 && notice[0] < restarts->count)
            restarts->ranks[notice[0]].waiting = notice[1];
    }
}

bool restarts_abandon(struct restarts *restarts, int rank) {
    struct restarted_rank *state = &restarts->ranks[rank];
    if (!state->waiting || !state->times || state->abandoned || !restarts->stopped_at ||
        seconds_now() < restarts->stopped_at + ABANDON_AFTER)
        return false;
    state->abandoned = true;
    return true;
}
