/* A loop that outlives its ranks. It counts primes a block at a time; when a rank dies, the others
 * shrink the team and share the rest of the work among themselves.
 *
 *     weft run --keep-going -n 4 build/examples/survive 2
 *
 * The ranks that are named kill themselves on the way. Any may also be killed from outside. */
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <weft/weft.h>

enum { BLOCKS = 20, BLOCK = 100000 };

static bool is_prime(int number) {
    for (int divisor = 2; divisor * divisor <= number; divisor++)
        if (number % divisor == 0)
            return false;
    return number > 1;
}

/* The shares come from the team as it is now, so a smaller team still covers the whole block. */
static weft_status count_block(weft_team *team, int block, int32_t *primes) {
    int32_t mine = 0;
    int first = BLOCK * (int64_t)weft_rank(team) / weft_size(team);
    int end = BLOCK * (int64_t)(weft_rank(team) + 1) / weft_size(team);
    for (int number = first; number < end; number++)
        mine += is_prime(block * BLOCK + number);
    return weft_allreduce(team, &mine, primes, 1, WEFT_I32, WEFT_SUM, NULL);
}

int main(int argc, char **argv) {
    weft_team *world;
    weft_team *team = NULL; /* a copy that can be replaced, since weft_leave() takes the world */
    if (weft_join(NULL, &world) != WEFT_OK)
        return fprintf(stderr, "%s\n", weft_last_error()), 1;
    int me = weft_rank(world);
    int last_block = BLOCKS;
    for (int i = 1; i < argc; i++) {
        char *end;
        long victim = strtol(argv[i], &end, 10);
        if (end == argv[i] || *end || victim < 0 || victim >= weft_size(world)) {
            fprintf(stderr, "usage: survive [RANK...], with ranks below %d\n", weft_size(world));
            weft_leave(world);
            return 1;
        }
        if (victim == me)
            last_block = 5 * i % BLOCKS;
    }

    int32_t primes[BLOCKS] = {0};
    weft_status status = weft_team_duplicate(world, &team);
    while (status == WEFT_OK && weft_team_next_call(team) < BLOCKS) {
        /* Some survivors may have finished the block that failed at others. A shrunk team goes on
         * at the first call that not all of them did, and there is one call for each block. */
        for (int block = (int)weft_team_next_call(team); block < BLOCKS; block++) {
            if (block == last_block)
                raise(SIGKILL);
            if (count_block(team, block, &primes[block]) != WEFT_OK) {
                printf("rank %d, in block %d: %s\n", me, block, weft_last_error());
                break;
            }
        }
        weft_team *survivors;
        status = weft_team_shrink(team, &survivors, NULL);
        weft_team_close(team);
        team = survivors;
    }

    int total = 0;
    for (int block = 0; block < BLOCKS; block++)
        total += primes[block];
    if (status == WEFT_OK)
        printf("rank %d: %d primes below %d, with %d of %d ranks left\n", me, total, BLOCKS * BLOCK,
               weft_size(team), weft_size(world));
    else
        fprintf(stderr, "rank %d: %s\n", me, weft_last_error());
    weft_team_close(team);
    weft_leave(world);
    return status != WEFT_OK;
}
