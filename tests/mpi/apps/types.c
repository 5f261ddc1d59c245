/* Large messages of derived types: elements that no piece's length divides, senders that are
 * contiguous or packed, the memory that it all takes, and a send that is freed before the end. */
#include <stddef.h>
#include <sys/resource.h>
#include <unistd.h>

#include "app.h"

struct particle {
    char kind;
    double mass;
    int id;
    long double charge;
};

static MPI_Datatype particle_type(void) {
    MPI_Aint places[] = {offsetof(struct particle, kind), offsetof(struct particle, mass),
                         offsetof(struct particle, id), offsetof(struct particle, charge)};
    MPI_Datatype type, fields[] = {MPI_CHAR, MPI_DOUBLE, MPI_INT, MPI_LONG_DOUBLE};
    MPI_Type_create_struct(4, (int[]){1, 1, 1, 1}, places, fields, &type);
    MPI_Type_commit(&type);
    return type;
}

static void particles(int count, int packed) {
    MPI_Datatype type = particle_type();
    struct particle *out = calloc(count, sizeof *out), *in = calloc(count, sizeof *in);
    char *bytes = calloc(1, (size_t)(count * sizeof *out));
    int length = 0;
    CHECK(out && in && bytes);
    for (int i = 0; i < count; i++)
        out[i] = (struct particle){(char)i, i / 3.0, value(rank, i), i / 7.0};
    MPI_Pack(out, count, type, bytes, count * (int)sizeof *out, &length, WORLD);
    MPI_Sendrecv(packed ? (void *)bytes : out, packed ? length : count, packed ? MPI_PACKED : type,
                 right, 1, in, count, type, left, 1, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < count; i++)
        CHECK(in[i].kind == (char)i && in[i].mass == out[i].mass && in[i].id == value(left, i) &&
              in[i].charge == out[i].charge);
    MPI_Type_free(&type);
    free(out), free(in), free(bytes);
}

static long peak_kib(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
}

/* Half of each row of a matrix of 64 MiB goes from rank 0 to rank 1. */
static void half_a_matrix(int freed) {
    enum { ROWS = 4096, COLUMNS = 4096 };
    int *matrix = ints((long)ROWS * COLUMNS, rank ? -1 : 1);
    MPI_Datatype half;
    MPI_Request request;
    MPI_Type_vector(ROWS, COLUMNS / 2, COLUMNS, MPI_INT, &half);
    MPI_Type_commit(&half);
    long before = peak_kib();
    if (rank == 0) {
        MPI_Isend(matrix, 1, half, 1, 2, WORLD, &request);
        freed ? MPI_Request_free(&request) : MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else if (rank == 1) {
        usleep(freed * 200000);
        MPI_Recv(matrix, 1, half, 0, 2, WORLD, MPI_STATUS_IGNORE);
        for (long i = 0; i < (long)ROWS * COLUMNS; i++)
            CHECK(matrix[i] == (i % COLUMNS < COLUMNS / 2 ? value(1, i) : -1));
    }
    CHECK(peak_kib() - before < 8 << 10);
    MPI_Type_free(&half);
    if (freed)
        MPI_Finalize();
    free(matrix);
}

int main(void) {
    start(MPI_THREAD_SINGLE);
    half_a_matrix(0);
    for (int count = 10; count <= 100000; count *= 10) {
        particles(count, 0);
        particles(count, 1);
    }
    half_a_matrix(1);
    if (rank == 1)
        puts("passed");
    return 0;
}
