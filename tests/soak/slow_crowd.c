/* One server and a thousand clients. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "soak/crowd.h"
#include "soak/usage.h"

static const char *const transports[] = {"shm,tcp", "tcp"};

TEST_EACH(one_server_holds_a_thousand_clients_and_keeps_nothing_of_them, transports) {
    static struct crowd crowd;
    int64_t before[USAGES];
    weft_worker *worker;
    test_allow_seconds(120);
    crowd_start(&crowd, test_variant());
    weft_context *context = context_with(test_variant());
    assert_ok(weft_worker_open(context, NULL, &worker));
    for (int what = 0; what < USAGES; what++)
        before[what] = usage_of(what);
    crowd_admit(&crowd, worker);
    for (int i = 0; i < CROWD_SIZE; i++) {
        weft_peer_info info = {.size = sizeof info};
        assert_ok(weft_peer_query(crowd.clients[i], &info));
        assert_memory_equal(info.transport, test_variant(), 3);
    }
    crowd_call_roll(&crowd);
    for (int what = 0; what < USAGES; what++)
        printf("%" PRId64 " %s more\n", usage_of(what) - before[what], usage_names[what]);
    crowd_end(&crowd);
    while (usage_of(USAGE_DESCRIPTORS) > before[USAGE_DESCRIPTORS])
        (void)!weft_worker_wait(worker, 10 * MILLISECOND);
    /* Tables keep their size, and malloc an arena for the async thread. */
    assert_true(SANITIZED || usage_of(USAGE_MAPPINGS) <= before[USAGE_MAPPINGS] + 4);
    assert_true(SANITIZED || usage_of(USAGE_HEAP) <= before[USAGE_HEAP] + 512);
    weft_worker_close(worker);
    weft_context_close(context);
}
