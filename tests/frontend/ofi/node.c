#include "frontend/ofi/node.h"

#include <malloc.h>
#include <stdlib.h>

const char *const transports[2] = {"shm", "tcp"};
struct fi_cq_attr cq_attr = {.format = FI_CQ_FORMAT_TAGGED};
uint64_t cq_flags;
struct node *a, *b;

static struct fi_info *hints;
static struct node *all[8];
static size_t all_count;

void check_fi(long result, const char *call, const char *file, int line) {
    if (result)
        test_fail_at(file, line, "%s gave %ld (%s)", call, result, fi_strerror((int)-result));
}

struct fi_info *wish(void) {
    if (hints)
        return hints;
    setenv("FI_PROVIDER_PATH", BUILD_DIR "/lib/libfabric", 1);
    setenv("FI_PROVIDER", "weft", 1);
    setenv("WEFT_INTERFACES", "lo", 1);
    if (test_variant())
        setenv("WEFT_TRANSPORTS", test_variant(), 1);
    hints = fi_allocinfo();
    assert_non_null(hints);
    hints->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    return hints;
}

struct node *node_prepare(struct fi_info *info) {
    struct node *node = all[all_count++] = test_alloc(sizeof *node);
    node->info = info;
    if (!info)
        assert_fi(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, wish(), &node->info));
    assert_fi(fi_fabric(node->info->fabric_attr, &node->fabric, NULL));
    assert_fi(fi_domain(node->fabric, node->info, &node->domain, NULL));
    assert_fi(fi_cq_open(node->domain, &cq_attr, &node->tx, &node->tx));
    assert_fi(fi_cq_open(node->domain, &cq_attr, &node->rx, &node->rx));
    if (node->info->ep_attr->type == FI_EP_RDM)
        assert_fi(fi_av_open(node->domain, &(struct fi_av_attr){0}, &node->av, NULL));
    if (!node->av || (node->info->caps & FI_COLLECTIVE))
        assert_fi(fi_eq_open(node->fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC},
                             &node->eq, NULL));
    return node;
}

void node_make_endpoint(struct node *node, struct fi_info *info) {
    assert_fi(fi_endpoint(node->domain, info, &node->ep, node));
    assert_fi(fi_ep_bind(node->ep, &node->tx->fid, FI_TRANSMIT | cq_flags));
    assert_fi(fi_ep_bind(node->ep, &node->rx->fid, FI_RECV | cq_flags));
    if (node->av)
        assert_fi(fi_ep_bind(node->ep, &node->av->fid, 0));
    if (node->eq)
        assert_fi(fi_ep_bind(node->ep, &node->eq->fid, 0));
}

void node_enable(struct node *node) {
    size_t size = sizeof node->name;
    assert_fi(fi_enable(node->ep));
    assert_fi(fi_getname(&node->ep->fid, node->name, &size));
}

struct node *node_start(void) {
    struct node *node = node_prepare(NULL);
    node_make_endpoint(node, node->info);
    node_enable(node);
    return node;
}

void nodes_introduce(int count, struct node **nodes) {
    for (int i = 0; i < count; i++)
        for (int j = 0; j < count; j++)
            assert_int_equal(fi_av_insert(nodes[i]->av, nodes[j]->name, 1, NULL, 0, NULL), 1);
}

void nodes_open(int count, struct node **nodes) {
    for (int i = 0; i < count; i++)
        nodes[i] = node_start();
    nodes_introduce(count, nodes);
}

void pair_open(void) {
    struct node *nodes[2];
    nodes_open(2, nodes);
    a = nodes[A];
    b = nodes[B];
}

void node_close_endpoint(struct node *node) {
    if (node->ep)
        assert_fi(fi_close(&node->ep->fid));
    node->ep = NULL;
}

void nodes_close(void) {
    for (; all_count; all_count--) {
        struct node *node = all[all_count - 1];
        node_close_endpoint(node);
        void *objects[] = {node->tx, node->rx, node->av, node->domain, node->eq, node->fabric};
        for (size_t i = 0; i < COUNT_OF(objects); i++)
            if (objects[i])
                assert_fi(fi_close(objects[i]));
        fi_freeinfo(node->info);
    }
}

void turn(void) {
    for (size_t i = 0; i < all_count; i++)
        (void)fi_cq_read(all[i]->rx, NULL, 0);
}

struct fi_cq_err_entry expect(struct fid_cq *cq, int error, const void *context) {
    struct fi_cq_err_entry entry = {0};
    ssize_t result;
    while ((result = fi_cq_read(cq, &entry, 1)) == -FI_EAGAIN)
        turn();
    if (result == -FI_EAVAIL)
        result = fi_cq_readerr(cq, &entry, 0);
    assert_int_equal(result, 1);
    if (entry.err != error)
        test_fail("expected the error %d, and got %d: %s", error, entry.err,
                  entry.err ? fi_cq_strerror(cq, entry.prov_errno, entry.err_data, NULL, 0) : "");
    assert_ptr_equal(entry.op_context, context);
    return entry;
}

void expect_nothing(struct fid_cq *cq) {
    for (double end = now_seconds() + 0.01; now_seconds() < end;)
        turn();
    assert_int_equal(fi_cq_read(cq, &(struct fi_cq_err_entry){0}, 1), -FI_EAGAIN);
}

uint8_t *patterned(size_t size, uint64_t seed) {
    uint8_t *bytes = test_alloc(size + 1);
    pattern_fill(bytes, size, seed);
    return bytes;
}

struct fid_mr *expose(struct node *node, void *memory, size_t size, uint64_t key) {
    struct fid_mr *region;
    assert_fi(fi_mr_reg(node->domain, memory, size, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, key, 0,
                        &region, NULL));
    return region;
}

static int64_t heap_after(int count, void (*round)(void)) {
    while (count--)
        round();
    for (double end = now_seconds() + 0.05; now_seconds() < end;)
        turn();
    struct mallinfo2 info = mallinfo2();
    return (int64_t)(info.uordblks + info.hblkhd);
}

void assert_level_heap(void (*round)(void)) {
    enum { ROUNDS = 400, SLACK = 100 }; /* bytes for each, which is less than any object */
    if (SANITIZED) {
        heap_after(10, round);
        test_skip("a sanitizer's allocator has no counts");
    }
    int64_t before = heap_after(ROUNDS / 4, round);
    int64_t growth = heap_after(ROUNDS, round) - before;
    if (growth > (int64_t)ROUNDS * SLACK)
        test_fail("the heap has grown by %d bytes a round", (int)(growth / ROUNDS));
}
