/* Usage: weft run -n N all_pairs MESSAGES BYTES
 * Every pair swaps so many messages. Rank 0 prints the job's shared memory at its fullest, and the
 * most descriptors that a rank has. */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <weft/weft.h>

static void check(weft_status status) {
    if (status >= 0)
        return;
    (void)fprintf(stderr, "%s\n", weft_last_error());
    exit(1);
}

static int64_t shared_kib(void) {
    char line[128];
    int64_t kib = -1;
    FILE *file = fopen("/proc/self/smaps_rollup", "re");
    while (file && fgets(line, sizeof line, file))
        if (strncmp(line, "Pss_Shmem:", 10) == 0)
            kib = strtoll(line + 10, NULL, 10);
    if (!file || fclose(file) != 0 || kib < 0)
        exit(2);
    return kib;
}

static int64_t descriptors(void) {
    DIR *folder = opendir("/proc/self/fd");
    int64_t count = -3; /* ".", ".." and the folder itself */
    while (folder && readdir(folder))
        count++;
    if (!folder || closedir(folder) != 0)
        exit(2);
    return count;
}

int main(int argc, char **argv) {
    static int out[1024], in[1024];
    if (argc != 3)
        return 2;
    long messages = strtol(argv[1], NULL, 10);
    uint64_t bytes = strtoull(argv[2], NULL, 10);
    if (bytes < sizeof *out || bytes > sizeof out)
        return 2;
    weft_team *world;
    check(weft_join(NULL, &world));
    int me = out[0] = weft_rank(world), size = weft_size(world);
    /* Sends run ahead by some peers, so that a rank does more than one thing for each wake-up. */
    for (int first = 1, ahead = messages == 1 ? 64 : 1; first < size; first += ahead) {
        for (long i = 0; i < messages; i++) {
            for (int d = first; d < first + ahead && d < size; d++)
                check(weft_send(weft_team_peer(world, (me + d) % size), out, bytes, 1, NULL));
            for (int d = first; d < first + ahead && d < size; d++) {
                int from = (me + size - d) % size;
                check(weft_recv(weft_team_worker(world), weft_team_peer(world, from), in, bytes, 1,
                                NULL));
                if (in[0] != from)
                    return 3;
            }
        }
    }
    check(weft_barrier(world, NULL));
    int64_t kib = shared_kib(), open = descriptors(), all_kib, most_open;
    check(weft_allreduce(world, &kib, &all_kib, 1, WEFT_I64, WEFT_SUM, NULL));
    check(weft_allreduce(world, &open, &most_open, 1, WEFT_I64, WEFT_MAX, NULL));
    if (me == 0)
        printf("%lld MiB %lld descriptors\n", (long long)(all_kib + 1023) >> 10,
               (long long)most_open);
    weft_leave(world);
    return 0;
}
