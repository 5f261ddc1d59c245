/* fi_getinfo(), address vectors, the formats of queues, waiting, and threads. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "frontend/ofi/node.h"
#include "support/command.h"

static int ask(const struct fi_info *hints, struct fi_info **info) {
    return fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, info);
}

TEST(the_answer_to_no_hints_is_acceptable_as_hints) {
    struct fi_info *all, *again;
    wish();
    assert_fi(ask(NULL, &all));
    assert_true(all->ep_attr->type == FI_EP_RDM && all->next->ep_attr->type == FI_EP_MSG);
    for (const struct fi_info *info = all; info; info = info->next) {
        assert_fi(ask(info, &again));
        assert_true(again->caps == info->caps && !again->mode && !again->next);
        assert_true(again->ep_attr->protocol & FI_PROV_SPECIFIC);
        fi_freeinfo(again);
    }
    fi_freeinfo(all);
}

TEST(a_refused_hint_is_explained_in_the_log) {
    struct fi_info *info;
    setenv("FI_LOG_LEVEL", "info", 1);
    int terminal = dup(STDERR_FILENO);
    FILE *log = fopen("log", "w");
    dup2(fileno(log), STDERR_FILENO);
    wish()->caps |= FI_HMEM; /* beside FI_ATOMIC, so it is refused with a GPU too */
    int with_device_memory = ask(wish(), &info);
    wish()->caps = 0;
    wish()->tx_attr->iov_limit = 9;
    int with_many_pieces = ask(wish(), &info);
    dup2(terminal, STDERR_FILENO);
    fclose(log);
    assert_true(with_device_memory == -FI_ENODATA && with_many_pieces == -FI_ENODATA);
    assert_contains(command_ok("cat log"), "caps asks for FI_HMEM");
    assert_contains(command_ok("cat log"), "tx.iov_limit is 9, and Weft's limit is 8");
}

TEST(an_address_vector_reuses_the_lowest_index_and_refuses_foreign_names) {
    pair_open();
    uint8_t names[2][64] = {"not an address"};
    fi_addr_t addresses[2] = {A};
    int errors[2];
    memcpy(names[1], b->name, 64);
    assert_fi(fi_av_remove(a->av, addresses, 1, 0));
    assert_int_equal(fi_av_insert(a->av, names, 2, addresses, FI_SYNC_ERR, errors), 1);
    assert_true(addresses[0] == FI_ADDR_NOTAVAIL && errors[0] && addresses[1] == 0 && !errors[1]);
    size_t size = 64;
    assert_fi(fi_av_lookup(a->av, 0, names[0], &size));
    assert_memory_equal(names[0], b->name, 64);
    assert_int_equal(fi_av_insertsym(a->av, "127.0.0.255", 2, "7000", 2, NULL, 0, NULL), 4);
    assert_fi(fi_av_lookup(a->av, 5, names[0], &size));
    assert_string_equal(fi_av_straddr(a->av, names[0], (char *)names[1], &size),
                        "fi_sockaddr_in://127.0.1.0:7001");
    size = 0;
    assert_int_equal(fi_getname(&a->ep->fid, NULL, &size), -FI_ETOOSMALL);
    assert_int_equal(size, 64);
    nodes_close();
}

TEST(a_queue_of_any_format_grows_and_keeps_its_order) {
    enum { COUNT = 700, STAGGER = 100 };
    static const size_t words[] = {1, 1, 3, 5, 6};
    for (size_t format = 0; format < COUNT_OF(words); format++) {
        cq_attr.format = format;
        cq_attr.size = 4;
        nodes_open(1, &a);
        uintptr_t *entries = test_alloc((COUNT * words[format] + 1) * sizeof *entries);
        for (uintptr_t i = 1; i <= STAGGER + COUNT; i++) {
            POST(fi_sendmsg(a->ep, &(struct fi_msg){&(struct iovec){0}, NULL, 1, A, (void *)i, 0},
                            FI_INJECT));
            if (i <= STAGGER)
                expect(a->tx, 0, (void *)i);
        }
        assert_int_equal(fi_cq_read(a->tx, entries, COUNT + 1), COUNT);
        for (size_t i = 0; i < COUNT; i++)
            assert_int_equal(entries[i * words[format]], STAGGER + i + 1);
        assert_int_equal(entries[COUNT * words[format]], 0);
        nodes_close();
    }
}

TEST(a_closed_region_leaves_no_event_that_points_at_it) {
    a = node_prepare(NULL);
    assert_fi(fi_eq_open(a->fabric, &(struct fi_eq_attr){0}, &a->eq, NULL));
    assert_fi(fi_domain_bind(a->domain, &a->eq->fid, FI_REG_MR));
    uint64_t memory;
    struct fid_mr *closed = expose(a, &memory, 8, 1), *kept = expose(a, &memory, 8, 2);
    assert_fi(fi_close(&closed->fid));
    uint32_t kind;
    struct fi_eq_entry entry;
    assert_int_equal(fi_eq_read(a->eq, &kind, &entry, sizeof entry, 0), sizeof entry);
    assert_int_equal(kind, FI_MR_COMPLETE);
    assert_ptr_equal(entry.fid, &kept->fid);
    assert_fi(fi_close(&kept->fid));
    nodes_close();
}

TEST(a_poll_set_names_the_queues_that_have_entries) {
    pair_open();
    struct fid_poll *set;
    void *contexts[2];
    assert_fi(fi_poll_open(b->domain, &(struct fi_poll_attr){0}, &set));
    assert_fi(fi_poll_add(set, &b->tx->fid, 0));
    assert_fi(fi_poll_add(set, &b->rx->fid, 0));
    assert_int_equal(fi_poll(set, contexts, 2), 0);
    assert_fi(fi_recv(b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
    POST(fi_inject(a->ep, NULL, 0, B));
    while (!fi_poll(set, contexts, 2))
        turn();
    assert_int_equal(fi_poll(set, contexts, 2), 1);
    assert_ptr_equal(contexts[0], &b->rx);
    expect(b->rx, 0, NULL);
    assert_int_equal(fi_poll(set, contexts, 2), 0);
    assert_int_equal(fi_close(&set->fid), -FI_EBUSY);
    assert_fi(fi_poll_del(set, &b->tx->fid, 0));
    assert_fi(fi_poll_del(set, &b->rx->fid, 0));
    assert_fi(fi_close(&set->fid));
    nodes_close();
}

TEST(an_address_map_with_events_reports_each_failure_and_then_the_count) {
    a = node_start();
    struct fid_av *av;
    assert_fi(fi_eq_open(a->fabric, &(struct fi_eq_attr){0}, &a->eq, NULL));
    assert_fi(fi_av_open(a->domain, &(struct fi_av_attr){.type = FI_AV_MAP, .flags = FI_EVENT}, &av,
                         NULL));
    uint8_t names[2][64] = {{0}};
    fi_addr_t addresses[2];
    memcpy(names[1], a->name, sizeof a->name);
    assert_int_equal(fi_av_insert(av, names, 2, addresses, 0, names), -FI_ENOEQ);
    assert_fi(fi_av_bind(av, &a->eq->fid, 0));
    assert_fi(fi_av_insert(av, names, 2, addresses, 0, names));
    struct fi_eq_err_entry failure = {0};
    assert_int_equal(fi_eq_readerr(a->eq, &failure, 0), sizeof failure);
    assert_int_equal(failure.data, 0);
    assert_true(addresses[0] == FI_ADDR_NOTAVAIL);
    uint32_t kind;
    struct fi_eq_entry entry;
    assert_int_equal(fi_eq_read(a->eq, &kind, &entry, sizeof entry, 0), sizeof entry);
    assert_int_equal(kind, FI_AV_COMPLETE);
    assert_ptr_equal(entry.context, names);
    assert_int_equal(entry.data, 1);
    size_t size = sizeof names[0];
    assert_fi(fi_av_lookup(av, addresses[1], names[0], &size));
    assert_memory_equal(names[0], a->name, sizeof a->name);
    assert_fi(fi_close(&av->fid));
    nodes_close();
}

TEST(a_threshold_is_a_number_or_points_at_one) {
    cq_attr.wait_obj = FI_WAIT_UNSPEC;
    cq_attr.wait_cond = FI_CQ_COND_THRESHOLD;
    nodes_open(1, &a);
    const void *conditions[] = {(void *)2, &(size_t){2}};
    for (size_t i = 0; i < COUNT_OF(conditions); i++) {
        struct fi_cq_tagged_entry entries[2];
        for (int j = 0; j < 3; j++)
            assert_fi(fi_recv(a->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
        POST(fi_inject(a->ep, NULL, 0, A));
        double start = now_seconds();
        assert_int_equal(fi_cq_sread(a->rx, entries, 2, conditions[i], 20), 1);
        assert_true(now_seconds() - start > 0.015);
        POST(fi_inject(a->ep, NULL, 0, A));
        assert_int_equal(fi_cq_sread(a->rx, entries, 1, conditions[i], -1), 1);
        POST(fi_inject(a->ep, NULL, 0, A));
        expect(a->rx, 0, NULL);
    }
    nodes_close();
}

static void *send_late(void *arg) {
    sleep_ms(10);
    ssize_t result;
    while ((result = fi_inject(a->ep, "x", 1, B)) == -FI_EAGAIN)
        continue;
    assert_fi(result);
    return arg;
}

TEST_EACH(a_message_wakes_a_blocking_read_a_descriptor_and_a_wait_set, transports) {
    cq_attr.wait_obj = FI_WAIT_FD;
    a = node_start();
    b = node_prepare(NULL);
    struct fid_wait *set;
    struct fid_cntr *counter;
    assert_fi(fi_wait_open(b->fabric, &(struct fi_wait_attr){FI_WAIT_UNSPEC, 0}, &set));
    assert_fi(
        fi_cntr_open(b->domain, &(struct fi_cntr_attr){0, FI_WAIT_SET, set, 0}, &counter, NULL));
    node_make_endpoint(b, b->info);
    assert_fi(fi_ep_bind(b->ep, &counter->fid, FI_RECV));
    node_enable(b);
    nodes_introduce(2, (struct node *[]){a, b});
    struct pollfd descriptor = {.events = POLLIN};
    struct fi_cq_tagged_entry entry;
    assert_fi(fi_control(&b->rx->fid, FI_GETWAIT, &descriptor.fd));
    for (uint64_t way = 0; way < 3; way++) {
        char in;
        pthread_t thread;
        assert_fi(fi_recv(b->ep, &in, 1, NULL, FI_ADDR_UNSPEC, &in));
        pthread_create(&thread, NULL, send_late, NULL);
        while (way == 2 && fi_cntr_read(counter) < 3)
            assert_fi(fi_wait(set, -1));
        while (way == 1 && fi_cq_read(b->rx, NULL, 0) == -FI_EAGAIN)
            if (!fi_trywait(b->fabric, (struct fid *[]){&b->rx->fid}, 1))
                assert_int_equal(poll(&descriptor, 1, -1), 1);
        assert_int_equal(fi_cq_sread(b->rx, &entry, 1, NULL, -1), 1);
        pthread_join(thread, NULL);
    }
    assert_int_equal(fi_cq_sread(b->rx, &entry, 1, NULL, 2), -FI_EAGAIN);
    assert_fi(fi_cq_signal(b->rx));
    assert_int_equal(fi_cq_sread(b->rx, &entry, 1, NULL, -1), -FI_EAGAIN);
    node_close_endpoint(b);
    assert_fi(fi_close(&counter->fid));
    assert_fi(fi_close(&set->fid));
    nodes_close();
}

enum { THREADS = 3, ROUNDS = 300 };
static uint64_t received[THREADS][ROUNDS];

static void *exchange(void *argument) {
    uint64_t tag = (uintptr_t)argument;
    struct fi_cq_tagged_entry entry;
    for (uint64_t i = 0; i < ROUNDS; i++) {
        assert_fi(fi_trecv(b->ep, &received[tag][i], 8, NULL, FI_ADDR_UNSPEC, tag, 0, NULL));
        POST(fi_tinject(a->ep, &i, 8, B, tag));
        assert_int_equal(fi_cq_sread(b->rx, &entry, 1, NULL, -1), 1);
    }
    return NULL;
}

TEST_EACH(each_threading_level_is_offered_as_asked_and_works, transports) {
    static const enum fi_threading levels[] = {FI_THREAD_SAFE, FI_THREAD_FID, FI_THREAD_DOMAIN,
                                               FI_THREAD_COMPLETION, FI_THREAD_ENDPOINT};
    for (size_t i = 0; i < COUNT_OF(levels); i++) {
        char in = 0;
        wish()->domain_attr->threading = levels[i];
        pair_open();
        assert_int_equal(a->info->domain_attr->threading, levels[i]);
        assert_fi(fi_recv(b->ep, &in, 1, NULL, FI_ADDR_UNSPEC, &in));
        POST(fi_inject(a->ep, "x", 1, B));
        expect(b->rx, 0, &in);
        assert_int_equal(in, 'x');
        nodes_close();
    }
}

TEST_EACH(threads_share_endpoints_and_sleep_on_one_queue, transports) {
    wish()->domain_attr->threading = FI_THREAD_SAFE;
    cq_attr.wait_obj = FI_WAIT_UNSPEC;
    pair_open();
    pthread_t threads[THREADS];
    for (uintptr_t i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, exchange, (void *)i);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < THREADS * ROUNDS; i++)
        assert_int_equal(received[i / ROUNDS][i % ROUNDS], i % ROUNDS);
    nodes_close();
}
