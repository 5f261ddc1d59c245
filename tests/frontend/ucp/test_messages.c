/* Tags, requests, datatypes, active messages and streams. */
#include <poll.h>
#include <pthread.h>
#include <string.h>

#include "frontend/ucp/pair.h"

enum { LARGE = 300000 };
#define ALL UINT64_MAX

TEST_EACH(callbacks_run_when_ucp_says, transports) {
    struct outcome sent = {0}, got = {0};
    char in[8];
    pair_open(UCS_THREAD_MODE_SINGLE);
    for (int i = 0; i < 2; i++)
        assert_done(ucp_tag_send_nbx(a.ep, "message", 8, 5, &plain));
    void *send = ucp_tag_send_nbx(
        a.ep, "message", 8, 6,
        PARAM(NOTED | UCP_OP_ATTR_FLAG_NO_IMM_CMPL, .cb.send = note_send, .user_data = &sent));
    assert_int_equal(sent.calls, 0);
    ucp_request_release(send);
    PROGRESS_UNTIL(sent.calls && ucp_tag_probe_nb(b.worker, 6, ALL, 0, &got.info));

    ucp_request_param_t *noted = PARAM(NOTED | UCP_OP_ATTR_FIELD_RECV_INFO, .cb.recv = note_recv,
                                       .user_data = &got, .recv_info.tag_info = &sent.info);
    assert_null(ucp_tag_recv_nbx(b.worker, in, 8, 5, ALL, noted));
    assert_true(!got.calls && sent.info.sender_tag == 5 && sent.info.length == 8);
    noted->op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    assert_int_equal(finished(ucp_tag_recv_nbx(b.worker, in, 4, 4, ~1ULL, noted)),
                     UCS_ERR_MESSAGE_TRUNCATED);
    assert_true(got.calls == 1 && got.info.sender_tag == 5 && got.info.length == 8);

    void *receive = ucp_tag_recv_nbx(b.worker, in, 8, 9, ALL, noted);
    ucp_request_cancel(b.worker, receive);
    assert_true(got.calls == 2 && got.status == UCS_ERR_CANCELED);
    ucp_request_free(receive);
    ucp_request_free(ucp_tag_recv_nbx(b.worker, in, 8, 9, ALL, noted));
    assert_done(ucp_tag_send_sync_nbx(a.ep, "another", 8, 9, &plain));
    assert_string_equal(in, "another");
    assert_true(UCS_PTR_IS_PTR(ucp_tag_recv_nbx(b.worker, in, 8, 9, ALL, noted)));
    pair_close();
    assert_int_equal(got.calls, 2);
}

TEST_EACH(posted_receives_call_back_with_their_own_results, transports) {
    enum { LENGTHS = 20 };
    struct outcome got[LENGTHS] = {0};
    char in[LENGTHS][LENGTHS];
    void *receives[LENGTHS];
    char *out = patterned(LENGTHS, 1);
    pair_open(UCS_THREAD_MODE_SINGLE);
    for (size_t i = 0; i < LENGTHS; i++)
        receives[i] = ucp_tag_recv_nbx(b.worker, in[i], LENGTHS, i, i % 3 ? ALL : 0xff,
                                       PARAM(NOTED, .cb.recv = note_recv, .user_data = &got[i]));
    for (size_t i = 0; i < LENGTHS; i++)
        assert_done(ucp_tag_send_nbx(a.ep, out, i, i % 3 ? i : i + 0x100, &plain));
    for (size_t i = 0; i < LENGTHS; i++) {
        assert_done(receives[i]);
        assert_true(got[i].calls == 1 && got[i].status == UCS_OK && got[i].info.length == i);
        assert_int_equal(got[i].info.sender_tag, i % 3 ? i : i + 0x100);
        assert_pattern(in[i], i, 1);
    }
    pair_close();
}

TEST_EACH(a_block_of_the_clients_holds_the_result_however_the_receive_ends, transports) {
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    ucp_tag_recv_info_t info;
    char in[8];
    pair_open(UCS_THREAD_MODE_SINGLE);
    assert_int_equal(ucp_context_query(b.context, &attr), UCS_OK);
    /* Aligned for a pointer and no more. */
    char *end = patterned(attr.request_size + 8, 1) + attr.request_size + 8;
    for (int early = 0; early < 2; early++) {
        if (early)
            PROGRESS_UNTIL(ucp_tag_probe_nb(b.worker, 3, ALL, 0, &info));
        ucp_tag_recv_nbx(b.worker, in, 8, 3, ALL, PARAM(UCP_OP_ATTR_FIELD_REQUEST, .request = end));
        for (int i = 0; i < 2 && !early; i++)
            assert_done(ucp_tag_send_nbx(a.ep, "message", 8 - i, 3, &plain));
        PROGRESS_UNTIL(ucp_request_test(end, &info) == UCS_OK);
        assert_true(info.sender_tag == 3 && info.length == 8U - early);
    }
    pair_close();
}

/* A datatype that, like MPI's, packs only whole elements, of 3 bytes. */
static int states;

static void *start_unpack(void *context, void *buffer, size_t count) {
    (void)context, (void)count;
    states++;
    return buffer;
}

static void *start_pack(void *context, const void *buffer, size_t count) {
    return start_unpack(context, (void *)buffer, count);
}

static size_t packed_size(void *state) {
    return state ? LARGE : 0;
}

static size_t pack(void *state, size_t offset, void *to, size_t most) {
    size_t length = most > 999 ? 999 : most / 3 * 3;
    memcpy(to, (char *)state + offset, length);
    return length;
}

static ucs_status_t unpack(void *state, size_t offset, const void *from, size_t length) {
    memcpy((char *)state + offset, from, length);
    return offset % 3 || length % 3 ? UCS_ERR_IO_ERROR : UCS_OK;
}

static void finish(void *state) {
    states -= state != NULL;
}

TEST_EACH(generic_types_and_pieces_meet, transports) {
    char *out = patterned(LARGE, 1), *in = test_alloc(LARGE), *back = test_alloc(LARGE);
    ucp_dt_iov_t pieces[] = {{in, 7}, {NULL, 0}, {in + 7, LARGE - 7}};
    ucp_request_param_t *generic = PARAM(UCP_OP_ATTR_FIELD_DATATYPE, .datatype = 0);
    ucp_request_param_t *iov = PARAM(UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_iov());
    pair_open(UCS_THREAD_MODE_SINGLE);
    ucp_dt_create_generic(
        &(ucp_generic_dt_ops_t){start_pack, start_unpack, packed_size, pack, unpack, finish}, NULL,
        &generic->datatype);
    void *send = ucp_tag_send_nbx(a.ep, out, 1, 1, generic);
    void *receive = ucp_tag_recv_nbx(a.worker, back, 1, 2, ALL, generic);
    ucp_dt_destroy(generic->datatype);
    assert_done(ucp_tag_recv_nbx(b.worker, pieces, 3, 1, ALL, iov));
    assert_done(ucp_tag_send_nbx(b.ep, pieces, 3, 2, iov));
    assert_done(send);
    assert_done(receive);
    assert_pattern(back, LARGE, 1);
    assert_int_equal(states, 0);
    pair_close();
}

static struct arrival {
    void *data;
    size_t length;
    uint64_t attributes;
    ucp_ep_h reply;
} arrivals[8];
static size_t arrived;

static ucs_status_t keep(void *argument, const void *header, size_t header_length, void *data,
                         size_t length, const ucp_am_recv_param_t *param) {
    assert_ptr_equal(argument, &b);
    assert_true(header_length == 5 && !strcmp(header, "head"));
    arrivals[arrived++] = (struct arrival){data, length, param->recv_attr, param->reply_ep};
    return UCS_INPROGRESS;
}

static ucs_status_t check_whole(void *argument, void *data, size_t length, ucp_ep_h reply,
                                unsigned flags) {
    (void)argument, (void)flags;
    assert_pattern(data, length, 1);
    arrivals[arrived++] = (struct arrival){.length = length, .reply = reply};
    return UCS_OK;
}

TEST_EACH(active_messages_keep_their_order_and_can_be_held, transports) {
    const struct {
        unsigned id, flags;
        size_t length;
        uint64_t attributes;
    } messages[] = {{2, 0, LARGE, 0},
                    {1, UCP_AM_SEND_FLAG_EAGER, LARGE, UCP_AM_RECV_ATTR_FLAG_DATA},
                    {1, 0, LARGE, UCP_AM_RECV_ATTR_FLAG_RNDV},
                    {1, UCP_AM_SEND_FLAG_RNDV, 9, UCP_AM_RECV_ATTR_FLAG_RNDV},
                    {1, UCP_AM_SEND_FLAG_REPLY, 10,
                     UCP_AM_RECV_ATTR_FLAG_DATA | UCP_AM_RECV_ATTR_FIELD_REPLY_EP},
                    {2, 0, 11, 0},
                    {1, 0, 0, UCP_AM_RECV_ATTR_FLAG_DATA}};
    char *out = patterned(LARGE, 1);
    void *sends[COUNT_OF(messages)];
    pair_open(UCS_THREAD_MODE_SINGLE);
    ucp_worker_set_am_recv_handler(
        b.worker, &(ucp_am_handler_param_t){ALL, 1, UCP_AM_FLAG_PERSISTENT_DATA, keep, &b});
    ucp_worker_set_am_handler(b.worker, 2, check_whole, NULL, UCP_AM_FLAG_WHOLE_MSG);
    for (size_t i = 0; i < COUNT_OF(messages); i++) {
        char header[] = "head";
        sends[i] =
            ucp_am_send_nbx(a.ep, messages[i].id, header, sizeof header, out, messages[i].length,
                            PARAM(UCP_OP_ATTR_FIELD_FLAGS,
                                  .flags = messages[i].flags | UCP_AM_SEND_FLAG_COPY_HEADER));
        memset(header, 0, sizeof header);
    }
    PROGRESS_UNTIL(arrived == COUNT_OF(messages));
    assert_ptr_equal(arrivals[4].reply, b.ep);
    for (size_t i = 0; i < COUNT_OF(messages); i++) {
        char *in = test_alloc(LARGE);
        assert_int_equal(arrivals[i].length, messages[i].length);
        assert_int_equal(arrivals[i].attributes, messages[i].attributes);
        if (arrivals[i].data && arrivals[i].length) {
            void *receive = ucp_am_recv_data_nbx(b.worker, arrivals[i].data, in, LARGE, &plain);
            if (arrivals[i].attributes & UCP_AM_RECV_ATTR_FLAG_RNDV)
                assert_true(UCS_PTR_IS_PTR(receive) && !ucp_request_is_completed(receive));
            assert_done(receive);
            assert_pattern(in, messages[i].length, 1);
        } else if (arrivals[i].data) {
            ucp_am_data_release(b.worker, arrivals[i].data);
        }
        assert_done(sends[i]);
    }
    pair_close();
}

static void *body_receive;

/* The second message takes the memory that the first has left. */
static ucs_status_t receive_at_once(void *in, const void *header, size_t header_length, void *data,
                                    size_t length, const ucp_am_recv_param_t *param) {
    assert_true(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV);
    body_receive = ucp_am_recv_data_nbx(b.worker, data, in, length, &plain);
    assert_done(
        ucp_am_send_nbx(a.ep, 2, patterned(header_length, 3), header_length, in, length, &plain));
    assert_done(ucp_tag_send_sync_nbx(a.ep, NULL, 0, 1, &plain));
    assert_pattern(header, header_length, 2);
    arrived++;
    return UCS_OK;
}

TEST_EACH(a_header_lasts_through_a_handler_that_receives_the_body, transports) {
    char in[9];
    pair_open(UCS_THREAD_MODE_SINGLE);
    ucp_request_free(ucp_tag_recv_nbx(b.worker, NULL, 0, 1, ALL, &plain));
    ucp_worker_set_am_recv_handler(b.worker,
                                   &(ucp_am_handler_param_t){ALL, 1, 0, receive_at_once, in});
    assert_done(ucp_am_send_nbx(a.ep, 1, patterned(40, 2), 40, patterned(sizeof in, 1), sizeof in,
                                PARAM(UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_AM_SEND_FLAG_RNDV)));
    PROGRESS_UNTIL(arrived);
    assert_done(body_receive);
    assert_pattern(in, sizeof in, 1);
    pair_close();
}

TEST_EACH(streams_give_whole_elements_and_mix_with_polling, transports) {
    char *out = patterned(LARGE, 1), *in = test_alloc(LARGE);
    size_t length = 0;
    ucp_stream_poll_ep_t ready;
    pair_open(UCS_THREAD_MODE_SINGLE);
    void *receive =
        ucp_stream_recv_nbx(b.ep, in, 10, &length,
                            PARAM(UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_contig(4)));
    assert_done(ucp_stream_send_nbx(a.ep, out, 11, &plain));
    PROGRESS_UNTIL(ucp_stream_recv_request_test(receive, &length) == UCS_OK);
    ucp_request_free(receive);
    assert_int_equal(length, 8);
    char *data = ucp_stream_recv_data_nb(b.ep, &length);
    assert_int_equal(length, 3);
    memcpy(in + 8, data, 3);
    ucp_stream_data_release(b.ep, data);

    for (int i = 0; i < 2; i++)
        assert_done(ucp_stream_send_nbx(a.ep, out, 5, &plain));
    assert_done(ucp_tag_send_nbx(a.ep, NULL, 0, 1, &plain));
    assert_done(ucp_tag_recv_nbx(b.worker, NULL, 0, 1, ALL, &plain));
    for (int i = 0; i < 2; i++) {
        PROGRESS_UNTIL((data = ucp_stream_recv_data_nb(b.ep, &length)));
        assert_int_equal(length, 5);
        ucp_stream_data_release(b.ep, data);
    }

    assert_int_equal(ucp_stream_worker_poll(b.worker, &ready, 1, 0), 0);
    void *send = ucp_stream_send_nbx(a.ep, out + 11, LARGE - 11, &plain);
    PROGRESS_UNTIL(ucp_stream_worker_poll(b.worker, &ready, 1, 0));
    assert_ptr_equal(ready.ep, b.ep);
    assert_done(
        ucp_stream_recv_nbx(b.ep, in + 11, LARGE - 11, &length,
                            PARAM(UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_STREAM_RECV_FLAG_WAITALL)));
    assert_done(send);
    assert_pattern(in, LARGE, 1);
    receive = ucp_stream_recv_nbx(b.ep, in, 1, &length, &plain);
    assert_done(ucp_ep_close_nbx(b.ep, &plain));
    assert_int_equal(finished(receive), UCS_ERR_CANCELED);
    pair_close();
}

TEST_EACH(a_flush_waits_for_short_sends_and_not_for_receives, transports) {
    pair_open(UCS_THREAD_MODE_SINGLE);
    void *large = ucp_tag_send_nbx(a.ep, patterned(LARGE, 1), LARGE, 1, &plain);
    void *small = ucp_tag_send_nbx(a.ep, "small", 6, 2, &plain);
    assert_done(ucp_worker_flush_nbx(a.worker, &plain));
    assert_true(!small || ucp_request_is_completed(small));
    assert_done(small);
    assert_false(ucp_request_is_completed(large));
    assert_done(ucp_ep_close_nb(a.ep, UCP_EP_CLOSE_MODE_FORCE));
    assert_int_equal(ucp_request_check_status(large), UCS_ERR_CANCELED);
    ucp_request_free(large);
    pair_close();
}

static void *exchange(void *tag) {
    for (uint64_t round = 0, in; round < 100; round++) {
        void *receive = ucp_tag_recv_nbx(b.worker, &in, 8, (uintptr_t)tag, ALL, &plain);
        assert_done(ucp_tag_send_nbx(a.ep, &round, 8, (uintptr_t)tag, &plain));
        assert_done(receive);
        assert_int_equal(in, round);
    }
    return NULL;
}

TEST_EACH(threads_share_workers, transports) {
    pthread_t threads[3];
    pair_open(UCS_THREAD_MODE_MULTI);
    for (uintptr_t i = 0; i < COUNT_OF(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, exchange, (void *)i), 0);
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_join(threads[i], NULL);
    pair_close();
}

static void *poll_without_progress(void *request) {
    while (!ucp_request_is_completed(request))
        sched_yield();
    return NULL;
}

/* For the thread sanitizer: the poller takes no lock. */
TEST(a_thread_polls_a_generic_receive_that_another_unpacks) {
    pthread_t poller;
    char in[6];
    ucp_request_param_t *generic = PARAM(UCP_OP_ATTR_FIELD_DATATYPE, .datatype = 0);
    pair_open(UCS_THREAD_MODE_MULTI);
    ucp_dt_create_generic(
        &(ucp_generic_dt_ops_t){start_pack, start_unpack, packed_size, pack, unpack, finish}, NULL,
        &generic->datatype);
    void *receive = ucp_tag_recv_nbx(b.worker, in, 1, 1, ALL, generic);
    assert_int_equal(pthread_create(&poller, NULL, poll_without_progress, receive), 0);
    assert_done(ucp_tag_send_nbx(a.ep, "hello", 6, 1, &plain));
    PROGRESS_UNTIL(ucp_request_is_completed(receive));
    pthread_join(poller, NULL);
    assert_done(receive);
    assert_string_equal(in, "hello");
    ucp_dt_destroy(generic->datatype);
    pair_close();
}

TEST_EACH(an_armed_worker_wakes_for_a_message_or_a_signal, transports) {
    struct pollfd ready = {.events = POLLIN};
    with_wakeup = true;
    pair_open(UCS_THREAD_MODE_SINGLE);
    exchange(NULL);
    assert_int_equal(ucp_worker_get_efd(b.worker, &ready.fd), UCS_OK);
    for (int signal = 0; signal < 2; signal++) {
        PROGRESS_UNTIL(ucp_worker_arm(b.worker) == UCS_OK && !poll(&ready, 1, 0));
        if (signal)
            ucp_worker_signal(b.worker);
        else
            assert_done(ucp_tag_send_nbx(a.ep, "up", 3, 1, &plain));
        assert_int_equal(poll(&ready, 1, 20000), 1);
    }
    pair_close();
}

/* As in an event loop, where other tasks run between the arming and the sleep. */
TEST_EACH(work_that_is_posted_after_the_arming_wakes_the_worker, transports) {
    enum { LONG = 8 << 20 };
    struct pollfd ready = {.events = POLLIN};
    char *out = patterned(LONG, 1), *in = test_alloc(LONG);
    with_wakeup = true;
    pair_open(UCS_THREAD_MODE_SINGLE);
    assert_int_equal(ucp_worker_get_efd(b.worker, &ready.fd), UCS_OK);
    for (int turn = 0; turn < 4; turn++) {
        void *other = turn % 2 ? ucp_tag_recv_nbx(a.worker, in, LONG, 1, ALL, &plain)
                               : ucp_tag_send_nbx(a.ep, out, LONG, 1, &plain);
        PROGRESS_UNTIL(turn % 2 ||
                       ucp_tag_probe_nb(b.worker, 1, ALL, 0, &(ucp_tag_recv_info_t){0}));
        PROGRESS_UNTIL(ucp_worker_arm(b.worker) == UCS_OK && !poll(&ready, 1, 0));
        void *ours = turn % 2 ? ucp_tag_send_nbx(b.ep, out, LONG, 1, &plain)
                              : ucp_tag_recv_nbx(b.worker, in, LONG, 1, ALL, &plain);
        while (ours && !ucp_request_is_completed(ours)) {
            ucp_worker_progress(a.worker);
            if (poll(&ready, 1, 0))
                while (ucp_worker_progress(b.worker) || ucp_worker_arm(b.worker) != UCS_OK)
                    ucp_worker_progress(a.worker);
        }
        assert_done(ours);
        assert_done(other);
    }
    assert_pattern(in, LONG, 1);
    pair_close();
}

static ucs_status_t after_the_send(void *sent, const void *header, size_t header_length, void *data,
                                   size_t length, const ucp_am_recv_param_t *param) {
    (void)header, (void)header_length, (void)data, (void)length, (void)param;
    assert_int_equal(((struct outcome *)sent)->calls, 1);
    assert_int_equal(a.error, UCS_OK);
    arrived++;
    return UCS_OK;
}

/* MPICH keeps the state of a get's request and that of its reply in one union. */
TEST_EACH(callbacks_and_handlers_run_in_the_order_of_their_causes, transports) {
    struct outcome sent = {0};
    pair_open(UCS_THREAD_MODE_SINGLE);
    exchange(NULL);
    ucp_worker_set_am_recv_handler(a.worker,
                                   &(ucp_am_handler_param_t){ALL, 1, 0, after_the_send, &sent});
    void *receive = ucp_tag_recv_nbx(b.worker, NULL, 0, 1, ALL, &plain);
    ucp_request_release(ucp_tag_send_sync_nbx(
        a.ep, NULL, 0, 1, PARAM(NOTED, .cb.send = note_send, .user_data = &sent)));
    while (!ucp_request_is_completed(receive))
        ucp_worker_progress(b.worker);
    ucp_request_free(receive);
    for (int i = 0; i < 5; i++) {
        void *send = ucp_am_send_nbx(b.ep, 1, NULL, 0, NULL, 0, &plain);
        while (send && !ucp_request_is_completed(send))
            ucp_worker_progress(b.worker);
        if (send)
            ucp_request_free(send);
    }
    ucp_worker_destroy(b.worker);
    b.worker = NULL;
    PROGRESS_UNTIL(a.error);
    assert_int_equal(arrived, 5);
    pair_close();
}
