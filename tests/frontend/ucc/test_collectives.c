/* Every collective, type and operation through UCC's API, against plain arithmetic. */
#include <stdlib.h>
#include <string.h>

#include "frontend/ucc/member.h"

static const char *const transports[] = {"shm", "tcp"};

/* ---- Every collective ---- */

enum { ROOM = 40000, UNTOUCHED = -1 };

struct trial {
    const struct member *member;
    ucc_coll_type_t type;
    int root, count;
    bool in_place, wide;
    int32_t *src, *dst, *wanted;
    uint64_t lists[2][2][MEMBERS_MOST];
    ucc_coll_args_t args;
};

static bool is(const struct trial *trial, unsigned types) {
    return trial->type & types;
}

enum {
    GATHERS = UCC_COLL_TYPE_GATHER | UCC_COLL_TYPE_GATHERV,
    SCATTERS = UCC_COLL_TYPE_SCATTER | UCC_COLL_TYPE_SCATTERV,
    ALLGATHERS = UCC_COLL_TYPE_ALLGATHER | UCC_COLL_TYPE_ALLGATHERV,
    ALLTOALLS = UCC_COLL_TYPE_ALLTOALL | UCC_COLL_TYPE_ALLTOALLV,
    REDUCE_SCATTERS = UCC_COLL_TYPE_REDUCE_SCATTER | UCC_COLL_TYPE_REDUCE_SCATTERV,
    DISPLACED = UCC_COLL_TYPE_GATHERV | UCC_COLL_TYPE_SCATTERV | UCC_COLL_TYPE_ALLGATHERV |
                UCC_COLL_TYPE_ALLTOALLV,
    LISTED = DISPLACED | UCC_COLL_TYPE_REDUCE_SCATTERV,
};

/* Of the block that belongs to a rank, or that passes between it and us. Some are empty. */
static int count_of(const struct trial *trial, int rank) {
    int other = is(trial, ALLTOALLS) ? trial->member->rank : 0;
    return trial->count * (is(trial, LISTED) ? (rank + other + 1) % 3 : 1);
}

/* Displaced blocks lie backwards, with gaps. */
static int offset_of(const struct trial *trial, int rank) {
    if (is(trial, DISPLACED))
        return (trial->member->size - 1 - rank) * (2 * trial->count + 1);
    return rank ? offset_of(trial, rank - 1) + count_of(trial, rank - 1) : 0;
}

/* `from` is a rank, or -1 for the sum over all. */
static void fill(const struct trial *trial, int32_t *block, int count, int from, int to) {
    int size = trial->member->size;
    for (int at = 0; at < count; at++)
        block[at] =
            from < 0 ? size * (at * 64 + to * 8) + size * (size - 1) / 2 : at * 64 + to * 8 + from;
}

static void describe_one(struct trial *trial, bool is_dst, int count) {
    *(is_dst ? &trial->args.dst.info : &trial->args.src.info) =
        info_of(is_dst ? trial->dst : trial->src, count, UCC_DT_INT32);
}

static void describe_all(struct trial *trial, bool is_dst) {
    if (!is(trial, LISTED)) {
        describe_one(trial, is_dst, trial->count * trial->member->size);
        return;
    }
    uint64_t(*lists)[MEMBERS_MOST] = trial->lists[is_dst];
    size_t width = trial->wide ? 8 : 4;
    for (int rank = 0; rank < trial->member->size; rank++) {
        memcpy((char *)lists[0] + rank * width, &(uint64_t){count_of(trial, rank)}, width);
        memcpy((char *)lists[1] + rank * width, &(uint64_t){offset_of(trial, rank)}, width);
    }
    *(is_dst ? &trial->args.dst.info_v : &trial->args.src.info_v) = (ucc_coll_buffer_info_v_t){
        is_dst ? trial->dst : trial->src, lists[0], lists[1], UCC_DT_INT32, UCC_MEMORY_TYPE_HOST};
}

static void set_up_gather(struct trial *trial) {
    int me = trial->member->rank;
    bool receives = is(trial, ALLGATHERS) || me == trial->root;
    bool in_place = trial->in_place && receives;
    fill(trial, in_place ? trial->dst + offset_of(trial, me) : trial->src, count_of(trial, me), me,
         0);
    if (!in_place)
        describe_one(trial, false, count_of(trial, me));
    if (receives)
        describe_all(trial, true);
    for (int rank = 0; receives && rank < trial->member->size; rank++)
        fill(trial, trial->wanted + offset_of(trial, rank), count_of(trial, rank), rank, 0);
}

static void set_up_scatter(struct trial *trial) {
    int me = trial->member->rank;
    for (int rank = 0; me == trial->root && rank < trial->member->size; rank++)
        fill(trial, trial->src + offset_of(trial, rank), count_of(trial, rank), me, rank);
    if (me == trial->root)
        describe_all(trial, false);
    if (me == trial->root && trial->in_place)
        return;
    describe_one(trial, true, count_of(trial, me));
    fill(trial, trial->wanted, count_of(trial, me), trial->root, me);
}

static void set_up_alltoall(struct trial *trial) {
    int me = trial->member->rank;
    int32_t *input = trial->in_place ? trial->dst : trial->src;
    for (int rank = 0; rank < trial->member->size; rank++) {
        fill(trial, input + offset_of(trial, rank), count_of(trial, rank), me, rank);
        fill(trial, trial->wanted + offset_of(trial, rank), count_of(trial, rank), rank, me);
    }
    describe_all(trial, true);
    if (!trial->in_place)
        describe_all(trial, false);
}

static void set_up_reduce_scatter(struct trial *trial) {
    int me = trial->member->rank;
    int32_t *input = trial->in_place ? trial->dst : trial->src;
    for (int rank = 0; rank < trial->member->size; rank++)
        fill(trial, input + offset_of(trial, rank), count_of(trial, rank), me, rank);
    if (!trial->in_place)
        describe_one(trial, false, offset_of(trial, trial->member->size));
    if (trial->in_place || is(trial, LISTED))
        describe_all(trial, true);
    else
        describe_one(trial, true, trial->count);
    fill(trial, trial->wanted + (trial->in_place ? offset_of(trial, me) : 0), count_of(trial, me),
         -1, me);
}

static void set_up_reduce(struct trial *trial) {
    int me = trial->member->rank;
    bool receives = is(trial, UCC_COLL_TYPE_ALLREDUCE) || me == trial->root;
    bool in_place = trial->in_place && receives;
    fill(trial, in_place ? trial->dst : trial->src, trial->count, me, 0);
    if (!in_place)
        describe_one(trial, false, trial->count);
    if (!receives)
        return;
    describe_one(trial, true, trial->count);
    fill(trial, trial->wanted, trial->count, -1, 0);
}

static void set_up(struct trial *trial) {
    if (is(trial, GATHERS | ALLGATHERS)) {
        set_up_gather(trial);
    } else if (is(trial, SCATTERS)) {
        set_up_scatter(trial);
    } else if (is(trial, ALLTOALLS)) {
        set_up_alltoall(trial);
    } else if (is(trial, REDUCE_SCATTERS)) {
        set_up_reduce_scatter(trial);
    } else if (is(trial, UCC_COLL_TYPE_REDUCE | UCC_COLL_TYPE_ALLREDUCE)) {
        set_up_reduce(trial);
    } else if (is(trial, UCC_COLL_TYPE_BCAST)) {
        trial->args.src.info = info_of(trial->dst, trial->count, UCC_DT_INT32);
        fill(trial, trial->dst, trial->count, trial->member->rank, 0);
        fill(trial, trial->wanted, trial->count, trial->root, 0);
    }
}

/* Twice, as a persistent request. What a member does not use is garbage. */
static void try_collective(struct trial *trial) {
    ucc_coll_args_t *args = &trial->args;
    memset(args, 0xa5, sizeof *args);
    args->mask = UCC_COLL_ARGS_FIELD_FLAGS;
    args->flags =
        UCC_COLL_ARGS_FLAG_PERSISTENT | (trial->in_place ? UCC_COLL_ARGS_FLAG_IN_PLACE : 0) |
        (trial->wide ? UCC_COLL_ARGS_FLAG_COUNT_64BIT | UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT : 0);
    args->coll_type = trial->type;
    args->op = UCC_OP_SUM;
    args->root = trial->root;
    size_t used = (size_t)trial->member->size * (2 * trial->count + 2);
    ucc_coll_req_h request = NULL;
    for (int round = 0; round < 2; round++) {
        memset(trial->dst, UNTOUCHED, used * sizeof(int32_t));
        memset(trial->wanted, UNTOUCHED, used * sizeof(int32_t));
        set_up(trial);
        if (!request)
            assert_ucc(ucc_collective_init(args, &request, trial->member->team));
        assert_ucc(ucc_collective_post(request));
        assert_ucc(await(trial->member, request));
        bool scratch = trial->in_place && is(trial, REDUCE_SCATTERS);
        for (size_t at = 0; at < used; at++)
            if (trial->dst[at] != trial->wanted[at] && !(scratch && trial->wanted[at] == UNTOUCHED))
                test_fail("type %#x, count %d, in place %d: element %zu is %d, not %d", trial->type,
                          trial->count, trial->in_place, at, trial->dst[at], trial->wanted[at]);
    }
    assert_ucc(ucc_collective_finalize(request));
}

static void try_every_collective(struct member *member) {
    static const int counts[] = {0, 3, 6000};
    int32_t *room = test_alloc(3 * ROOM * sizeof *room);
    struct trial trial = {member, .src = room, .dst = room + ROOM, .wanted = room + 2 * ROOM};
    for (trial.type = 1; trial.type < UCC_COLL_TYPE_LAST; trial.type *= 2)
        for (int way = 0; way < 6; way++) {
            trial.count = counts[way % 3];
            trial.in_place = way / 3;
            trial.wide = way % 2;
            trial.root = (way + way / 3) % member->size;
            try_collective(&trial);
        }
}

TEST_EACH(every_collective_gives_its_result, transports) {
    members_run(3, UCC_THREAD_SINGLE, try_every_collective);
}

TEST(every_collective_works_alone) {
    members_run(1, UCC_THREAD_SINGLE, try_every_collective);
}

static void gather_far_apart(struct member *member) {
    int32_t mine = member->rank + 10;
    int32_t all[3] = {0};
    uint32_t counts[2] = {1, 1};
    int32_t backwards[2] = {0, -2};
    ucc_coll_args_t args = {
        .coll_type = UCC_COLL_TYPE_ALLGATHERV,
        .src.info = info_of(&mine, 4, UCC_DT_UINT8),
        .dst.info_v = {all + 2, (void *)counts, (void *)backwards, .datatype = UCC_DT_INT32}};
    run(member, args);
    assert_memory_equal(all, ((int32_t[]){11, 0, 10}), sizeof all);

    uint32_t bytes[2] = {4, 4};
    uint64_t addresses[2] = {(uintptr_t)&all[1], (uintptr_t)&all[2]};
    args.mask = UCC_COLL_ARGS_FIELD_FLAGS;
    args.flags = UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT;
    args.dst.info_v =
        (ucc_coll_buffer_info_v_t){NULL, (void *)bytes, addresses, .datatype = UCC_DT_UINT8};
    run(member, args);
    assert_memory_equal(all, ((int32_t[]){11, 10, 11}), sizeof all);
}

TEST(displacements_may_be_negative_or_addresses) {
    members_run(2, UCC_THREAD_SINGLE, gather_far_apart);
}

static void skip_the_empty(struct member *member) {
    if (member->rank == 0)
        run(member, (ucc_coll_args_t){.coll_type = UCC_COLL_TYPE_BCAST, .root = 1});
    assert_int_equal(sum_over(member, 1), 2);
}

TEST(an_empty_collective_needs_no_other_member) {
    members_run(2, UCC_THREAD_SINGLE, skip_the_empty);
}

/* ---- Every type and operation ---- */

/* Writes a small whole number, and returns the type's size. */
static size_t encode(ucc_datatype_t type, int number, void *to) {
    float real = (float)number;
    uint32_t bits;
    memcpy(&bits, &real, sizeof bits);
    switch (type) {
    case UCC_DT_FLOAT16:
        *(uint16_t *)to = number ? (bits >> 13) - ((127 - 15) << 10) : 0;
        return 2;
    case UCC_DT_BFLOAT16:
        *(uint16_t *)to = bits >> 16;
        return 2;
    case UCC_DT_FLOAT32:
        *(float *)to = real;
        return sizeof(float);
    case UCC_DT_FLOAT64:
        *(double *)to = real;
        return sizeof(double);
    case UCC_DT_FLOAT128:
        *(long double *)to = real;
        return sizeof(long double);
    case UCC_DT_FLOAT32_COMPLEX:
        return 2 * encode(UCC_DT_FLOAT32, number, to);
    case UCC_DT_FLOAT64_COMPLEX:
        return 2 * encode(UCC_DT_FLOAT64, number, to);
    case UCC_DT_FLOAT128_COMPLEX:
        return 2 * encode(UCC_DT_FLOAT128, number, to);
    default: {
        size_t size = (size_t)1 << (type >> UCC_DATATYPE_SHIFT) % 5;
        memcpy(to, &(__int128){number}, size);
        return size;
    }
    }
}

static void reduce_every_type(struct member *member) {
    static const int inputs[] = {6, 2, 7};
    static const int results[] = {
        [UCC_OP_SUM] = 15, [UCC_OP_PROD] = 84, [UCC_OP_MAX] = 7,    [UCC_OP_MIN] = 2,
        [UCC_OP_LAND] = 1, [UCC_OP_LOR] = 1,   [UCC_OP_LXOR] = 1,   [UCC_OP_BAND] = 2,
        [UCC_OP_BOR] = 7,  [UCC_OP_BXOR] = 3,  [UCC_OP_MAXLOC] = 7, [UCC_OP_MINLOC] = 2,
        [UCC_OP_AVG] = 5};
    warnings_capture();
    for (int index = 0; index < UCC_DT_PREDEFINED_LAST; index++)
        for (ucc_reduction_op_t op = 0; op < UCC_OP_LAST; op++) {
            ucc_datatype_t type = UCC_PREDEFINED_DT(index);
            _Alignas(16) char in[48] = {0}, out[48] = {0}, wanted[48] = {0};
            size_t size = encode(type, inputs[member->rank], in);
            encode(type, results[op], wanted);
            bool located = op == UCC_OP_MAXLOC || op == UCC_OP_MINLOC;
            in[max_u64(size, 4)] = (char)member->rank;
            wanted[max_u64(size, 4)] = (char)(located ? 1 + (op == UCC_OP_MAXLOC) : 0);
            ucc_coll_args_t args = {.coll_type = UCC_COLL_TYPE_ALLREDUCE,
                                    .src.info = info_of(in, 1, type),
                                    .dst.info = info_of(out, 1, type),
                                    .op = op};
            bool bitwise = op >= UCC_OP_LAND && op <= UCC_OP_BXOR;
            bool ordered = located || op == UCC_OP_MIN || op == UCC_OP_MAX;
            if ((bitwise && type >= UCC_DT_FLOAT16) ||
                (ordered && type >= UCC_DT_FLOAT32_COMPLEX)) {
                ucc_coll_req_h request;
                assert_int_equal(ucc_collective_init(&args, &request, member->team),
                                 UCC_ERR_NOT_SUPPORTED);
                continue;
            }
            run(member, args);
            if (memcmp(out, wanted, sizeof out) != 0)
                test_fail("type %d, op %d: a wrong result", index, op);
        }
    assert_contains(warnings(), "has no meaning for the datatype");
}

TEST(every_type_takes_every_operation_that_has_a_meaning) {
    members_run(3, UCC_THREAD_SINGLE, reduce_every_type);
}

static void compare_signs(struct member *member) {
    for (int index = 0; index < 10; index++) {
        __int128 value = member->rank ? -1 : 1;
        ucc_coll_args_t args = sum_args((int64_t *)&value);
        args.dst.info.datatype = UCC_PREDEFINED_DT(index);
        args.op = UCC_OP_MAX;
        run(member, args);
        assert_int_equal((uint8_t)value, args.dst.info.datatype < UCC_DT_UINT8 ? 1 : 255);
    }
}

TEST(signed_and_unsigned_types_compare_as_such) {
    members_run(2, UCC_THREAD_SINGLE, compare_signs);
}

/* ---- Generic types ---- */

/* Appends decimal digits, which does not commute. */
struct digits {
    int32_t value, scale;
};

static ucc_status_t append_digits(const ucc_reduce_cb_params_t *params) {
    assert_int_equal(params->n_vectors, 1);
    const struct digits *left = params->src1;
    const struct digits *right = params->src2;
    for (size_t at = 0; at < params->count; at++)
        ((struct digits *)params->dst)[at] = (struct digits){
            left[at].value * right[at].scale + right[at].value, left[at].scale * right[at].scale};
    return *(ucc_status_t *)params->cb_ctx;
}

static void reduce_digits(struct member *member) {
    ucc_status_t answer = UCC_OK;
    ucc_generic_dt_ops_t ops = {.mask = UCC_GENERIC_DT_OPS_FIELD_FLAGS,
                                .flags =
                                    UCC_GENERIC_DT_OPS_FLAG_CONTIG | UCC_GENERIC_DT_OPS_FLAG_REDUCE,
                                .contig_size = sizeof(struct digits),
                                .reduce = {append_digits, &answer}};
    ucc_datatype_t type;
    assert_ucc(ucc_dt_create_generic(&ops, NULL, &type));
    struct digits in[2] = {{member->rank + 1, 10}, {9 - member->rank, 10}};
    struct digits out[2];
    ucc_coll_args_t args = {.coll_type = UCC_COLL_TYPE_ALLREDUCE,
                            .src.info = info_of(in, 2, type),
                            .dst.info = info_of(out, 2, type)};
    run(member, args);
    assert_int_equal(out[0].value, 123);
    assert_int_equal(out[1].value, 987);

    answer = UCC_ERR_NO_RESOURCE;
    ucc_coll_req_h request;
    assert_ucc(ucc_collective_init(&args, &request, member->team));
    ucc_collective_post(request);
    assert_true(sum_over(member, finish(member, request) == UCC_ERR_NO_RESOURCE) > 0);
    ucc_dt_destroy(type);
}

TEST(a_generic_reduction_keeps_rank_order_and_reports_its_error) {
    members_run(3, UCC_THREAD_SINGLE, reduce_digits);
}

/* Every other byte of a buffer. */
struct sparse {
    char *buffer;
    size_t count;
};

static void *sparse_start_unpack(void *context, void *buffer, size_t count) {
    (void)context;
    struct sparse *state = malloc(sizeof *state);
    assert_non_null(state);
    *state = (struct sparse){buffer, count};
    return state;
}

static void *sparse_start_pack(void *context, const void *buffer, size_t count) {
    return sparse_start_unpack(context, (void *)buffer, count);
}

static size_t sparse_size(void *state) {
    return ((struct sparse *)state)->count;
}

static size_t sparse_pack(void *state, size_t offset, void *to, size_t most) {
    assert_true(most > 0);
    *(char *)to = ((struct sparse *)state)->buffer[2 * offset];
    return 1;
}

static ucc_status_t sparse_unpack(void *state, size_t offset, const void *from, size_t length) {
    for (size_t at = 0; at < length; at++)
        ((struct sparse *)state)->buffer[2 * (offset + at)] = ((const char *)from)[at];
    return UCC_OK;
}

static void move_sparse(struct member *member) {
    ucc_generic_dt_ops_t ops = {.start_pack = sparse_start_pack,
                                .start_unpack = sparse_start_unpack,
                                .packed_size = sparse_size,
                                .pack = sparse_pack,
                                .unpack = sparse_unpack,
                                .finish = free};
    ucc_datatype_t type;
    assert_ucc(ucc_dt_create_generic(&ops, NULL, &type));
    char text[9];
    memcpy(text, member->rank ? "........" : "a-b-c-d-", sizeof text);
    run(member,
        (ucc_coll_args_t){.coll_type = UCC_COLL_TYPE_BCAST, .src.info = info_of(text, 4, type)});
    assert_string_equal(text, member->rank ? "a.b.c.d." : "a-b-c-d-");

    memcpy(text, member->rank ? "w.x.y.z." : "a.b.c.d.", sizeof text);
    run(member, (ucc_coll_args_t){.mask = UCC_COLL_ARGS_FIELD_FLAGS,
                                  .flags = UCC_COLL_ARGS_FLAG_IN_PLACE,
                                  .coll_type = UCC_COLL_TYPE_ALLTOALL,
                                  .dst.info = info_of(text, 4, type)});
    assert_string_equal(text, member->rank ? "c.d.y.z." : "a.b.w.x.");

    char dense[5] = {0};
    run(member, (ucc_coll_args_t){.coll_type = UCC_COLL_TYPE_ALLGATHER,
                                  .src.info = info_of(text, 2, type),
                                  .dst.info = info_of(dense, 4, UCC_DT_INT8)});
    assert_string_equal(dense, "abcd");
    ucc_dt_destroy(type);
}

TEST(a_type_with_gaps_is_packed_and_unpacked) {
    members_run(2, UCC_THREAD_SINGLE, move_sparse);
}
