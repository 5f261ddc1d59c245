/* Usage: front_end CASE
 * What a layer between a program and its MPI can get wrong. Every case but "errors" is a program
 * that is right on any MPI. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#include "app.h"

#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif
#if defined(OPEN_MPI) && OMPI_MAJOR_VERSION < 5
#define MPI_Allreduce_init MPIX_Allreduce_init
#endif

enum { LARGE = 1 << 20, THREADS = 3 };

static char *program;

static void check_sum(MPI_Comm comm) {
    int members;
    int sum = 0;
    MPI_Comm_size(comm, &members);
    MPI_Allreduce(&(int){1}, &sum, 1, MPI_INT, MPI_SUM, comm);
    CHECK(sum == members);
}

/* ---- Progress ---- */

/* The odd ranks enter the barrier only after a message that needs its sender's progress. */
static void mpi_progress(void) {
    int *data = ints(2 * LARGE, rank % 2 ? -1 : rank);
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Datatype strided;
    MPI_Type_vector(LARGE, 1, 2, MPI_INT, &strided);
    MPI_Type_commit(&strided);
    if (rank % 2)
        MPI_Recv(data, 1, strided, rank - 1, 0, WORLD, MPI_STATUS_IGNORE);
    else if (rank + 1 < size)
        MPI_Isend(data, 1, strided, rank + 1, 0, WORLD, &request);
    MPI_Barrier(WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(data[2 * LARGE - 2] == value(rank - rank % 2, 2 * LARGE - 2));
    MPI_Type_free(&strided);
    free(data);
}

/* Rank 0 does its part of each collective while it waits for a message. */
static void weft_progress(void) {
    int *in = ints(LARGE, 1);
    int *out = ints(LARGE, -1);
    for (int scan = 0; scan < 2; scan++) {
        MPI_Request request;
        (scan ? MPI_Iexscan : MPI_Iallreduce)(in, out, LARGE, MPI_INT, MPI_SUM, WORLD, &request);
        if (rank == 0)
            MPI_Recv(NULL, 0, MPI_INT, size - 1, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        if (rank == size - 1)
            MPI_Send(NULL, 0, MPI_INT, 0, 0, WORLD);
        CHECK(!rank || out[LARGE - 1] == (scan ? rank : size) * value(1, LARGE - 1));
    }
    free(in);
    free(out);
}

/* ---- Lives of objects ---- */

static void free_under_a_call(void) {
    MPI_Comm comm;
    MPI_Datatype strided;
    MPI_Request request;
    int *data = ints(200, rank ? -1 : 5);
    MPI_Comm_dup(WORLD, &comm);
    MPI_Type_vector(100, 1, 2, MPI_INT, &strided);
    MPI_Type_commit(&strided);
    if (!rank)
        usleep(50000);
    MPI_Ibcast(data, 1, strided, 0, comm, &request);
    MPI_Type_free(&strided);
    MPI_Comm_free(&comm);
    MPI_Comm_split(WORLD, 0, -rank, &comm); /* it may get the same handle */
    check_sum(comm);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(data[198] == value(5, 198) && (!rank || data[197] == -1));
    MPI_Comm_free(&comm);
    free(data);
}

static void duplicate_among_calls(void) {
    MPI_Comm comms[4];
    MPI_Request requests[8];
    int sums[4];
    const int one = 1;
    for (int i = 0; i < 4; i++) {
        MPI_Comm_idup(WORLD, &comms[i], &requests[i]);
        MPI_Iallreduce(&one, &sums[i], 1, MPI_INT, MPI_SUM, WORLD, &requests[4 + i]);
    }
    for (int i = 0; i < 8; i++)
        MPI_Wait(&requests[(i + rank) % 8], MPI_STATUS_IGNORE);
    for (int i = 0; i < 4; i++)
        CHECK(sums[i] == size);
    for (int i = 0; i < 4; i++) {
        int which = (i + rank) % 4;
        sums[which] = which;
        MPI_Iallreduce(MPI_IN_PLACE, &sums[which], 1, MPI_INT, MPI_SUM, comms[which], &requests[i]);
    }
    MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < 4; i++) {
        CHECK(sums[i] == i * size);
        MPI_Comm_free(&comms[i]);
    }
}

static void persistent_calls_in_any_order(void) {
    MPI_Request requests[2];
    int values[2];
    for (int i = 0; i < 2; i++)
        MPI_Allreduce_init(MPI_IN_PLACE, &values[i], 1, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL,
                           &requests[i]);
    for (int round = 0; round < 20; round++) {
        values[0] = round;
        values[1] = -1;
        MPI_Start(&requests[rank % 2]);
        MPI_Startall(1, &requests[1 - rank % 2]);
        MPI_Wait(&requests[0], MPI_STATUS_IGNORE);
        MPI_Wait(&requests[1], MPI_STATUS_IGNORE);
        CHECK(values[0] == round * size && values[1] == -size);
    }
    MPI_Request_free(&requests[0]);
    MPI_Request_free(&requests[1]);
}

static void merged_halves(void) {
    MPI_Comm half;
    MPI_Comm inter;
    MPI_Comm merged;
    MPI_Comm_split(WORLD, rank % 2, 0, &half);
    MPI_Intercomm_create(half, 0, WORLD, 1 - rank % 2, 0, &inter);
    int others = 0;
    MPI_Allreduce(&(int){1}, &others, 1, MPI_INT, MPI_SUM, inter);
    CHECK(others == (size + rank % 2) / 2);
    MPI_Intercomm_merge(inter, 1 - rank % 2, &merged);
    check_sum(merged);
    MPI_Comm_free(&merged);
    MPI_Comm_free(&inter);
    MPI_Comm_free(&half);
}

static int sum_at_the_end(MPI_Comm comm, int key, void *value, void *state) {
    (void)comm;
    (void)key;
    (void)value;
    (void)state;
    check_sum(WORLD);
    return MPI_SUCCESS;
}

static void collective_in_finalize(void) {
    int key;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, sum_at_the_end, &key, NULL);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
    MPI_Comm_free_keyval(&key);
}

/* ---- Buffers ---- */

static void absolute_addresses(void) {
    int first = rank;
    double *second = malloc(sizeof *second);
    CHECK(second);
    *second = rank;
    MPI_Aint addresses[2];
    MPI_Datatype both;
    MPI_Get_address(&first, &addresses[0]);
    MPI_Get_address(second, &addresses[1]);
    MPI_Type_create_struct(2, (int[]){1, 1}, addresses, (MPI_Datatype[]){MPI_INT, MPI_DOUBLE},
                           &both);
    MPI_Type_commit(&both);
    MPI_Bcast(MPI_BOTTOM, 1, both, 1, WORLD);
    CHECK(*(volatile int *)&first == 1 && *second == 1);
    MPI_Type_free(&both);
    free(second);
}

/* Both neighbours are one rank, or this one. */
static void small_rings(void) {
    MPI_Comm pair;
    MPI_Comm ring;
    int members;
    int got[2];
    MPI_Comm_split(WORLD, rank / 2, 0, &pair);
    MPI_Comm_size(pair, &members);
    MPI_Cart_create(pair, 1, &members, (int[]){1}, 0, &ring);
    MPI_Neighbor_alltoall((int[]){10, 20}, 1, MPI_INT, got, 1, MPI_INT, ring);
    CHECK(members == 1 || (got[0] == 20 && got[1] == 10));
    MPI_Comm_free(&ring);
    MPI_Comm_free(&pair);
}

static void semantics(void) {
    mpi_progress();
    weft_progress();
    free_under_a_call();
    duplicate_among_calls();
    merged_halves();
    absolute_addresses();
    small_rings();
    collective_in_finalize();
}

/* One element of more than 2 GiB at the root, and many small ones elsewhere. */
static void huge(void) {
    enum { ROWS = 2049 };
    size_t row = (size_t)1 << 20;
    char *data = mmap(NULL, ROWS * (row + 8), PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(data != MAP_FAILED);
    MPI_Datatype type;
    if (rank)
        MPI_Type_contiguous((int)row, MPI_BYTE, &type);
    else
        MPI_Type_vector(ROWS, (int)row, (int)row + 8, MPI_BYTE, &type);
    MPI_Type_commit(&type);
    data[(ROWS - 1) * (row + 8)] = (char)(rank ? 0 : 42);
    MPI_Bcast(data, rank ? ROWS : 1, type, 0, WORLD);
    CHECK(!rank || data[(ROWS - 1) * row] == 42);
#if MPI_VERSION >= 4
    data[ROWS * row - 1] = (char)(1 << rank);
    MPI_Allreduce_c(MPI_IN_PLACE, data, (MPI_Count)(ROWS * row), MPI_BYTE, MPI_BOR, WORLD);
    CHECK(data[ROWS * row - 1] == (1 << size) - 1);
    int got[2] = {0};
    MPI_Allgatherv_c(&rank, rank < 2, MPI_INT, got, (MPI_Count[8]){1, 1}, (MPI_Aint[8]){1, 0},
                     MPI_INT, WORLD);
    CHECK(got[0] == 1 && got[1] == 0);
#endif
    MPI_Type_free(&type);
}

/* ---- Threads ---- */

static MPI_Datatype ends; /* of three ints */
static MPI_Op add;

/* NOLINTNEXTLINE(readability-non-const-parameter): MPI's own prototype */
static void add_ends(void *in, void *inout, int *count, MPI_Datatype *type) {
    CHECK(*count == 1 && *type == ends);
    ((int *)inout)[0] += ((int *)in)[0];
    ((int *)inout)[2] += ((int *)in)[2];
}

static void *use_communicator(void *argument) {
    MPI_Comm parent = *(MPI_Comm *)argument;
    int *data = ints(20000, -1);
    for (int round = 0; round < 30; round++) {
        MPI_Comm comm;
        MPI_Request request;
        int count = round % 3 ? 2 : 20000;
        MPI_Comm_dup(parent, &comm);
        data[count - 1] = round;
        MPI_Iallreduce(MPI_IN_PLACE, data, count, MPI_INT, MPI_MAX, comm, &request);
        int got = -1;
        MPI_Sendrecv(&round, 1, MPI_INT, right, 0, &got, 1, MPI_INT, left, 0, comm,
                     MPI_STATUS_IGNORE);
        check_sum(parent);
        int triple[3] = {1, -1, rank};
        MPI_Allreduce(MPI_IN_PLACE, triple, 1, ends, add, parent);
        CHECK(triple[0] == size && triple[1] == -1 && triple[2] == size * (size - 1) / 2);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(got == round && data[count - 1] == round);
        MPI_Comm_free(&comm);
    }
    free(data);
    return NULL;
}

static void threads(void) {
    pthread_t others[THREADS];
    MPI_Comm comms[THREADS];
    MPI_Type_vector(2, 1, 2, MPI_INT, &ends);
    MPI_Type_commit(&ends);
    MPI_Op_create(add_ends, 1, &add);
    for (int i = 0; i < THREADS; i++)
        MPI_Comm_dup(WORLD, &comms[i]);
    for (int i = 0; i < THREADS; i++)
        CHECK(!pthread_create(&others[i], NULL, use_communicator, &comms[(i + rank) % THREADS]));
    for (int i = 0; i < THREADS; i++)
        pthread_join(others[i], NULL);
    for (int i = 0; i < THREADS; i++)
        MPI_Comm_free(&comms[i]);
    MPI_Op_free(&add);
    MPI_Type_free(&ends);
}

/* ---- Functions of MPI 4, which mpi4py's wheels call if they find them ---- */

#if MPI_VERSION < 4
int MPI_Gatherv_c(const void *, MPI_Count, MPI_Datatype, void *, const MPI_Count *,
                  const MPI_Aint *, MPI_Datatype, int, MPI_Comm);
#endif
#pragma weak MPI_Gatherv_c

static void newer_functions(void) {
    const MPI_Count counts[8] = {1, 1, 1, 1, 1, 1, 1, 1};
    const MPI_Aint offsets[8] = {7, 6, 5, 4, 3, 2, 1, 0};
    int got[8] = {0};
    int mine = rank + 1;
    if (!MPI_Gatherv_c || size > 8)
        return;
    MPI_Gatherv_c(&mine, 1, MPI_INT, got, rank ? NULL : counts, rank ? NULL : offsets, MPI_INT, 0,
                  WORLD);
    CHECK(rank || got[8 - size] == size);
    MPI_Gatherv_c(&mine, 1, MPI_INT, got, counts, offsets, MPI_INT, 0, MPI_COMM_SELF);
    CHECK(got[7] == mine);
#if MPI_VERSION > 4
    MPI_Request requests[3] = {MPI_REQUEST_NULL};
    MPI_Isend(&mine, 1, MPI_INT, 0, 0, MPI_COMM_SELF, &requests[1]);
    MPI_Recv(got, 1, MPI_INT, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE);
    MPI_Ibarrier(WORLD, &requests[2]);
    for (int done = 0; done != 2;)
        MPI_Request_get_status_some(3, requests, &done, got, MPI_STATUSES_IGNORE);
    CHECK(got[0] + got[1] == 3);
    MPI_Waitall(3, requests, MPI_STATUSES_IGNORE);
#endif
}

/* ---- Errors ---- */

static int handled;
static MPI_Comm handled_on;

static void note_error(MPI_Comm *comm, int *code, ...) { /* NOLINT: MPI's own prototype */
    handled = *code;
    handled_on = *comm;
}

static void check_handled(MPI_Comm comm, int wanted_class) {
    int class;
    MPI_Error_class(handled, &class);
    CHECK(handled_on == comm && class == wanted_class);
    handled_on = MPI_COMM_NULL;
}

/* No MPI notices that its ranks name different operations, so this shows too that Weft has the
 * calls. MPI_COMM_WORLD keeps its fatal handler. */
static void errors(int forms) {
    MPI_Errhandler handler;
    MPI_Comm_create_errhandler(note_error, &handler);
    for (int nonblocking = 0; nonblocking < forms; nonblocking++) {
        MPI_Comm comm;
        MPI_Request request;
        int sum;
        MPI_Comm_split(WORLD, 0, 0, &comm);
        MPI_Comm_set_errhandler(comm, handler);
        MPI_Bcast(&sum, 1, MPI_INT, size, comm);
        check_handled(comm, MPI_ERR_ROOT);
        check_sum(comm);
        MPI_Op op = rank ? MPI_SUM : MPI_MAX;
        int code = nonblocking ? MPI_Iallreduce(&rank, &sum, 1, MPI_INT, op, comm, &request)
                               : MPI_Allreduce(&rank, &sum, 1, MPI_INT, op, comm);
        if (nonblocking && code == MPI_SUCCESS)
            code = MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(code == handled);
        check_handled(comm, MPI_ERR_TRUNCATE);
        check_sum(WORLD);
        MPI_Comm_free(&comm);
    }
    MPI_Errhandler_free(&handler);
}

/* Where nobody has set a handler on MPI_COMM_SELF, MPICH gives an error that has no communicator to
 * that of MPI_COMM_WORLD. Open MPI 5 does not. */
static void error_without_communicator(void) {
#if !defined(OPEN_MPI) || OMPI_MAJOR_VERSION < 5
    MPI_Datatype type;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    CHECK(MPI_Type_contiguous(-1, MPI_INT, &type) != MPI_SUCCESS);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
#endif
}

/* ---- Several jobs ---- */

static void spawn(MPI_Comm parent) {
    MPI_Comm inter = parent;
    MPI_Comm merged;
    if (parent == MPI_COMM_NULL)
        MPI_Comm_spawn(program, (char *[]){"spawn", NULL}, 2, MPI_INFO_NULL, 0, WORLD, &inter,
                       MPI_ERRCODES_IGNORE);
    check_sum(WORLD);
    MPI_Intercomm_merge(inter, parent != MPI_COMM_NULL, &merged);
    check_sum(merged);
    check_sum(WORLD);
    MPI_Comm_free(&merged);
    MPI_Comm_disconnect(&inter);
}

int main(int argc, char **argv) {
    MPI_Comm parent;
    CHECK(argc == 2);
    program = argv[0];
    const char *name = argv[1];
    start(strcmp(name, "threads") ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE);
    MPI_Comm_get_parent(&parent);
    if (!strcmp(name, "semantics"))
        semantics();
    else if (!strcmp(name, "newer"))
        newer_functions();
    else if (!strcmp(name, "persistent"))
        persistent_calls_in_any_order();
    else if (!strcmp(name, "huge"))
        huge();
    else if (!strcmp(name, "threads"))
        threads();
    else if (!strcmp(name, "errors") || !strcmp(name, "blocking-errors"))
        errors(*name == 'e' ? 2 : 1);
    else if (!strcmp(name, "stray-error"))
        error_without_communicator();
    else if (!strcmp(name, "spawn"))
        spawn(parent);
    else if (!strcmp(name, "exit") && rank == 1)
        _exit(7);
    check_sum(WORLD);
    /* The roll call has left no message behind. */
    int stray;
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &stray, MPI_STATUS_IGNORE);
    CHECK(!stray);
    return finish();
}
