/* What a launcher answers on PMI_FD. A process has one session, so this is a second copy of the
 * client, whose session can be reset. */
#include <stdlib.h>

#include "fuzz/targets.h"

#define way_pmi way_pmi_again
#define atexit(function) (function)
#include "boot/pmi1.c" // NOLINT(bugprone-suspicious-include)

enum { RANKS = 3 };

static void run(const uint8_t *bytes, size_t size) {
    struct modex_entry modex_entries[RANKS] = {0};
    struct job job = {.deadline = NEVER, .rank = 1, .size = RANKS, .modex_entries = modex_entries};
    char number[16];
    int ends[2];
    sockets_open(ends);
    assert_int_equal(write(ends[1], bytes, size), size);
    shutdown(ends[1], SHUT_WR);
    snprintf(number, sizeof number, "%d", ends[0]);
    setenv("PMI_FD", number, 1);
    pmi = (__typeof__(pmi)){.lock = PTHREAD_MUTEX_INITIALIZER};
    weft_status status = exchange(&job);
    if (status == WEFT_OK)
        status = name_missing(&job, true);
    assert_true(status < WEFT_OK && *weft_last_error());
    session_close();
    close(ends[0]);
    close(ends[1]);
}

static void samples(sample_taker take) {
    const char *modex_entry = test_format("cmd=get_result rc=0 value=%0136d\n", 1);
    const char *text = test_format("cmd=response_to_init pmi_version=1 rc=0\n"
                                   "cmd=my_kvsname kvsname=job\ncmd=put_result rc=0\n"
                                   "cmd=publish_result info=ok\ncmd=barrier_out\n%s%s"
                                   "cmd=lookup_result port=here\ncmd=lookup_result rc=1\n"
                                   "cmd=lookup_result port=\ncmd=finalize_ack\n",
                                   modex_entry, modex_entry);
    take(text, strlen(text));
}

const struct target target_pmi = {run, samples};
