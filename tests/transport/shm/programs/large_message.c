/* Two ranks swap a large message, and each prints how it was copied and which ptracer Weft named.
 *
 *     large_message [open]    with "open", it first allows every process, as an MPI does
 *     large_message peek      tries to read the memory of rank 0
 *
 * If the file "stay" exists, rank 0 writes its PID and an address to "rank0", and stays until
 * "stay" is removed. */
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>
#include <weft/weft.h>

enum { SIZE = 1 << 20 };

static unsigned char out[SIZE], in[SIZE];

static void print_ptracer(long pid) {
    char path[40], name[20] = "nobody\n";
    (void)snprintf(path, sizeof path, "/proc/%ld/comm", pid);
    FILE *file = fopen(path, "r");
    if (file) {
        (void)!fgets(name, sizeof name, file);
        (void)fclose(file);
    }
    printf("ptracer %s", name);
}

/* Weft is linked statically, so its calls come here, also on a kernel without Yama. */
int prctl(int option, ...) { /* NOLINT(readability-inconsistent-declaration-parameter-name) */
    va_list args;
    va_start(args, option);
    long first = va_arg(args, long);
    va_end(args);
    if (option == PR_SET_PTRACER)
        print_ptracer((int)first);
    return (int)syscall(SYS_prctl, option, first, 0L, 0L, 0L);
}

struct target {
    pid_t pid;
    void *address;
};

static int peek(void) {
    struct target target;
    char byte;
    FILE *file = fopen("rank0", "r");
    if (!file)
        return 1;
    size_t count = fread(&target, sizeof target, 1, file);
    if (fclose(file) || !count)
        return 1;
    ssize_t size = process_vm_readv(target.pid, &(struct iovec){&byte, 1}, 1,
                                    &(struct iovec){target.address, 1}, 1, 0);
    printf("peek: %s\n", size == 1 ? "allowed" : strerror(errno));
    return 0;
}

static void stay(void) {
    FILE *file = access("stay", F_OK) ? NULL : fopen("rank0.new", "w");
    if (!file)
        return;
    (void)fwrite(&(struct target){getpid(), out}, sizeof(struct target), 1, file);
    if (fclose(file) || rename("rank0.new", "rank0"))
        exit(1);
    while (access("stay", F_OK) == 0)
        usleep(10000);
}

static void print_path(void *user, const weft_fact *fact) {
    (void)user;
    if (fact->kind == WEFT_FACT_COUNTER && !strcmp(fact->name, "bytes") && fact->count == SIZE)
        printf("by %s\n", fact->value);
}

static weft_status swap(weft_team *world) {
    weft_worker *worker = weft_team_worker(world);
    weft_peer *other = weft_team_peer(world, 1 - weft_rank(world));
    weft_op send = {0};
    for (size_t at = 0; at < SIZE; at++)
        out[at] = (unsigned char)(at % 251);
    weft_status status = weft_send(other, out, SIZE, 0, &send);
    if (status < WEFT_OK || (status = weft_recv(worker, other, in, SIZE, 0, NULL)) != WEFT_OK ||
        (status = weft_wait(&send)) != WEFT_OK)
        return status;
    printf("the data is %s\n", memcmp(in, out, SIZE) ? "wrong" : "right");
    return weft_worker_describe(worker, print_path, NULL);
}

int main(int argc, char **argv) {
    if (argc > 1 && !strcmp(argv[1], "peek"))
        return peek();
    if (argc > 1)
        (void)syscall(SYS_prctl, PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0L, 0L, 0L);
    weft_team *world;
    setenv("WEFT_SHM_COPY", "direct", 1);
    if (weft_join(NULL, &world) != WEFT_OK || swap(world) != WEFT_OK ||
        weft_barrier(world, NULL) != WEFT_OK) {
        (void)fprintf(stderr, "%s\n", weft_last_error());
        return 1;
    }
    if (weft_rank(world) == 0)
        stay();
    weft_leave(world);
    return 0;
}
