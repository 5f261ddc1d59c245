/* The tests of collectives: blocking calls on floats, back to back. The size is that of one
 * member's block. The common ones use their short forms, unless an algorithm is forced. */
#include "bench.h"

static uint64_t floats(const struct bench *bench) {
    return bench->bytes / sizeof(float);
}

static weft_collective_args describe(const struct bench *bench, weft_collective_kind kind,
                                     void *out, int root) {
    return *WEFT_ARGS(weft_collective_args, .kind = kind, .root = root,
                      .in = kind == WEFT_BROADCAST ? NULL : bench->out, .out = out,
                      .count = floats(bench), .type = WEFT_F32, .reduction = WEFT_SUM,
                      .algorithm = bench->algorithm);
}

static weft_status general(struct bench *bench, weft_collective_kind kind, void *out, int root) {
    weft_collective_args args = describe(bench, kind, out, root);
    return weft_collective_with(bench->team, &args, NULL);
}

bool bench_algorithm_fits(struct bench *bench, weft_collective_kind kind) {
    /* Preparing sends nothing and touches no buffer, so any two addresses do that are far apart. */
    weft_collective_args args = describe(bench, kind, (void *)((uintptr_t)1 << 62), 0);
    weft_collective *collective;
    args.in = kind == WEFT_BROADCAST ? NULL : &args;
    weft_status status = weft_collective_prepare(bench->team, &args, &collective);
    if (status == WEFT_OK)
        weft_collective_free(collective);
    else if (status != WEFT_ERR_UNSUPPORTED)
        must(status);
    int32_t fits = status == WEFT_OK;
    must(weft_allreduce(bench->team, &fits, &fits, 1, WEFT_I32, WEFT_MIN, NULL));
    return fits;
}

static void barriers(struct bench *bench, uint64_t calls) {
    while (calls--)
        must(bench->algorithm ? general(bench, WEFT_BARRIER, NULL, 0)
                              : weft_barrier(bench->team, NULL));
}

static void allreduces(struct bench *bench, uint64_t calls) {
    while (calls--)
        must(bench->algorithm ? general(bench, WEFT_ALLREDUCE, bench->in, 0)
                              : weft_allreduce(bench->team, bench->out, bench->in, floats(bench),
                                               WEFT_F32, WEFT_SUM, NULL));
}

/* Each member is the root in turn. With one root, calls would overlap and measure a rate. */
static void broadcasts(struct bench *bench, uint64_t calls) {
    while (calls--) {
        for (int root = 0; root < bench->size; root++) {
            void *buffer = root == bench->rank ? bench->out : bench->in;
            must(bench->algorithm
                     ? general(bench, WEFT_BROADCAST, buffer, root)
                     : weft_broadcast(bench->team, buffer, floats(bench), WEFT_F32, root, NULL));
        }
    }
}

static void allgathers(struct bench *bench, uint64_t calls) {
    while (calls--)
        must(bench->algorithm ? general(bench, WEFT_ALLGATHER, bench->in, 0)
                              : weft_allgather(bench->team, bench->out, bench->in, floats(bench),
                                               WEFT_F32, NULL));
}

static void alltoalls(struct bench *bench, uint64_t calls) {
    while (calls--)
        must(bench->algorithm ? general(bench, WEFT_ALLTOALL, bench->in, 0)
                              : weft_alltoall(bench->team, bench->out, bench->in, floats(bench),
                                              WEFT_F32, NULL));
}

static void reduce_scatters(struct bench *bench, uint64_t calls) {
    while (calls--)
        must(bench->algorithm ? general(bench, WEFT_REDUCE_SCATTER, bench->in, 0)
                              : weft_reduce_scatter(bench->team, bench->out, bench->in,
                                                    floats(bench), WEFT_F32, WEFT_SUM, NULL));
}

static void to_each_root(struct bench *bench, weft_collective_kind kind, uint64_t calls) {
    while (calls--)
        for (int root = 0; root < bench->size; root++)
            must(general(bench, kind, bench->in, root));
}

static void reduces(struct bench *bench, uint64_t calls) {
    to_each_root(bench, WEFT_REDUCE, calls);
}

static void gathers(struct bench *bench, uint64_t calls) {
    to_each_root(bench, WEFT_GATHER, calls);
}

static void scatters(struct bench *bench, uint64_t calls) {
    to_each_root(bench, WEFT_SCATTER, calls);
}

static void scans(struct bench *bench, uint64_t calls) {
    while (calls--)
        must(general(bench, WEFT_SCAN, bench->in, 0));
}

static double time_blocks(struct bench *bench, bench_step step, int out_blocks, int in_blocks) {
    bench_buffers(bench, (uint64_t)out_blocks * bench->bytes, (uint64_t)in_blocks * bench->bytes);
    return bench_time(bench, step);
}

static void check_sum(const struct bench *bench, int ranks, uint64_t first) {
    for (uint64_t i = 0; i < floats(bench); i++) {
        float sum = 0;
        for (int rank = 0; rank < ranks; rank++)
            sum += bench_value(bench, rank, first + i);
        bench_require(bench, ((const float *)bench->in)[i] == sum);
    }
}

static void check_blocks(const struct bench *bench, uint64_t first) {
    for (int rank = 0; bench->bytes && rank < bench->size; rank++)
        bench_check(bench, (const char *)bench->in + (uint64_t)rank * bench->bytes, bench->bytes,
                    rank, first);
}

double measure_barrier(struct bench *bench) {
    return time_blocks(bench, barriers, 0, 0);
}

double measure_allreduce(struct bench *bench) {
    double seconds = time_blocks(bench, allreduces, 1, 1);
    check_sum(bench, bench->size, 0);
    return seconds;
}

double measure_bcast(struct bench *bench) {
    double seconds = time_blocks(bench, broadcasts, 1, 1);
    int last_root = bench->size - (bench->rank == bench->size - 1 ? 2 : 1);
    if (last_root >= 0)
        bench_check(bench, bench->in, bench->bytes, last_root, 0);
    return seconds / bench->size;
}

double measure_allgather(struct bench *bench) {
    double seconds = time_blocks(bench, allgathers, 1, bench->size);
    check_blocks(bench, 0);
    return seconds;
}

double measure_alltoall(struct bench *bench) {
    double seconds = time_blocks(bench, alltoalls, bench->size, bench->size);
    check_blocks(bench, (uint64_t)bench->rank * floats(bench));
    return seconds;
}

double measure_reduce_scatter(struct bench *bench) {
    double seconds = time_blocks(bench, reduce_scatters, bench->size, 1);
    check_sum(bench, bench->size, (uint64_t)bench->rank * floats(bench));
    return seconds;
}

double measure_reduce(struct bench *bench) {
    double seconds = time_blocks(bench, reduces, 1, 1);
    check_sum(bench, bench->size, 0);
    return seconds / bench->size;
}

double measure_gather(struct bench *bench) {
    double seconds = time_blocks(bench, gathers, 1, bench->size);
    check_blocks(bench, 0);
    return seconds / bench->size;
}

double measure_scatter(struct bench *bench) {
    double seconds = time_blocks(bench, scatters, bench->size, 1);
    bench_check(bench, bench->in, bench->bytes, bench->size - 1,
                (uint64_t)bench->rank * floats(bench));
    return seconds / bench->size;
}

double measure_scan(struct bench *bench) {
    double seconds = time_blocks(bench, scans, 1, 1);
    check_sum(bench, bench->rank + 1, 0);
    return seconds;
}
