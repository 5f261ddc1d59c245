/* CUDA memory, and triggered posts on a CUDA stream. */
#include "frontend/ucc/member.h"
#include "gpu/gpu.h"

static int64_t read_value(const int64_t *value) {
    return *(int64_t *)gpu_fetch(value, sizeof *value);
}

static void on_stream(struct member *member) {
    gpu_start();
    void *stream = gpu_stream();
    int64_t *values = gpu_alloc(3 * sizeof *values);
    gpu_write(values, (int64_t[]){1 + member->rank, 10, 0}, 3 * sizeof *values);
    ucc_coll_args_t args = sum_args(values);
    args.dst.info.mem_type = member->rank ? UCC_MEMORY_TYPE_CUDA : UCC_MEMORY_TYPE_UNKNOWN;
    run(member, args);
    assert_int_equal(read_value(values), 3);

    ucc_ee_h engine;
    ucc_coll_req_h request;
    ucc_ev_t *event;
    assert_ucc(ucc_ee_create(
        member->team, &(ucc_ee_params_t){UCC_EE_CUDA_STREAM, stream, sizeof stream}, &engine));
    assert_ucc(ucc_collective_init(&args, &request, member->team));
    unsigned block = gpu_block(stream);
    gpu_queue_copy(stream, values, values + 1, sizeof *values);
    assert_ucc(ucc_collective_triggered_post(
        engine, &(ucc_ev_t){.ev_type = UCC_EVENT_COMPUTE_COMPLETE, .req = request}));
    assert_ucc(ucc_ee_get_event(engine, &event));
    assert_true(event->ev_type == UCC_EVENT_COLLECTIVE_POST && event->req == request);
    assert_ucc(ucc_ee_ack_event(engine, event));
    gpu_queue_copy(stream, values + 2, values, sizeof *values);
    for (int turn = 0; turn < 100; turn++)
        assert_ucc(ucc_context_progress(member->context));
    assert_int_equal(ucc_collective_test(request), UCC_INPROGRESS);
    gpu_unblock(block);
    assert_ucc(finish(member, request));
    gpu_sync(stream);
    assert_int_equal(read_value(values + 2), 20);
    assert_ucc(ucc_ee_destroy(engine));
}

TEST(a_triggered_post_is_ordered_on_its_stream) {
    members_run(2, UCC_THREAD_SINGLE, on_stream);
}
