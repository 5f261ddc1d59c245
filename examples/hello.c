/* The smallest Weft program. Run it alone, or as: weft run -n 4 build/examples/hello */
#include <stdio.h>
#include <weft/weft.h>

int main(void) {
    weft_team *world;
    if (weft_join(NULL, &world) != WEFT_OK) /* under any launcher, or alone */
        return fprintf(stderr, "%s\n", weft_last_error()), 1;

    int rank = weft_rank(world);
    int sum;
    /* Every rank gets the sum of what all gave. With no op as its last argument, a call blocks. */
    weft_status status = weft_allreduce(world, &rank, &sum, 1, WEFT_I32, WEFT_SUM, NULL);
    if (status == WEFT_OK)
        printf("hello from rank %d of %d; the ranks add up to %d\n", rank, weft_size(world), sum);
    else
        (void)fprintf(stderr, "%s\n", weft_last_error());

    weft_leave(world);
    return status != WEFT_OK;
}
