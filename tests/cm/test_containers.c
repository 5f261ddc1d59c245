/* Two ranks with no settings, in what containers do to them. */
#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cm/side.h"
#include "core/peer.h"
#include "support/isolate.h"
#include "support/ranks.h"

struct container {
    const char *transport; /* that is expected; shm by default */
    int namespaces;        /* of each rank's own */
    /* Over which a small, empty file system is mounted. */
    const char *folder;
    unsigned long mount_flags;
    long denied[2]; /* system calls, or 0 */
    bool later, one_side;
    bool no_direct_access; /* is expected, from a rank that is restricted */
};

static void deny(const struct container *container) {
    for (size_t i = 0; i < COUNT_OF(container->denied) && container->denied[i]; i++)
        deny_system_call(container->denied[i], EPERM);
}

/* Large messages try each way to copy. Bursts with naps between them make a link hot, and then its
 * reader asleep. */
static void converse(struct side *side, weft_peer *peer) {
    for (int round = 0; round < 12; round++) {
        side_exchange(side, peer, 600000);
        for (int i = 0; i < 10; i++)
            side_exchange(side, peer, 8);
        sleep_ms((unsigned)random_below(3));
    }
}

static void live_in(int rank, const struct container *container) {
    bool restricted = rank || !container->one_side;
    if (container->folder &&
        mount("none", container->folder, "tmpfs", container->mount_flags, "size=4k") != 0)
        test_skip("cannot mount over %s: %s", container->folder, strerror(errno));
    if (restricted && !container->later)
        deny(container);
    struct side *side = side_open();
    weft_peer *peer = side_pair(side, !rank);
    converse(side, peer);
    if (container->later) {
        deny(container);
        converse(side, peer);
    }
    assert_transport(peer, container->transport ? container->transport : "shm");
    if (container->no_direct_access && restricted)
        assert_true(peer->paths.cannot_read);
    side_meet(side);
    weft_peer_close(peer);
    weft_peer_release(peer);

    uint16_t port = side_serve(side, rank, 0);
    peer = rank ? side_connect(side, "127.0.0.1", port, 0) : side_accept(side);
    side_exchange(side, peer, 600000);
    assert_transport(peer, container->transport ? container->transport : "shm");
    side_meet(side);
    if (rank == 0)
        peer_ends(peer, WEFT_ERR_PEER_LOST);
}

/* Rank 1 ends without a goodbye. A leak check at exit would need the /proc of its PID namespace. */
static void enter(int rank, void *arg) {
    const struct container *container = arg;
    if (container->namespaces)
        isolate(container->namespaces);
    pid_t child = container->namespaces & CLONE_NEWPID ? fork() : 0;
    if (child == 0) {
        assert_int_equal(getpid() == 1, (container->namespaces & CLONE_NEWPID) != 0);
        live_in(rank, container);
        _exit(0);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    _exit(WIFEXITED(status) ? WEXITSTATUS(status) : 1);
}

#define RUN_IN(...) ranks_run(2, enter, &(struct container){__VA_ARGS__})
#define CMA                                                                                        \
    { SYS_process_vm_readv, SYS_process_vm_writev }

TEST(cma_is_denied_from_the_start) {
    RUN_IN(.denied = CMA, .no_direct_access = true);
}

TEST(cma_is_denied_on_one_side) {
    RUN_IN(.denied = CMA, .one_side = true, .no_direct_access = true);
}

TEST(cma_is_denied_later) {
    RUN_IN(.denied = CMA, .later = true);
}

TEST(cma_is_denied_later_where_it_was_the_chosen_way) {
    setenv("WEFT_SHM_COPY", "direct", 1);
    RUN_IN(.denied = CMA, .later = true, .no_direct_access = true);
}

TEST(cma_may_read_but_not_write) {
    RUN_IN(.denied = {SYS_process_vm_writev});
}

TEST(membarrier_is_denied_from_the_start_on_one_side_or_later) {
    RUN_IN(.denied = {SYS_membarrier});
    RUN_IN(.denied = {SYS_membarrier}, .one_side = true);
    RUN_IN(.denied = {SYS_membarrier}, .later = true);
}

TEST(the_kernel_has_neither_pidfd_nor_membarrier) {
    enum { PEER_PIDFD = 77, PIDFD_OPEN = 434 };
    deny_socket_option(PEER_PIDFD);
    deny_system_call(PIDFD_OPEN, ENOSYS);
    deny_system_call(SYS_membarrier, ENOSYS);
    setenv("WEFT_SHM_COPY", "direct", 1);
    RUN_IN(.transport = "shm");
}

TEST(memfd_is_denied_on_one_side) {
    RUN_IN(.denied = {SYS_memfd_create}, .one_side = true, .transport = "tcp");
}

TEST(users_are_separate) {
    RUN_IN(.namespaces = CLONE_NEWUSER, .no_direct_access = true);
}

TEST(every_rank_is_pid_1) {
    RUN_IN(.namespaces = CLONE_NEWPID, .no_direct_access = true);
}

TEST(ipc_is_separate) {
    RUN_IN(.namespaces = CLONE_NEWIPC);
}

TEST(dev_shm_is_separate_and_tiny) {
    RUN_IN(.namespaces = CLONE_NEWNS, .folder = "/dev/shm");
}

TEST(dev_shm_is_read_only) {
    RUN_IN(.namespaces = CLONE_NEWNS, .folder = "/dev/shm", .mount_flags = MS_RDONLY);
}

TEST(proc_is_hidden) {
    RUN_IN(.namespaces = CLONE_NEWNS, .folder = "/proc");
}

TEST(all_but_the_network_is_separate) {
    RUN_IN(.namespaces = CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWNS | CLONE_NEWUTS,
           .folder = "/dev/shm", .mount_flags = MS_RDONLY, .no_direct_access = true);
}
