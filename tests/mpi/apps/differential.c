/* Usage: differential SEED CALLS [blocking]
 * Makes random collective calls twice, on a communicator that the front end has and on a twin that
 * it has never seen, and compares every byte. Each rank draws its own datatypes and its own form of
 * waiting. All ranks draw the same kind, communicator and counts. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>

#include "app.h"

#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif
#if defined(OPEN_MPI) && OMPI_MAJOR_VERSION < 5
#define PERSISTENT(name) MPIX_##name##_init
#else
#define PERSISTENT(name) MPI_##name##_init
#endif

enum { MOST_RANKS = 32, COMMS = 7, UNIT = 6 /* ints in an element of every layout */ };
enum form { BLOCKING, NONBLOCKING, REPEATED };

static int only_blocking;
static uint64_t common_state, own_state;

static int draw_from(uint64_t *state, int bound) {
    *state = *state * 6364136223846793005 + 1442695040888963407;
    return (int)((*state >> 33) % (uint64_t)bound);
}

static int common(int bound) {
    return draw_from(&common_state, bound);
}

static int own(int bound) {
    return draw_from(&own_state, bound);
}

/* ---- Layouts of UNIT ints ---- */

struct layout {
    MPI_Datatype type;
    int repeat; /* elements of the type in a unit */
    int extent; /* of one of those, in bytes */
};

static struct layout draw_layout(void) {
    struct layout layout = {MPI_INT, UNIT, sizeof(int)};
    MPI_Datatype inner;
    MPI_Aint lower;
    MPI_Aint extent;
    switch (own(12)) {
    case 0:
        MPI_Type_contiguous(UNIT, MPI_INT, &layout.type);
        break;
    case 1:
        MPI_Type_vector(3, 2, 3, MPI_INT, &layout.type);
        break;
    case 2: /* no gap, but another order */
        MPI_Type_create_indexed_block(3, 2, (int[]){4, 0, 2}, MPI_INT, &layout.type);
        break;
    case 3: /* dense, but not at the buffer's start */
        MPI_Type_create_indexed_block(1, UNIT, (int[]){2}, MPI_INT, &layout.type);
        break;
    case 4:
        MPI_Type_contiguous(UNIT, MPI_INT, &inner);
        MPI_Type_create_resized(inner, 0, 8 * sizeof(int), &layout.type);
        MPI_Type_free(&inner);
        break;
    case 5: /* whole rows of an array, which are dense, or columns, which are not */
    case 6:
        MPI_Type_create_subarray(2, (int[]){4, 2}, (int[]){3, 2}, (int[]){1, 0},
                                 own(2) ? MPI_ORDER_C : MPI_ORDER_FORTRAN, MPI_INT, &layout.type);
        break;
    case 7: /* whole rows of elements that are out of order */
        MPI_Type_create_indexed_block(2, 1, (int[]){1, 0}, MPI_INT, &inner);
        MPI_Type_create_subarray(1, (int[]){4}, (int[]){3}, (int[]){1}, MPI_ORDER_C, inner,
                                 &layout.type);
        MPI_Type_free(&inner);
        break;
    default:
        return layout;
    }
    MPI_Type_commit(&layout.type);
    MPI_Type_get_extent(layout.type, &lower, &extent);
    return (struct layout){layout.type, 1, (int)extent};
}

static void free_layout(struct layout *layout) {
    if (layout->type != MPI_INT)
        MPI_Type_free(&layout->type);
}

/* ---- A call ---- */

enum kind {
    BARRIER,
    BCAST,
    GATHER,
    GATHERV,
    SCATTER,
    SCATTERV,
    ALLGATHER,
    ALLGATHERV,
    ALLTOALL,
    ALLTOALLV,
    ALLTOALLW,
    REDUCE,
    ALLREDUCE,
    REDUCE_SCATTER,
    REDUCE_SCATTER_BLOCK,
    SCAN,
    EXSCAN,
    NEIGHBOR_ALLGATHER,
    NEIGHBOR_ALLGATHERV,
    NEIGHBOR_ALLTOALL,
    NEIGHBOR_ALLTOALLV,
    NEIGHBOR_ALLTOALLW,
    KINDS
};

struct side {
    struct layout layout;
    int count, counts[MOST_RANKS], displacements[MOST_RANKS], byte_offsets[MOST_RANKS];
    MPI_Aint addresses[MOST_RANKS];
    MPI_Datatype types[MOST_RANKS];
};

struct call {
    enum kind kind;
    int rank, size, root, units, in_place;
    struct side send, recv;
    MPI_Datatype type; /* of a reduction */
    MPI_Op op;
    int counts[MOST_RANKS];
    size_t bytes; /* of each buffer */
};

#define MAKE(blocking, nonblocking, ...)                                                           \
    (form == BLOCKING      ? MPI_##blocking(__VA_ARGS__)                                           \
     : form == NONBLOCKING ? MPI_##nonblocking(__VA_ARGS__, request)                               \
                           : PERSISTENT(blocking)(__VA_ARGS__, MPI_INFO_NULL, request))
#define EQUAL(buffer, side) buffer, (side).count, (side).layout.type
#define LISTED(buffer, side) buffer, (side).counts, (side).displacements, (side).layout.type
#define TYPED(buffer, side, offsets) buffer, (side).counts, (side).offsets, (side).types

static int make(const struct call *c, enum form form, void *in, void *out, MPI_Comm comm,
                MPI_Request *request) {
    int at_root = c->in_place && c->rank == c->root;
    void *from = c->in_place ? MPI_IN_PLACE : in;
    void *to_root = at_root ? MPI_IN_PLACE : in;
    void *from_root = at_root ? MPI_IN_PLACE : out;
    switch (c->kind) {
    case BARRIER:
        return MAKE(Barrier, Ibarrier, comm);
    case BCAST:
        return MAKE(Bcast, Ibcast, EQUAL(out, c->recv), c->root, comm);
    case GATHER:
        return MAKE(Gather, Igather, EQUAL(to_root, c->send), EQUAL(out, c->recv), c->root, comm);
    case GATHERV:
        return MAKE(Gatherv, Igatherv, EQUAL(to_root, c->send), LISTED(out, c->recv), c->root,
                    comm);
    case SCATTER:
        return MAKE(Scatter, Iscatter, EQUAL(in, c->send), EQUAL(from_root, c->recv), c->root,
                    comm);
    case SCATTERV:
        return MAKE(Scatterv, Iscatterv, LISTED(in, c->send), EQUAL(from_root, c->recv), c->root,
                    comm);
    case ALLGATHER:
        return MAKE(Allgather, Iallgather, EQUAL(from, c->send), EQUAL(out, c->recv), comm);
    case ALLGATHERV:
        return MAKE(Allgatherv, Iallgatherv, EQUAL(from, c->send), LISTED(out, c->recv), comm);
    case ALLTOALL:
        return MAKE(Alltoall, Ialltoall, EQUAL(from, c->send), EQUAL(out, c->recv), comm);
    case ALLTOALLV:
        return MAKE(Alltoallv, Ialltoallv, LISTED(from, c->send), LISTED(out, c->recv), comm);
    case ALLTOALLW:
        return MAKE(Alltoallw, Ialltoallw, TYPED(from, c->send, byte_offsets),
                    TYPED(out, c->recv, byte_offsets), comm);
    case REDUCE:
        return MAKE(Reduce, Ireduce, to_root, out, c->units, c->type, c->op, c->root, comm);
    case ALLREDUCE:
        return MAKE(Allreduce, Iallreduce, from, out, c->units, c->type, c->op, comm);
    case REDUCE_SCATTER:
        return MAKE(Reduce_scatter, Ireduce_scatter, from, out, c->counts, c->type, c->op, comm);
    case REDUCE_SCATTER_BLOCK:
        return MAKE(Reduce_scatter_block, Ireduce_scatter_block, from, out, c->units, c->type,
                    c->op, comm);
    case SCAN:
        return MAKE(Scan, Iscan, from, out, c->units, c->type, c->op, comm);
    case EXSCAN:
        return MAKE(Exscan, Iexscan, from, out, c->units, c->type, c->op, comm);
    case NEIGHBOR_ALLGATHER:
        return MAKE(Neighbor_allgather, Ineighbor_allgather, EQUAL(in, c->send),
                    EQUAL(out, c->recv), comm);
    case NEIGHBOR_ALLGATHERV:
        return MAKE(Neighbor_allgatherv, Ineighbor_allgatherv, EQUAL(in, c->send),
                    LISTED(out, c->recv), comm);
    case NEIGHBOR_ALLTOALL:
        return MAKE(Neighbor_alltoall, Ineighbor_alltoall, EQUAL(in, c->send), EQUAL(out, c->recv),
                    comm);
    case NEIGHBOR_ALLTOALLV:
        return MAKE(Neighbor_alltoallv, Ineighbor_alltoallv, LISTED(in, c->send),
                    LISTED(out, c->recv), comm);
    default:
        return MAKE(Neighbor_alltoallw, Ineighbor_alltoallw, TYPED(in, c->send, addresses),
                    TYPED(out, c->recv, addresses), comm);
    }
}

/* ---- Drawing a call ---- */

/* Units between two ranks, the same in both directions and sometimes none. */
static int units_between(const struct call *call, int salt, int a, int b) {
    if (call->kind >= NEIGHBOR_ALLGATHER)
        return call->units;
    return (int)((unsigned)(salt + a * b + a + b) % 4 * call->units / 3);
}

static void draw_side(const struct call *call, struct side *side, int salt, int is_list) {
    int by_pairs = call->kind == ALLTOALLV || call->kind == ALLTOALLW;
    int has_lists = call->kind == GATHERV || call->kind == SCATTERV || call->kind == ALLGATHERV;
    int blocks = call->kind >= NEIGHBOR_ALLGATHER ? 2 : call->size;
    int backwards = own(2);
    side->layout = draw_layout();
    int repeat = side->layout.repeat;
    side->count =
        repeat * (has_lists && !is_list ? units_between(call, salt, call->rank, 0) : call->units);
    for (int i = 0; i < blocks; i++) {
        side->counts[i] = repeat * units_between(call, salt, i, by_pairs ? call->rank : 0);
        side->displacements[i] = repeat * (call->units + 1) * (backwards ? blocks - 1 - i : i);
        side->addresses[i] = side->byte_offsets[i] = side->displacements[i] * side->layout.extent;
        side->types[i] = side->layout.type;
    }
}

/* Composes maps x -> a x + b, which does not commute. An element's two words are `gap` apart. */
/* NOLINTNEXTLINE(readability-non-const-parameter): MPI's own prototype */
static void compose(void *in, void *inout, int *count, MPI_Datatype *type) {
    MPI_Aint lower;
    MPI_Aint extent;
    MPI_Type_get_extent(*type, &lower, &extent);
    int words = (int)(extent / sizeof(unsigned));
    const unsigned *first = in;
    unsigned *second = inout;
    for (int i = 0; i < *count; i++, first += words, second += words) {
        second[words - 1] += second[0] * first[words - 1];
        second[0] *= first[0];
    }
}

static MPI_Op composition;
static MPI_Datatype maps[2];

static void draw_reduction(struct call *call, int salt) {
    const struct {
        MPI_Datatype type;
        MPI_Op op;
    } choices[] = {
        {MPI_INT, MPI_SUM},     {MPI_INT, MPI_MIN},          {MPI_UNSIGNED, MPI_PROD},
        {MPI_INT64_T, MPI_MAX}, {MPI_BYTE, MPI_BXOR},        {MPI_SHORT, MPI_BAND},
        {MPI_INT, MPI_LXOR},    {MPI_DOUBLE, MPI_SUM},       {MPI_DOUBLE_INT, MPI_MAXLOC},
        {MPI_2INT, MPI_MINLOC}, {MPI_SHORT_INT, MPI_MINLOC}, {MPI_2INTEGER, MPI_MAXLOC},
        {MPI_INTEGER, MPI_SUM}, {maps[0], composition},      {maps[1], composition}};
    int choice = common(COUNT_OF(choices));
    call->type = choices[choice].type;
    call->op = choices[choice].op;
    for (int i = 0; i < call->size; i++)
        call->counts[i] = units_between(call, salt, i, 0);
}

static void draw_call(struct call *call, MPI_Comm comm) {
    static const int most_units[] = {1, 3, 3, 40, 40, 700, 6000};
    int topology;
    MPI_Topo_test(comm, &topology);
    MPI_Comm_rank(comm, &call->rank);
    MPI_Comm_size(comm, &call->size);
    call->kind = common(topology == MPI_UNDEFINED ? NEIGHBOR_ALLGATHER : KINDS);
    call->root = common(MOST_RANKS) % call->size;
    call->units = common(most_units[common(COUNT_OF(most_units))] + 1);
    call->in_place = common(3) == 0 && call->kind < NEIGHBOR_ALLGATHER;
    call->bytes = ((size_t)call->units + 2) * (call->size + 2) * 8 * sizeof(int);
    int salt = common(1000);
    draw_side(call, &call->send, salt, call->kind == SCATTERV);
    draw_side(call, &call->recv, salt, call->kind != SCATTERV);
    draw_reduction(call, salt);
}

/* Doubles are small whole numbers, so that their sums do not depend on the order. */
static void fill(const struct call *call, void *buffer) {
    int real = call->type == MPI_DOUBLE || call->type == MPI_DOUBLE_INT;
    for (size_t i = 0; i < call->bytes / sizeof(double); i++) {
        if (real)
            ((double *)buffer)[i] = own(50);
        if (!real || (call->type == MPI_DOUBLE_INT && i % 2)) {
            ((int *)buffer)[2 * i] = own(4) ? own(100000) - 50000 : 0;
            ((int *)buffer)[2 * i + 1] = own(100);
        }
    }
}

/* ---- Running it ---- */

/* Beside a message of the MPI's own. */
static void complete(MPI_Request *request) {
    MPI_Request both[2] = {MPI_REQUEST_NULL, *request};
    MPI_Status statuses[2];
    int indices[2];
    int done = 0;
    int way = own(8);
    if (way > 2)
        MPI_Irecv(NULL, 0, MPI_INT, MPI_PROC_NULL, 0, WORLD, &both[0]);
    while (way == 0 && !done)
        MPI_Test(&both[1], &done, statuses);
    while (way == 1 && !done)
        MPI_Request_get_status(both[1], &done, MPI_STATUS_IGNORE);
    if (way == 1 || way == 2)
        MPI_Wait(&both[1], MPI_STATUS_IGNORE);
    if (way == 3)
        MPI_Waitall(2, both, statuses);
    while (way == 4 && !done)
        MPI_Testall(2, both, &done, MPI_STATUSES_IGNORE);
    for (int ended = 0; way == 5 && done != MPI_UNDEFINED; ended++) {
        MPI_Waitany(2, both, &done, statuses);
        CHECK((done == MPI_UNDEFINED) == (ended == 2));
    }
    for (int ended = 0; way > 5 && done != MPI_UNDEFINED; ended += done) {
        (way == 6 ? MPI_Waitsome : MPI_Testsome)(2, both, &done, indices, statuses);
        CHECK((done == MPI_UNDEFINED) == (ended == 2));
    }
    CHECK(both[0] == MPI_REQUEST_NULL);
    *request = both[1];
}

/* MPI leaves the rest of these buffers undefined. */
static size_t defined_bytes(const struct call *call) {
    MPI_Aint lower;
    MPI_Aint extent;
    MPI_Type_get_extent(call->type, &lower, &extent);
    if ((call->kind == EXSCAN && !call->rank) || (call->kind == REDUCE && call->rank != call->root))
        return 0;
    if (call->in_place && call->kind == REDUCE_SCATTER)
        return call->counts[call->rank] * extent;
    return call->in_place && call->kind == REDUCE_SCATTER_BLOCK ? call->units * extent
                                                                : call->bytes;
}

/* Returns the number of the layout's elements in a buffer. */
static int as_plain_ints(const struct call *call, struct side *side) {
    int scale = UNIT / side->layout.repeat;
    int elements = (call->units + 1) * (call->size + 1) * side->layout.repeat;
    side->layout = (struct layout){MPI_INT, UNIT, sizeof(int)};
    side->count *= scale;
    for (int i = 0; i < (call->kind >= NEIGHBOR_ALLGATHER ? 2 : call->size); i++) {
        side->counts[i] *= scale;
        side->displacements[i] *= scale;
        side->addresses[i] = side->byte_offsets[i] = side->displacements[i] * (int)sizeof(int);
        side->types[i] = MPI_INT;
    }
    return elements;
}

/* The MPIs' own collectives go wrong for some mixtures of types, so they get packed copies. */
static void make_expected(const struct call *call, void *in, void *out, MPI_Comm twin) {
    struct call plain = *call;
    /* MPICH 4.0 crashes in some reductions in place at a root other than 0. */
    if (call->kind == REDUCE && call->in_place && call->rank == call->root) {
        memcpy(in, out, call->bytes); /* in place, nothing else reads `in` */
        plain.in_place = 0;
    }
    if (call->kind >= REDUCE && call->kind <= EXSCAN) {
        make(&plain, BLOCKING, in, out, twin, NULL);
        return;
    }
    int sent = as_plain_ints(call, &plain.send);
    int received = as_plain_ints(call, &plain.recv);
    int bytes = (int)call->bytes;
    char *packed = malloc(2 * call->bytes);
    CHECK(packed);
    MPI_Pack(in, sent, call->send.layout.type, packed, bytes, &(int){0}, twin);
    MPI_Pack(out, received, call->recv.layout.type, packed + bytes, bytes, &(int){0}, twin);
    make(&plain, BLOCKING, packed, packed + bytes, twin, NULL);
    MPI_Unpack(packed + bytes, bytes, &(int){0}, out, received, call->recv.layout.type, twin);
    free(packed);
}

static void check_call(int number, MPI_Comm comm, MPI_Comm twin) {
    struct call call;
    MPI_Request request = MPI_REQUEST_NULL;
    draw_call(&call, comm);
    enum form form = common(2) ? BLOCKING : NONBLOCKING + common(2);
    if (only_blocking || call.size == 1 || call.op == composition || call.type == MPI_2INTEGER)
        form = BLOCKING; /* the others would be the MPI's own twice */
    char *in = malloc(3 * call.bytes);
    CHECK(in);
    char *out = in + call.bytes;
    char *expected = out + call.bytes;
    if (form == REPEATED)
        make(&call, form, in, out, comm, &request);
    for (int round = 0; round < (form == REPEATED ? 2 : 1); round++) {
        fill(&call, in);
        fill(&call, out);
        memcpy(expected, out, call.bytes);
        make_expected(&call, in, expected, twin);
        CHECK((form == REPEATED ? MPI_Start(&request)
                                : make(&call, form, in, out, comm, &request)) == MPI_SUCCESS);
        if (form != BLOCKING)
            complete(&request);
        if (memcmp(out, expected, defined_bytes(&call)) != 0) {
            fprintf(stderr, "call %d: kind %d, form %d, %d units, in place %d, %d ranks\n", number,
                    call.kind, form, call.units, call.in_place, call.size);
            CHECK(!"the results are equal");
        }
    }
    CHECK((request != MPI_REQUEST_NULL) == (form == REPEATED));
    if (form == REPEATED)
        MPI_Request_free(&request);
    free_layout(&call.send.layout);
    free_layout(&call.recv.layout);
    free(in);
}

/* ---- Communicators ---- */

static void derive(MPI_Comm world, MPI_Comm comms[COMMS]) {
    MPI_Request request;
    MPI_Group all;
    MPI_Group most;
    const int next[2] = {left, right};
    const int weights[2] = {1, 1};
    comms[0] = world;
    MPI_Comm_idup(world, &comms[1], &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Comm_split(world, rank % 2, -rank, &comms[2]);
    MPI_Cart_create(world, 1, &size, (int[]){0}, 0, &comms[3]);
    MPI_Comm_dup(comms[3], &comms[4]);
    MPI_Dist_graph_create_adjacent(world, size > 2 ? 2 : 1, next, weights, size > 2 ? 2 : 1, next,
                                   weights, MPI_INFO_NULL, 0, &comms[5]);
    MPI_Comm_group(world, &all);
    (rank ? MPI_Group_excl : MPI_Group_incl)(all, 1, (int[]){0}, &most);
    MPI_Comm_create_group(world, most, 7, &comms[6]);
    MPI_Group_free(&most);
    MPI_Group_free(&all);
}

/* A copy of the world from the MPI's own function, which the front end does not see. */
static MPI_Comm hidden_world(void) {
    Dl_info mpi;
    MPI_Comm comm;
    CHECK(dladdr(dlsym(RTLD_NEXT, "PMPI_Comm_rank"), &mpi));
    int (*split)(MPI_Comm, int, int, MPI_Comm *) =
        dlsym(dlopen(mpi.dli_fname, RTLD_LAZY | RTLD_NOLOAD), "PMPI_Comm_split");
    CHECK(split && split(WORLD, 0, rank, &comm) == MPI_SUCCESS);
    return comm;
}

int main(int argc, char **argv) {
    MPI_Comm comms[COMMS];
    MPI_Comm twins[COMMS];
    CHECK(argc >= 3);
    only_blocking = argc > 3;
    start(MPI_THREAD_SINGLE);
    CHECK(size <= MOST_RANKS);
    uint64_t seed = strtoull(argv[1], NULL, 10);
    own_state = seed * 1000 + rank;
    derive(WORLD, comms);
    derive(hidden_world(), twins);
    MPI_Op_create(compose, 0, &composition);
    MPI_Type_contiguous(2, MPI_UNSIGNED, &maps[0]);
    MPI_Type_vector(2, 1, 2, MPI_UNSIGNED, &maps[1]);
    MPI_Type_commit(&maps[0]);
    MPI_Type_commit(&maps[1]);
    for (int number = 0; number < strtol(argv[2], NULL, 10); number++) {
        common_state = (seed << 32) + number * 0x9e3779b97f4a7c15;
        int which = common(COMMS);
        check_call(number, comms[which], twins[which]);
    }
    for (int i = 1; i < COMMS; i++)
        MPI_Comm_free(&comms[i]);
    MPI_Type_free(&maps[0]);
    MPI_Type_free(&maps[1]);
    return finish();
}
