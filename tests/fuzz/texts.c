/* What users hand in: addresses, key files, settings and tuning files. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"
#include "base/settings.h"
#include "base/text_file.h"
#include "cm/address.h"
#include "cm/noise.h"
#include "coll/plan/select.h"
#include "fuzz/targets.h"

static void take_text(sample_taker take, const char *text) {
    take(text, strlen(text));
}

/* Truncating to nothing would make some file systems write the file out. */
static void put_file(const char *path, const uint8_t *bytes, size_t size) {
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    assert_int_equal(write(fd, bytes, size), size);
    assert_int_equal(ftruncate(fd, (off_t)size), 0);
    close(fd);
}

/* ---- A worker's address, and "host:port" ---- */

static void run_address(const uint8_t *bytes, size_t size) {
    char host[IP_HOST_MAX], shown[IP_TEXT_MAX];
    int port;
    char *text = text_of(bytes, size);
    if (ip_split("it", text, host, &port) == WEFT_OK)
        assert_true(*host && strstr(text, host) && port >= -1 && port <= UINT16_MAX);
    free(text);
    if (weft_address_check(bytes, size) != WEFT_OK)
        return;
    const weft_address *address = (const weft_address *)bytes;
    struct address_parts parts = address_unpack(address);
    weft_address again = address_pack(&parts);
    size_t used = 32;
    for (size_t i = 0; i < parts.ip_count; i++) {
        assert_ok(ip_split("it", ip_text(&parts.ips[i], shown), host, &port));
        assert_true(port == (parts.port ? parts.port : -1));
        used += ip_bytes_size(&parts.ips[i]);
    }
    assert_memory_equal(&again, address, used);
    (void)address_host(address);
}

static void address_samples(sample_taker take) {
    struct address_parts parts = {.transports = 3, .serial = 5, .port = 7000, .ip_count = 2};
    parts.ips[0] = ip_loopback(AF_INET, 0);
    parts.ips[1] = ip_loopback(AF_INET6, 0);
    weft_address address = address_pack(&parts);
    take(&address, sizeof address);
    take_text(take, "[fd00::2]:4100");
    take_text(take, "node7:80");
}

const struct target target_addresses = {run_address, address_samples};

/* ---- The key file, whose line means the same as WEFT_KEY ---- */

static void run_key(const uint8_t *bytes, size_t size) {
    uint8_t from_file[NOISE_KEY], from_text[NOISE_KEY];
    mkdir("weft", 0700);
    put_file("weft/key", bytes, size);
    if (job_key_load(NULL, from_file) != WEFT_OK) {
        assert_contains(weft_last_error(), "the key file");
        return;
    }
    char *text = text_of(bytes, size);
    text[strcspn(text, " \r\n")] = '\0';
    assert_ok(job_key_load(text, from_text));
    assert_memory_equal(from_file, from_text, NOISE_KEY);
    free(text);
}

static void key_samples(sample_taker take) {
    take_text(take, test_format("weft-key-1-%064d\n", 5));
    take_text(take, "weft-key-2-abc\r\n");
}

const struct target target_keys = {run_key, key_samples};

/* ---- Settings, as a file and as one string ---- */

static void drop_line(void *user, weft_log_level level, const char *line) {
    (void)user, (void)level, (void)line;
}

/* What is shown can be given again, and is then shown alike. */
static void check_fact(void *user, const weft_fact *fact) {
    char *shown = user;
    if (strcmp(fact->name, "WEFT_KEY") != 0 && strcmp(fact->name, "WEFT_CONFIG") != 0 &&
        fact->active)
        snprintf(shown, 2 * INPUT_MAX, "%s=%s", fact->name, fact->value);
}

static void check_settings(struct settings *settings) {
    static char shown[2][2 * INPUT_MAX];
    *shown[0] = *shown[1] = '\0';
    settings_describe(settings, check_fact, shown[0]);
    settings_free(settings);
    if (!*shown[0])
        return;
    assert_ok(settings_load(settings, (const char *[]){shown[0], NULL}, NULL));
    settings_describe(settings, check_fact, shown[1]);
    settings_free(settings);
    assert_string_equal(shown[0], shown[1]);
}

static void run_settings(const uint8_t *bytes, size_t size) {
    struct settings settings;
    unsetenv("WEFT_LOG");
    weft_log_to(drop_line, NULL);
    put_file("weft.ini", bytes, size);
    if (settings_load(&settings, NULL, "weft.ini") == WEFT_OK)
        check_settings(&settings);
    else if (!strstr(weft_last_error(), "cannot encrypt"))
        assert_contains(weft_last_error(), "line ");
    /* Named last, this file wins over any that the text names. */
    char *text = text_of(bytes, size);
    if (settings_load(&settings, (const char *[]){text, NULL}, "/dev/null") == WEFT_OK)
        check_settings(&settings);
    free(text);
}

static void settings_samples(sample_taker take) {
    take_text(take, "\xef\xbb\xbf# mine\r\n[weft]\r\n  transports = shm, tcp ; both\r\n"
                    "budget: 1.5 GiB\nport = 7000-7099\nverbs_pkey = 0x8001\nlog = info\n"
                    "key = \"correct horse battery\" # shared\nencrypt = yes\nsize = 4\n[other]\n");
    take_text(take, "WEFT_LINGER=2.25ms");
    take_text(take, "WEFT_KEPALIVE=1");
}

const struct target target_settings = {run_settings, settings_samples};

/* ---- Tuning files, and the algorithm of a call ---- */

static void run_tuning(const uint8_t *bytes, size_t size) {
    struct selection *selection;
    struct plan_choice choice;
    char *text = text_of(bytes, size);
    text_normalise(text);
    if (selection_parse(text, "table", &selection) != WEFT_OK)
        assert_true(strstr(weft_last_error(), "table, line ") ||
                    strstr(weft_last_error(), "empty"));
    for (int kind = 0; selection && kind < COLL_KINDS; kind++) {
        struct plan_spec spec = {.call = {.kind = kind, .size = 4, .count = size},
                                 .ranks = {.size = 3, .stride = 1}};
        spec.call.in_blocks.counts = spec.call.out_blocks.counts = (uint64_t[]){1, 2, size};
        select_plan(selection, &spec);
        assert_true(algorithm_fits(&spec));
    }
    selection_free(selection);
    if (choice_parse(text, COLL_ALLREDUCE, &choice) == WEFT_OK)
        assert_true(algorithm_serves(choice.algorithm, COLL_ALLREDUCE) &&
                    choice.radix <= PLAN_RADIX_MAX);
    free(text);
}

static void tuning_samples(sample_taker take) {
    take_text(take, "weft-tuning 1\r\n# mine\nallreduce <=8K >2 any recursive radix=4\n"
                    "Broadcast 64-1 MiB * one_host double-tree fragment=16K\n");
    take_text(take, "scatter_reduce radix=8 fragment=1M");
}

const struct target target_tuning = {run_tuning, tuning_samples};
