/* Passive and connected endpoints. B is the server. */
#include <stdlib.h>

#include "frontend/ofi/node.h"

static struct fid_pep *passive;

struct event {
    struct fi_eq_cm_entry *entry;
    size_t data_size;
};

static ssize_t await_event(struct node *node, uint32_t *kind, struct fi_eq_cm_entry *entry) {
    ssize_t size;
    while ((size = fi_eq_sread(node->eq, kind, entry, 256, 1, 0)) == -FI_EAGAIN)
        turn();
    return size;
}

static struct event expect_event(struct node *node, uint32_t expected) {
    struct fi_eq_cm_entry *entry = test_alloc(256);
    uint32_t kind;
    ssize_t size = await_event(node, &kind, entry);
    assert_true(size >= (ssize_t)sizeof *entry);
    assert_int_equal(kind, expected);
    return (struct event){entry, size - sizeof *entry};
}

static struct fi_eq_err_entry expect_refusal(void) {
    struct fi_eq_err_entry error = {0};
    assert_int_equal(await_event(a, &(uint32_t){0}, test_alloc(256)), -FI_EAVAIL);
    assert_true(fi_eq_readerr(a->eq, &error, 0) > 0);
    assert_true(error.err == FI_ECONNREFUSED && error.fid == &a->ep->fid);
    return error;
}

static void listen_at_b(void) {
    struct fi_info *info;
    size_t size = sizeof b->name;
    wish()->ep_attr->type = FI_EP_MSG;
    assert_fi(fi_getinfo(FI_VERSION(1, 17), "127.0.0.1", NULL, FI_SOURCE, wish(), &info));
    b = node_prepare(info);
    assert_fi(fi_passive_ep(b->fabric, info, &passive, NULL));
    assert_fi(fi_pep_bind(passive, &b->eq->fid, 0));
    assert_fi(fi_control(&passive->fid, FI_BACKLOG, &(int){16}));
    assert_fi(fi_listen(passive));
    assert_fi(fi_getname(&passive->fid, b->name, &size));
}

static struct fi_info *knock(void) {
    a = node_start();
    assert_int_equal(fi_inject(a->ep, "x", 1, 0), -FI_ENOTCONN);
    assert_fi(fi_connect(a->ep, b->name, "hello", 6));
    struct event request = expect_event(b, FI_CONNREQ);
    assert_true(request.entry->fid == &passive->fid && request.data_size == 6);
    assert_string_equal(request.entry->data, "hello");
    return request.entry->info;
}

static void converse(bool with_one_key) {
    listen_at_b();
    if (!with_one_key)
        setenv("WEFT_KEY", "a key that the server lacks", 1);
    struct fi_info *client = knock();
    uint8_t *in = test_alloc(LARGE), *out = patterned(LARGE, 1), spare;
    node_make_endpoint(b, client);
    fi_freeinfo(client);
    node_enable(b);
    assert_fi(fi_recv(b->ep, in, LARGE, NULL, 0, in));
    assert_fi(fi_recv(b->ep, &spare, 1, NULL, 0, &spare));
    assert_fi(fi_accept(b->ep, "welcome", 8));
    assert_ptr_equal(expect_event(b, FI_CONNECTED).entry->fid, &b->ep->fid);
    assert_string_equal(expect_event(a, FI_CONNECTED).entry->data, "welcome");
    assert_fi(fi_close(&passive->fid));

    POST(fi_send(a->ep, out, LARGE, NULL, 0, out));
    expect(b->rx, 0, in);
    expect(a->tx, 0, out);
    assert_pattern(in, LARGE, 1);
    struct fid_mr *region = expose(a, out, LARGE, 7);
    POST(fi_write(b->ep, "back", 5, NULL, 0, 0, 7, NULL));
    expect(b->tx, 0, NULL);
    assert_string_equal(out, "back");
    assert_fi(fi_close(&region->fid));

    assert_fi(fi_shutdown(a->ep, 0));
    assert_ptr_equal(expect_event(b, FI_SHUTDOWN).entry->fid, &b->ep->fid);
    expect(b->rx, FI_ECANCELED, &spare);
    POST(fi_send(b->ep, "late", 5, NULL, 0, NULL));
    expect(b->tx, FI_ESHUTDOWN, NULL);
    nodes_close();
}

TEST_EACH(a_connection_carries_private_data_messages_and_writes_until_it_is_shut_down, transports) {
    converse(true);
}

TEST(a_client_with_another_key_is_served_too_unless_the_server_has_weft_key) {
    converse(false);
}

TEST_EACH(with_weft_key_a_client_that_has_it_is_served, transports) {
    setenv("WEFT_KEY", "the key of the server", 1);
    converse(true);
}

TEST(with_weft_key_a_client_that_has_another_or_none_is_refused_unheard) {
    setenv("WEFT_KEY", "the key of the server", 1);
    listen_at_b();
    static const char *const keys[] = {"a key that the server lacks", ""};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        struct fi_eq_err_entry error = {0};
        setenv("WEFT_KEY", keys[i], 1);
        a = node_start();
        assert_fi(fi_connect(a->ep, b->name, "hello", 6));
        assert_int_equal(await_event(a, &(uint32_t){0}, test_alloc(256)), -FI_EAVAIL);
        assert_true(fi_eq_readerr(a->eq, &error, 0) > 0);
        assert_int_equal(error.err, FI_EACCES);
        assert_contains(error.err_data, "key");
        assert_int_equal(fi_eq_read(b->eq, &(uint32_t){0}, test_alloc(256), 256, 0), -FI_EAGAIN);
    }
    assert_fi(fi_close(&passive->fid));
    nodes_close();
}

static void connect_and_go(void) {
    _Alignas(8) uint8_t room[256];
    struct fi_eq_cm_entry *entry = (void *)room;
    uint32_t kind;
    node_make_endpoint(a, a->info);
    assert_fi(fi_connect(a->ep, b->name, NULL, 0));
    assert_true(await_event(b, &kind, entry) > 0 && kind == FI_CONNREQ);
    node_make_endpoint(b, entry->info);
    fi_freeinfo(entry->info);
    assert_fi(fi_accept(b->ep, NULL, 0));
    assert_true(await_event(b, &kind, entry) > 0 && kind == FI_CONNECTED);
    assert_true(await_event(a, &kind, entry) > 0 && kind == FI_CONNECTED);
    POST(fi_inject(a->ep, "unread", 7, 0));
    node_close_endpoint(a);
    assert_true(await_event(b, &kind, entry) > 0 && kind == FI_SHUTDOWN);
    node_close_endpoint(b);
}

TEST_EACH(a_server_keeps_nothing_for_connections_that_it_has_closed, transports) {
    listen_at_b();
    a = node_prepare(NULL);
    assert_level_heap(connect_and_go);
    assert_fi(fi_close(&passive->fid));
    nodes_close();
}

TEST(a_rejection_carries_private_data) {
    listen_at_b();
    struct fi_info *client = knock();
    assert_fi(fi_reject(passive, client->handle, "no", 3));
    assert_int_equal(fi_reject(passive, client->handle, "no", 3), -FI_EINVAL);
    fi_freeinfo(client);
    struct fi_eq_err_entry error = expect_refusal();
    assert_int_equal(error.err_data_size, 3);
    assert_string_equal(error.err_data, "no");
    assert_fi(fi_close(&passive->fid));
    nodes_close();
}

TEST(a_closed_passive_endpoint_refuses_waiting_and_later_clients) {
    listen_at_b();
    fi_freeinfo(knock());
    assert_fi(fi_close(&passive->fid));
    expect_refusal();
    a = node_start();
    assert_fi(fi_connect(a->ep, b->name, NULL, 0));
    assert_contains(expect_refusal().err_data, "127.0.0.1");
    nodes_close();
}
