/* The key, settings and tuning files of the release ba2e07b keep their meaning. That release wrote
 * the key and the tuning file. scripts/check-compat runs its programs. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/settings.h"
#include "coll/plan/select.h"
#include "support/command.h"
#include "support/isolate.h"

#define RELEASE SOURCE_DIR "/tests/compat/ba2e07b"
#define KVSTORE "'" BUILD_DIR "/examples/kvstore'"

/* ---- The key ---- */

TEST(the_key_file_admits_those_who_have_it_or_its_line_and_no_others) {
    isolate_network();
    command_ok("mkdir -m 700 weft && install -m 600 '" RELEASE "/key' weft/key");
    struct command server = command_start("exec " KVSTORE " serve 7000");
    command_await_output(&server, "listening");
    command_ok(KVSTORE " 127.0.0.1 7000 put colour blue");
    const char *elsewhere = "XDG_CONFIG_HOME=$PWD/other " KVSTORE " 127.0.0.1 7000 get colour";
    assert_string_equal(command_ok("WEFT_KEY=$(cat '" RELEASE "/key') %s", elsewhere), "blue\n");
    assert_contains(command_run("%s", elsewhere).err, "the key is wrong");
    command_ok("cmp '" RELEASE "/key' weft/key");
}

/* ---- Settings ---- */

static const char *const settings_files[] = {"plain.ini", "varied.ini"};

TEST_EACH(a_settings_file_gives_every_setting, settings_files) {
    struct settings got;
    unsetenv("WEFT_LOG");
    assert_ok(settings_load(&got, NULL, test_format(RELEASE "/%s", test_variant())));
    assert_int_equal(got.transports, TRANSPORT_SHM | TRANSPORT_TCP);
    assert_string_equal(got.interfaces, "lo,eth*");
    assert_string_equal(got.verbs_devices, "mlx5_0:1,mlx5_*");
    assert_int_equal(got.verbs_gid, 3);
    assert_int_equal(got.verbs_pkey, 0x8001);
    assert_int_equal(got.verbs_level, 15);
    assert_int_equal(got.verbs_class, 106);
    assert_string_equal(got.fabric_provider, "tcp;ofi_rxm");
    assert_int_equal(got.zero_copy, ZERO_COPY_OFF);
    assert_true(got.port.first == 7000 && got.port.last == 7099);
    assert_string_equal(got.advertise, "127.0.0.1:7000");
    assert_string_equal(got.key, "the key of a test job");
    assert_true(got.encrypt);
    assert_int_equal(got.log, LOG_OFF);
    assert_string_equal(got.trace, "job.trace");
    assert_int_equal(got.warn_ns, 0);
    assert_false(got.cma);
    assert_int_equal(got.shm_copy, SHM_COPY_PIPELINE);
    assert_int_equal(got.budget, 4 * MIB);
    assert_int_equal(got.keepalive_ns, 90 * SECOND);
    assert_int_equal(got.connect_ns, 500 * MILLISECOND);
    assert_int_equal(got.linger_ns, 7200 * SECOND);
    assert_int_equal(got.join_ns, 300 * SECOND);
    assert_true(got.rank == 2 && got.size == 3);
    assert_string_equal(got.meet, "[::1]:7100");
    assert_string_equal(got.tuning, "weft.tuning");
    assert_false(got.nccl);
    settings_free(&got);
}

static void find_value(void *wanted, const weft_fact *fact) {
    const char **name_then_value = wanted;
    if (!strcmp(fact->name, *name_then_value))
        *name_then_value = test_format("%s", fact->value);
}

/* `spellings` have a "|" after each. */
static void assert_spellings(const char *name, const char *shown, const char *spellings) {
    for (const char *end; (end = strchr(spellings, '|')); spellings = end + 1) {
        struct settings settings;
        const char *value = name;
        command_ok("echo '%s = %.*s' >one.ini", name, (int)(end - spellings), spellings);
        assert_ok(settings_load(&settings, NULL, "one.ini"));
        settings_describe(&settings, find_value, (void *)&value);
        settings_free(&settings);
        assert_string_equal(value, shown);
    }
}

TEST(each_word_and_unit_of_the_manual_keeps_its_value) {
    unsetenv("WEFT_LOG");
    assert_spellings("WEFT_NCCL", "on", "on|yes|true|1|");
    assert_spellings("WEFT_CMA", "off", "off|no|false|0|");
    assert_spellings("WEFT_BUDGET", "4M", "4194304|4194304B|4096k|4M|4 MB|4 MiB|");
    assert_spellings("WEFT_BUDGET", "1T", "1024G|1t|");
    assert_spellings("WEFT_KEEPALIVE", "90s",
                     "90|90 s|90000ms|90000000us|90000000000ns|1.5min|0.025h|");
    assert_spellings("WEFT_PORT", "7000", "7000|");
    static const char *const words[][2] = {
        {"WEFT_TRANSPORTS", "shm"}, {"WEFT_TRANSPORTS", "verbs"}, {"WEFT_TRANSPORTS", "fabric"},
        {"WEFT_TRANSPORTS", "tcp"}, {"WEFT_TRANSPORTS", "self"},  {"WEFT_ZERO_COPY", "auto"},
        {"WEFT_ZERO_COPY", "on"},   {"WEFT_SHM_COPY", "auto"},    {"WEFT_SHM_COPY", "direct"},
        {"WEFT_LOG", "warn"},       {"WEFT_LOG", "info"},         {"WEFT_LOG", "debug"}};
    for (size_t i = 0; i < COUNT_OF(words); i++)
        assert_spellings(words[i][0], words[i][1], test_format("%s|", words[i][1]));
}

/* ---- Tuning ---- */

enum { RANKS = 4 };

static enum coll_kind kind_named(const char *name) {
    static const char *const names[COLL_KINDS] = {
        [COLL_BARRIER] = "barrier",     [COLL_BROADCAST] = "broadcast",
        [COLL_REDUCE] = "reduce",       [COLL_ALLREDUCE] = "allreduce",
        [COLL_GATHER] = "gather",       [COLL_SCATTER] = "scatter",
        [COLL_ALLGATHER] = "allgather", [COLL_ALLTOALL] = "alltoall",
        [COLL_SCAN] = "scan",           [COLL_REDUCE_SCATTER] = "reduce_scatter"};
    for (enum coll_kind kind = 0; kind < COLL_KINDS; kind++)
        if (names[kind] && !strcmp(names[kind], name))
            return kind;
    test_fail("%s is no collective", name);
}

/* The end of the row that the file has for this call on one host, or "" if it has none. */
static const char *chosen(const struct selection *table, enum coll_kind kind, uint64_t bytes,
                          int ranks) {
    struct placement placement;
    assert_ok(placement_init(&placement, ranks, (uint64_t[RANKS + 1]){0}, NULL));
    struct plan_spec spec = {.call = {.kind = kind, .size = 1, .count = bytes},
                             .ranks = {.size = ranks, .stride = 1},
                             .placement = &placement};
    bool from_file = select_plan(table, &spec);
    placement_free(&placement);
    const struct plan_choice *choice = &spec.choice;
    if (!from_file)
        return "";
    return test_format(
        "%s%s%s", algorithm_name(choice->algorithm),
        choice->radix ? test_format(" radix=%d", choice->radix) : "",
        choice->fragment ? test_format(" fragment=%dK", (int)(choice->fragment / KIB)) : "");
}

/* A row that `weft tune` wrote as a comment has no effect until the user takes its mark away. */
TEST(each_row_of_the_tuning_file_chooses_its_algorithm_for_its_calls_alone) {
    struct selection *written, *whole;
    command_ok("sed -E 's/^#(.* # at )/ \\1/' '" RELEASE "/tuning' >whole");
    assert_ok(selection_load(RELEASE "/tuning", &written));
    assert_ok(selection_load("whole", &whole));
    char *rows = test_format("%s", command_ok("sed -n 's/ *# at .*//p' '" RELEASE "/tuning'"));
    int count = 0;
    for (char *row; (row = strsep(&rows, "\n")) && *row; count++) {
        char name[20], sizes[20], end[60], *dash;
        assert_int_equal(sscanf(row + 1, "%19s %19s 4 one_host %59[^\n]", name, sizes, end), 3);
        enum coll_kind kind = kind_named(name);
        uint64_t least = strtoull(sizes, &dash, 10);
        uint64_t most = *dash == '-' ? strtoull(dash + 1, NULL, 10) : 0;
        assert_string_equal(chosen(whole, kind, least, RANKS), end);
        assert_string_equal(chosen(whole, kind, most, RANKS), end);
        assert_string_equal(chosen(written, kind, most, RANKS), *row == '#' ? "" : end);
        assert_string_equal(chosen(whole, kind, most, RANKS + 1), "");
        if (most)
            assert_string_equal(chosen(whole, kind, most + 1, RANKS), "");
        if (least)
            assert_string_equal(chosen(whole, kind, least - 1, RANKS), "");
    }
    assert_int_equal(count, 19);
    selection_free(written);
    selection_free(whole);
}

TEST(a_job_runs_under_the_tuning_file) {
    assert_contains(command_ok("WEFT_TUNING='" RELEASE "/tuning' '" BUILD_DIR
                               "/bin/weft' run -n 4 '" BUILD_DIR "/examples/hello'"),
                    "the ranks add up to 6");
}
