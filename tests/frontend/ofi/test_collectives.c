/* Sets of addresses, groups and collectives. */
#include <malloc.h>

#include "frontend/ofi/node.h"

enum { SIZE = 3 };

static struct node *n[SIZE];
static struct fid_av_set *sets[SIZE];
static struct fid_mc *groups[SIZE];

/* The members are in the order 1, 2, 0. */
static void join(void) {
    wish()->caps |= FI_COLLECTIVE;
    nodes_open(SIZE, n);
    for (int i = 0; i < SIZE; i++) {
        struct fid_av_set *all;
        fi_addr_t address;
        assert_fi(fi_av_set(n[i]->av, &(struct fi_av_set_attr){.flags = FI_UNIVERSE}, &all, NULL));
        assert_fi(
            fi_av_set(n[i]->av, &(struct fi_av_set_attr){0, 1, 2, .stride = 1}, &sets[i], NULL));
        assert_fi(fi_av_set_union(sets[i], all));
        assert_fi(fi_close(&all->fid));
        assert_fi(fi_av_set_addr(sets[i], &address));
        assert_fi(fi_join_collective(n[i]->ep, address, sets[i], 0, &groups[i], n[i]));
    }
    for (int i = 0; i < SIZE; i++) {
        uint32_t kind;
        struct fi_eq_entry entry;
        while (fi_eq_read(n[i]->eq, &kind, &entry, sizeof entry, 0) == -FI_EAGAIN)
            turn();
        assert_true(kind == FI_JOIN_COMPLETE && entry.context == n[i]);
    }
}

static void leave(int i) {
    assert_fi(fi_close(&groups[i]->fid));
    assert_fi(fi_close(&sets[i]->fid));
    node_close_endpoint(n[i]);
}

static ssize_t start(int i, enum fi_collective_op kind, int32_t *in, int32_t *out) {
    struct fid_ep *ep = n[i]->ep;
    fi_addr_t group = fi_mc_addr(groups[i]);
    switch (kind) {
    case FI_BARRIER:
        return fi_barrier(ep, group, out);
    case FI_BROADCAST:
        *out = *in;
        return fi_broadcast(ep, out, 1, NULL, group, 2, FI_INT32, 0, out);
    case FI_ALLTOALL:
        return fi_alltoall(ep, in, SIZE, NULL, out, NULL, group, FI_INT32, 0, out);
    case FI_ALLREDUCE:
        return fi_allreduce(ep, in, 2, NULL, out, NULL, group, FI_INT32, FI_SUM, 0, out);
    case FI_ALLGATHER:
        return fi_allgather(ep, in, 1, NULL, out, NULL, group, FI_INT32, 0, out);
    case FI_REDUCE_SCATTER:
        return fi_reduce_scatter(ep, in, SIZE, NULL, out, NULL, group, FI_INT32, FI_MAX, 0, out);
    case FI_REDUCE:
        return fi_reduce(ep, in, 1, NULL, out, NULL, group, 0, FI_INT32, FI_PROD, 0, out);
    case FI_SCATTER:
        return fi_scatter(ep, in, 1, NULL, out, NULL, group, 1, FI_INT32, 0, out);
    default:
        return fi_gather(ep, in, 1, NULL, out, NULL, group, 0, FI_INT32, 0, out);
    }
}

TEST_EACH(every_collective_follows_the_order_of_the_set, transports) {
    static const int32_t at_node_0[][SIZE] = {
        [FI_BROADCAST] = {30},         [FI_ALLTOALL] = {22, 32, 12}, [FI_ALLREDUCE] = {60, 63},
        [FI_ALLGATHER] = {20, 30, 10}, [FI_REDUCE_SCATTER] = {32},   [FI_REDUCE] = {6000},
        [FI_SCATTER] = {22},           [FI_GATHER] = {20, 30, 10}};
    join();
    for (enum fi_collective_op kind = FI_BARRIER; kind <= FI_GATHER; kind++) {
        int32_t in[SIZE][SIZE] = {{10, 11, 12}, {20, 21, 22}, {30, 31, 32}}, out[SIZE][SIZE] = {0};
        for (int i = 0; i < SIZE; i++)
            assert_fi(start(i, kind, in[i], out[i]));
        for (int i = 0; i < SIZE; i++)
            assert_int_equal(expect(n[i]->tx, 0, out[i]).flags, FI_COLLECTIVE);
        assert_memory_equal(out[0], at_node_0[kind], sizeof out[0]);
    }
    struct fi_collective_attr attr = {.op = FI_BOR, .datatype = FI_FLOAT};
    assert_int_equal(fi_query_collective(n[0]->domain, FI_REDUCE, &attr, 0), -FI_EOPNOTSUPP);
    for (int i = 0; i < SIZE; i++)
        leave(i);
    nodes_close();
}

TEST(a_collective_that_is_refused_at_one_member_fails_the_group) {
    int32_t in[2] = {1, 2}, out[SIZE][2];
    join();
    assert_int_equal(start(1, FI_ALLREDUCE, NULL, out[1]), -FI_EINVAL);
    for (int i = 0; i < SIZE; i++)
        assert_fi(start(i, FI_ALLREDUCE, in, out[i]));
    for (int i = 0; i < SIZE; i++)
        expect(n[i]->tx, FI_EINVAL, out[i]);
    for (int i = 0; i < SIZE; i++)
        leave(i);
    nodes_close();
}

TEST_EACH(a_group_that_is_closed_finishes_its_collectives, transports) {
    int32_t in[2] = {1, 2}, out[SIZE][2];
    join();
    for (int i = 0; i < SIZE; i++) {
        fi_addr_t address = fi_mc_addr(groups[i]);
        assert_fi(start(i, FI_ALLREDUCE, in, out[i]));
        assert_fi(fi_close(&groups[i]->fid));
        assert_int_equal(fi_barrier(n[i]->ep, address, NULL), -FI_EINVAL);
    }
    for (int i = 0; i < SIZE; i++) {
        expect(n[i]->tx, 0, out[i]);
        assert_int_equal(out[i][1], 2 * SIZE);
        assert_fi(fi_close(&sets[i]->fid));
    }
    nodes_close();
}

TEST(nothing_is_kept_for_groups_that_are_closed) {
    size_t before = 0;
    join();
    for (int round = 0; round < 700; round++) {
        before = round == 200 ? mallinfo2().uordblks : before;
        for (int i = 0; i < SIZE; i++) {
            uint32_t kind;
            struct fi_eq_entry entry;
            assert_fi(fi_close(&groups[i]->fid));
            assert_fi(fi_join_collective(n[i]->ep, FI_ADDR_NOTAVAIL, sets[i], 0, &groups[i], NULL));
            assert_true(fi_eq_read(n[i]->eq, &kind, &entry, sizeof entry, 0) > 0);
            assert_fi(start(i, FI_BARRIER, NULL, NULL));
        }
        for (int i = 0; i < SIZE; i++)
            expect(n[i]->tx, 0, NULL);
    }
    assert_true(SANITIZED || mallinfo2().uordblks < before + 48000);
    for (int i = 0; i < SIZE; i++)
        leave(i);
    nodes_close();
}

TEST(a_collective_fails_when_a_member_has_left) {
    join();
    leave(2);
    for (int i = 0; i < 2; i++)
        assert_fi(start(i, FI_BARRIER, NULL, NULL));
    for (int i = 0; i < 2; i++)
        expect(n[i]->tx, FI_ESHUTDOWN, NULL);
    leave(0);
    leave(1);
    nodes_close();
}
