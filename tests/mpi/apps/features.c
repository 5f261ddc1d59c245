/* Legal things that a choice of components can take from a program. The argument names one. */
#include <sys/resource.h>
#include <unistd.h>

#include "app.h"

static char **arguments;

/* All ranks of a host must know that they share it. The second argument is their least number. */
static void local_ranks(void) {
    MPI_Comm host;
    int members;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_size(host, &members);
    CHECK(members >= strtol(arguments[2], NULL, 10));
    MPI_Comm_free(&host);
}

static void freed_communicator(void) {
    MPI_Comm copy;
    MPI_Request request;
    int total = -1;
    MPI_Comm_dup(WORLD, &copy);
    if (rank)
        usleep(100000);
    MPI_Ireduce(&rank, &total, 1, MPI_INT, MPI_SUM, 0, copy, &request);
    MPI_Comm_free(&copy);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(rank || total == size * (size - 1) / 2);
}

static void put_to_next(MPI_Comm comm) {
    MPI_Win window;
    int me, members, *cell = ints(1, -1);
    MPI_Comm_rank(comm, &me);
    MPI_Comm_size(comm, &members);
    MPI_Win_create(cell, sizeof *cell, 1, MPI_INFO_NULL, comm, &window);
    MPI_Win_fence(0, window);
    MPI_Put(&me, 1, MPI_INT, (me + 1) % members, 0, 1, MPI_INT, window);
    MPI_Win_fence(0, window);
    CHECK(*cell == (me + members - 1) % members);
    MPI_Win_free(&window);
    free(cell);
}

/* The last rank alone spawns, so the merged ranks are not those of either world. With a second
 * argument, all ranks spawn, and a window spans both jobs. */
static void spawn(void) {
    MPI_Comm other, all;
    int one = 1, total = 0, members;
    MPI_Comm_get_parent(&other);
    int child = other != MPI_COMM_NULL;
    if (!child && (arguments[2] || rank == size - 1))
        MPI_Comm_spawn(arguments[0], arguments + 1, 2, MPI_INFO_NULL, 0,
                       arguments[2] ? WORLD : MPI_COMM_SELF, &other, MPI_ERRCODES_IGNORE);
    if (other == MPI_COMM_NULL)
        return;
    MPI_Intercomm_merge(other, child, &all);
    MPI_Comm_size(all, &members);
    MPI_Allreduce(&one, &total, 1, MPI_INT, MPI_SUM, all);
    CHECK(total == members);
    if (arguments[2])
        put_to_next(all);
    MPI_Comm_free(&all);
    MPI_Comm_disconnect(&other);
    if (child)
        exit(MPI_Finalize());
}

static void many_attachments(void) {
    enum { PARTS = 60, PART = 8192 };
    MPI_Win window;
    MPI_Aint own, theirs;
    MPI_Request request;
    int *memory = ints((long)PARTS * PART, rank), got = -1;
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    for (long part = 0; part < PARTS; part++)
        MPI_Win_attach(window, memory + part * PART, sizeof(int));
    MPI_Get_address(memory + (PARTS - 1L) * PART, &own);
    MPI_Sendrecv(&own, 1, MPI_AINT, left, 0, &theirs, 1, MPI_AINT, right, 0, WORLD,
                 MPI_STATUS_IGNORE);
    MPI_Win_lock_all(0, window);
    MPI_Rget(&got, 1, MPI_INT, right, theirs, 1, MPI_INT, window, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Win_unlock_all(window);
    CHECK(got == value(right, (PARTS - 1L) * PART));
    MPI_Barrier(WORLD);
    for (long part = 0; part < PARTS; part++)
        MPI_Win_detach(window, memory + part * PART);
    MPI_Win_free(&window);
    free(memory);
}

/* Rank 0 only polls its own window. The last rank sets the flag once a long send to rank 0 is over.
 */
static void poll_own_window(void) {
    enum { COUNT = 1 << 18 };
    MPI_Win window;
    MPI_Request request;
    int *flag = calloc(1, sizeof *flag), *body = ints(COUNT, rank), one = 1, seen = 0;
    MPI_Win_create(flag, sizeof *flag, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    if (!rank)
        MPI_Irecv(body, COUNT, MPI_INT, size - 1, 0, WORLD, &request);
    MPI_Barrier(WORLD);
    if (rank == size - 1) {
        usleep(100000);
        MPI_Send(body, COUNT, MPI_INT, 0, 0, WORLD);
        MPI_Fetch_and_op(&one, &seen, MPI_INT, 0, 0, MPI_SUM, window);
        MPI_Win_flush(0, window);
    }
    for (double start = MPI_Wtime(); !rank && !seen;) {
        MPI_Fetch_and_op(&one, &seen, MPI_INT, 0, 0, MPI_NO_OP, window);
        MPI_Win_flush(0, window);
        CHECK(MPI_Wtime() - start < 20);
    }
    if (!rank)
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    free(flag);
    free(body);
}

/* The sender goes straight to MPI_Finalize(), with no contact before and no barrier after. */
static void freed_sends(void) {
    enum { SENDS = 200, LONG = 1 << 20 };
    int *body = ints(LONG, rank ? -1 : 1);
    for (int i = 0; i < SENDS; i++) {
        MPI_Request request;
        int count = i % 50 == 49 ? LONG : 1000;
        if (!rank) {
            MPI_Isend(body, count, MPI_INT, size - 1, i, WORLD, &request);
            MPI_Request_free(&request);
        } else if (rank == size - 1) {
            usleep(i ? 0 : 300000);
            body[count - 1] = -1;
            MPI_Recv(body, count, MPI_INT, 0, i, WORLD, MPI_STATUS_IGNORE);
            CHECK(holds(body, count, 1));
        }
    }
    MPI_Finalize();
    free(body);
    if (rank == size - 1)
        puts("passed");
    exit(0);
}

/* Open MPI 5 takes pthread keys for each window, and crashes when they run out, on UCX too. */
static void many_windows(void) {
    enum { WINDOWS = 300 };
    static MPI_Win windows[WINDOWS];
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    limit.rlim_cur = 192;
    CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
    for (long i = 0; i < WINDOWS; i++) {
        long *cell;
        MPI_Win_allocate(sizeof *cell, sizeof *cell, MPI_INFO_NULL, WORLD, &cell, &windows[i]);
        MPI_Win_fence(0, windows[i]);
        MPI_Put(&i, 1, MPI_LONG, right, 0, 1, MPI_LONG, windows[i]);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, windows[i]);
        CHECK(*cell == i);
    }
    for (int i = 0; i < WINDOWS; i++)
        MPI_Win_free(&windows[i]);
}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        void (*run)(void);
    } features[] = {{"local", local_ranks},    {"free", freed_communicator},
                    {"spawn", spawn},          {"attach", many_attachments},
                    {"poll", poll_own_window}, {"sends", freed_sends},
                    {"windows", many_windows}};
    arguments = argv;
    start(MPI_THREAD_SINGLE);
    for (int i = 0; i < COUNT_OF(features); i++) {
        if (argc > 1 && !strcmp(argv[1], features[i].name)) {
            features[i].run();
            return finish();
        }
    }
    CHECK(!"the argument names a feature");
}
