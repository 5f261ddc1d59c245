/* Point-to-point around a ring: every mode, probes, wildcards, derived types and errors. */
#include "app.h"

static const int counts[] = {0, 1, 3, 250, 2048, 9000, 17000, 300000};

typedef int send_call(const void *, int, MPI_Datatype, int, int, MPI_Comm);
typedef int isend_call(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);

static void check_status(const MPI_Status *status, int source, int tag, int count) {
    int got;
    MPI_Get_count(status, MPI_INT, &got);
    CHECK(status->MPI_SOURCE == source && status->MPI_TAG == tag && got == count);
}

/* Modes 0 to 3 block, 4 to 7 do not, and 8 to 11 are persistent. */
static void in_mode(int mode, int count, int to, int from) {
    send_call *blocking[] = {MPI_Send, MPI_Ssend, MPI_Bsend, MPI_Rsend};
    isend_call *others[] = {MPI_Isend,     MPI_Issend,     MPI_Ibsend,     MPI_Irsend,
                            MPI_Send_init, MPI_Ssend_init, MPI_Bsend_init, MPI_Rsend_init};
    int *out = ints(count, rank + mode), *in = ints(count, -1);
    MPI_Request receive, send = MPI_REQUEST_NULL;
    MPI_Status status;
    MPI_Irecv(in, count, MPI_INT, from, mode, WORLD, &receive);
    MPI_Barrier(WORLD);
    if (mode < 4)
        blocking[mode](out, count, MPI_INT, to, mode, WORLD);
    else
        others[mode - 4](out, count, MPI_INT, to, mode, WORLD, &send);
    if (mode >= 8)
        MPI_Start(&send);
    MPI_Wait(&receive, &status);
    MPI_Wait(&send, MPI_STATUS_IGNORE);
    if (mode >= 8)
        MPI_Request_free(&send);
    check_status(&status, from, mode, count);
    CHECK(holds(in, count, from + mode));
    free(out);
    free(in);
}

static void after_a_probe(int count, int claim) {
    int *out = ints(count, rank), *in = ints(count, -1);
    MPI_Request send;
    MPI_Message message;
    MPI_Status status;
    MPI_Isend(out, count, MPI_INT, right, 20, WORLD, &send);
    if (claim)
        MPI_Mprobe(MPI_ANY_SOURCE, 20, WORLD, &message, &status);
    else
        MPI_Probe(left, MPI_ANY_TAG, WORLD, &status);
    check_status(&status, left, 20, count);
    if (claim)
        MPI_Mrecv(in, count, MPI_INT, &message, &status);
    else
        MPI_Recv(in, count, MPI_INT, MPI_ANY_SOURCE, 20, WORLD, &status);
    check_status(&status, left, 20, count);
    MPI_Wait(&send, MPI_STATUS_IGNORE);
    CHECK(holds(in, count, left));
    free(out);
    free(in);
}

/* Blocks of 3 ints, so that no power of two cuts the data between blocks. */
static void with_derived_types(int blocks) {
    MPI_Datatype sparse, sparser;
    MPI_Type_vector(blocks, 3, 4, MPI_INT, &sparse);
    MPI_Type_vector(blocks, 3, 5, MPI_INT, &sparser);
    MPI_Type_commit(&sparse);
    MPI_Type_commit(&sparser);
    int *out = ints(4L * blocks, rank), *in = ints(5L * blocks, -1), *flat = ints(3L * blocks, -1);
    MPI_Request requests[4];
    MPI_Irecv(in, 1, sparser, left, 21, WORLD, &requests[0]);
    MPI_Irecv(flat, 3 * blocks, MPI_INT, left, 22, WORLD, &requests[1]);
    MPI_Isend(out, 1, sparse, right, 21, WORLD, &requests[2]);
    MPI_Isend(out, 1, sparse, right, 22, WORLD, &requests[3]);
    MPI_Type_free(&sparse);
    MPI_Type_free(&sparser);
    MPI_Status statuses[4];
    MPI_Waitall(4, requests, statuses);
    for (long i = 0; i < 5L * blocks; i++)
        CHECK(in[i] == (i % 5 < 3 ? value(left, i / 5 * 4 + i % 5) : -1));
    for (long i = 0; i < 3L * blocks; i++)
        CHECK(flat[i] == value(left, i / 3 * 4 + i % 3));
    free(out);
    free(in);
    free(flat);
}

static void in_order_whatever_the_size(void) {
    enum { MESSAGES = 40, MOST = 300000 };
    int *out = ints(MOST, rank), *in = ints(MOST, -1);
    MPI_Request sends[MESSAGES];
    MPI_Status statuses[MESSAGES];
    for (int i = 0; i < MESSAGES; i++)
        MPI_Isend(out, counts[i * 5 % COUNT_OF(counts)], MPI_INT, right, 100 + i, WORLD, &sends[i]);
    for (int i = 0; i < MESSAGES; i++) {
        MPI_Recv(in, MOST, MPI_INT, left, MPI_ANY_TAG, WORLD, statuses);
        check_status(statuses, left, 100 + i, counts[i * 5 % COUNT_OF(counts)]);
    }
    MPI_Waitall(MESSAGES, sends, statuses);
    free(out);
    free(in);
}

static void synchronous_send_waits_and_receive_cancels(void) {
    int out = rank, in = -1, flag;
    MPI_Request send, receive;
    MPI_Status status;
    MPI_Issend(&out, 1, MPI_INT, right, 23, WORLD, &send);
    MPI_Irecv(&in, 1, MPI_INT, MPI_ANY_SOURCE, 24, WORLD, &receive);
    MPI_Barrier(WORLD);
    MPI_Test(&send, &flag, MPI_STATUS_IGNORE);
    CHECK(!flag);
    MPI_Cancel(&receive);
    MPI_Wait(&receive, &status);
    MPI_Test_cancelled(&status, &flag);
    CHECK(flag && in == -1);
    MPI_Barrier(WORLD);
    MPI_Recv(&in, 1, MPI_INT, left, 23, WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&send, MPI_STATUS_IGNORE);
    CHECK(in == left);
}

static void truncated(int count) {
    int *out = ints(count, rank), *in = ints(count, -1), class;
    MPI_Request send;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Isend(out, count, MPI_INT, right, 25, WORLD, &send);
    MPI_Error_class(MPI_Recv(in, count - 1, MPI_INT, left, 25, WORLD, MPI_STATUS_IGNORE), &class);
    CHECK(class == MPI_ERR_TRUNCATE && in[count - 1] == -1);
    MPI_Wait(&send, MPI_STATUS_IGNORE);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    free(out);
    free(in);
}

int main(void) {
    int room = 16 << 20;
    void *buffer = malloc(room);
    start(MPI_THREAD_SINGLE);
    MPI_Buffer_attach(buffer, room);
    for (int i = 0; i < COUNT_OF(counts); i++) {
        for (int mode = 0; mode < 12; mode++)
            in_mode(mode, counts[i], right, left);
        in_mode(1, counts[i], rank, rank);
        after_a_probe(counts[i], 0);
        after_a_probe(counts[i], 1);
        with_derived_types(counts[i]);
    }
    in_order_whatever_the_size();
    synchronous_send_waits_and_receive_cancels();
    truncated(2);
    truncated(100000);
    MPI_Buffer_detach(&buffer, &room);
    free(buffer);
    return finish();
}
