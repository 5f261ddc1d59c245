/* A rank for launchers to start. It joins twice, and each time prints the result of an allreduce,
 * which it calls after a forked child has left and exited.
 *
 *     member absent VARIABLE    the rank for which VARIABLE is 2 never joins */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include <weft/weft.h>

/* The child's exit handlers must not end the parent's session with the launcher. */
static void leave_in_a_child(weft_team *world) {
    (void)fflush(stdout);
    pid_t child = fork();
    if (child == 0) {
        weft_leave(world);
        exit(0);
    }
    int status = 0;
    if (child < 0 || waitpid(child, &status, 0) != child || status != 0)
        exit(2);
}

static weft_status join_and_add(int round) {
    weft_team *world;
    weft_status status = weft_join(NULL, &world);
    if (status != WEFT_OK)
        return status;
    leave_in_a_child(world);
    int32_t mine = weft_rank(world) + 1;
    int32_t sum = 0;
    status = weft_allreduce(world, &mine, &sum, 1, WEFT_I32, WEFT_SUM, NULL);
    if (status == WEFT_OK)
        printf("round %d: rank %d of %d has %d\n", round, weft_rank(world), weft_size(world), sum);
    weft_leave(world);
    return status;
}

int main(int argc, char **argv) {
    const char *rank = argc == 3 ? getenv(argv[2]) : NULL;
    if (rank && strcmp(rank, "2") == 0)
        return (int)sleep(30);
    for (int round = 0; round < 2; round++) {
        if (join_and_add(round) != WEFT_OK) {
            (void)fprintf(stderr, "%s\n", weft_last_error());
            return 1;
        }
    }
    return 0;
}
