/* Generic datatypes whose functions, like MPICH's, take whole elements only. */
#include <pthread.h>
#include <string.h>

#include "frontend/ucp/pair.h"

#define ALL UINT64_MAX

static struct {
    size_t element, length;
    pthread_t owner;
    size_t longest, refusals; /* of the pieces that the functions were given */
    int states;
} type;

static void *start_unpack(void *context, void *buffer, size_t count) {
    (void)context, (void)count;
    type.states++;
    return buffer;
}

static void *start_pack(void *context, const void *buffer, size_t count) {
    return start_unpack(context, (void *)buffer, count);
}

static size_t packed_size(void *state) {
    return state ? type.length : 0;
}

static void note_piece(size_t offset, size_t length) {
    assert_true(pthread_equal(pthread_self(), type.owner));
    assert_true(offset % type.element == 0 && offset + length <= type.length);
    type.longest = length > type.longest ? length : type.longest;
}

static size_t pack(void *state, size_t offset, void *to, size_t most) {
    note_piece(offset, most);
    memcpy(to, (char *)state + offset, most - most % type.element);
    return most - most % type.element;
}

static ucs_status_t unpack(void *state, size_t offset, const void *from, size_t length) {
    note_piece(offset, length);
    memcpy((char *)state + offset, from, length - length % type.element);
    type.refusals += length % type.element != 0;
    return length % type.element ? UCS_ERR_MESSAGE_TRUNCATED : UCS_OK;
}

static void finish(void *state) {
    type.states -= state != NULL;
}

static const ucp_request_param_t *generic_of(size_t element, size_t length) {
    static ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE};
    static const ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size,
                                             pack,       unpack,       finish};
    if (!param.datatype)
        assert_int_equal(ucp_dt_create_generic(&ops, NULL, &param.datatype), UCS_OK);
    type.element = element;
    type.length = length - length % element;
    type.owner = pthread_self();
    type.longest = type.refusals = 0;
    return &param;
}

static ucs_status_t transfer(const ucp_request_param_t *from, const ucp_request_param_t *to,
                             size_t length) {
    char *out = patterned(length, length), *in = test_alloc(type.length);
    void *receive = ucp_tag_recv_nbx(b.worker, in, to == &plain ? length : 1, 1, ALL, to);
    assert_done(ucp_tag_send_nbx(a.ep, out, from == &plain ? length : 1, 1, from));
    ucs_status_t status = finished(receive);
    assert_pattern(in, length - length % type.element, length);
    assert_int_equal(type.states, 0);
    return status;
}

TEST_EACH(pieces_keep_the_edges_that_the_sender_gave_them, transports) {
    static const size_t elements[] = {1, 3, 12, 100, 5000};
    pair_open(UCS_THREAD_MODE_SINGLE);
    for (size_t i = 0; i < COUNT_OF(elements); i++) {
        for (size_t length = 5000; length < 2000000; length *= 4) {
            const ucp_request_param_t *generic = generic_of(elements[i], length);
            assert_int_equal(transfer(generic, generic, type.length), UCS_OK);
            assert_int_equal(type.refusals, 0);
            assert_true(type.longest <= 64 << 10);
        }
    }
    pair_close();
}

TEST_EACH(an_element_that_is_longer_than_a_piece_is_packed, transports) {
    pair_open(UCS_THREAD_MODE_SINGLE);
    const ucp_request_param_t *generic = generic_of(100001, 500005);
    assert_int_equal(transfer(generic, &plain, type.length), UCS_OK);
    pair_close();
}

TEST_EACH(a_contiguous_sender_may_cut_any_element, transports) {
    pair_open(UCS_THREAD_MODE_SINGLE);
    for (size_t element = 1; element <= 32; element++) {
        const ucp_request_param_t *generic = generic_of(element, 700000);
        assert_int_equal(transfer(&plain, generic, type.length), UCS_OK);
    }
    const ucp_request_param_t *generic = generic_of(12, 700000);
    assert_int_equal(transfer(&plain, generic, type.length - 12), UCS_OK);
    assert_int_equal(transfer(&plain, generic, type.length - 5), UCS_ERR_MESSAGE_TRUNCATED);
    pair_close();
}

TEST_EACH(a_stream_may_be_read_in_parts_that_cut_elements, transports) {
    pair_open(UCS_THREAD_MODE_SINGLE);
    const ucp_request_param_t *generic = generic_of(12, 400000);
    char *in = test_alloc(type.length);
    void *send = ucp_stream_send_nbx(a.ep, patterned(type.length, 1), 1, generic);
    for (size_t at = 0, size, got; at < type.length; at += size) {
        size = 1 + random_below(type.length - at);
        assert_done(ucp_stream_recv_nbx(
            b.ep, in + at, size, &got,
            PARAM(UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_STREAM_RECV_FLAG_WAITALL)));
    }
    assert_done(send);
    assert_pattern(in, type.length, 1);
    pair_close();
}

TEST_EACH(the_functions_run_inside_the_clients_calls_only, transports) {
    pair_open(UCS_THREAD_MODE_SINGLE);
    const ucp_request_param_t *generic = generic_of(8, 1 << 20);
    char *in = test_alloc(type.length);
    void *receive = ucp_tag_recv_nbx(b.worker, in, type.length, 1, ALL, &plain);
    void *send = ucp_tag_send_nbx(a.ep, patterned(type.length, 1), 1, 1, generic);
    for (double end = now_seconds() + 0.2; now_seconds() < end; sleep_ms(1))
        ucp_worker_progress(b.worker);
    assert_done(send);
    assert_done(receive);
    assert_pattern(in, type.length, 1);
    pair_close();
}
