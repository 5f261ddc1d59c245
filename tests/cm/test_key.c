/* The job's key, and the user's key file. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cm/noise.h"
#include "support/command.h"
#include "support/isolate.h"
#include "support/ranks.h"

#define KEY_FILE "\"$XDG_CONFIG_HOME/weft/key\""

static void assert_refused(weft_status status, const char *part) {
    uint8_t key[NOISE_KEY];
    assert_status(job_key_load(NULL, key), status);
    assert_contains(weft_last_error(), part);
    assert_contains(weft_last_error(), "/weft/key");
}

static void load_at_once(int rank, void *arg) {
    (void)arg;
    uint8_t keys[RANKS_MOST][NOISE_KEY];
    uint8_t key[NOISE_KEY];
    ranks_meet();
    assert_ok(job_key_load(NULL, key));
    ranks_share(key, sizeof key, keys);
    assert_memory_equal(keys[rank], keys[0], NOISE_KEY);
}

static const char *const file_systems[] = {"with_links", "without_links"};

TEST_EACH(ranks_that_start_together_make_one_private_file, file_systems) {
    if (strcmp(test_variant(), "without_links") == 0) {
        deny_system_call(SYS_linkat, EPERM);
#ifdef SYS_link
        deny_system_call(SYS_link, EPERM);
#endif
    }
    ranks_run(12, load_at_once, NULL);
    assert_string_equal(command_ok("cd \"$XDG_CONFIG_HOME\" && stat -c '%%n %%a' weft weft/*"),
                        "weft 700\nweft/key 600\n");
}

TEST(the_files_line_serves_as_weft_key) {
    uint8_t from_file[NOISE_KEY];
    uint8_t from_text[NOISE_KEY];
    assert_ok(job_key_load(NULL, from_file));
    assert_ok(job_key_load(command_ok("printf %%s $(cat " KEY_FILE ")"), from_text));
    assert_memory_equal(from_file, from_text, NOISE_KEY);
    command_ok("rm " KEY_FILE);
    assert_ok(job_key_load(NULL, from_file));
    assert_memory_not_equal(from_file, from_text, NOISE_KEY);
}

TEST(a_given_key_touches_no_file) {
    uint8_t keys[2][NOISE_KEY];
    assert_ok(job_key_load("sixteen characters", keys[0]));
    assert_ok(job_key_load("sixteen characterS", keys[1]));
    assert_memory_not_equal(keys[0], keys[1], NOISE_KEY);
    command_ok("test ! -e \"$XDG_CONFIG_HOME/weft\"");
}

TEST(a_relative_config_folder_gives_way_to_the_home) {
    uint8_t key[NOISE_KEY];
    setenv("XDG_CONFIG_HOME", "relative", 1);
    assert_ok(job_key_load(NULL, key));
    command_ok("test -f \"$HOME/.config/weft/key\"");
}

TEST(an_unusable_home_is_explained) {
    unsetenv("XDG_CONFIG_HOME");
    setenv("HOME", test_format("%s/missing", test_folder()), 1);
    assert_refused(WEFT_ERR_SYSTEM, "set WEFT_KEY");
    command_ok("touch \"$HOME\"");
    assert_refused(WEFT_ERR_SYSTEM, "set WEFT_KEY");
}

TEST(a_bad_file_is_explained_and_left_alone) {
    uint8_t key[NOISE_KEY];
    assert_ok(job_key_load(NULL, key));
    command_ok("chmod 640 " KEY_FILE);
    assert_refused(WEFT_ERR_DENIED, "chmod 600");
    command_ok("chmod 600 " KEY_FILE " && echo more >>" KEY_FILE);
    assert_refused(WEFT_ERR_INVALID, "damaged");
    command_ok("truncate -s 40 " KEY_FILE);
    assert_refused(WEFT_ERR_INVALID, "damaged");
    command_ok(": >" KEY_FILE);
    assert_refused(WEFT_ERR_INVALID, "damaged");
    command_ok("echo weft-key-2-new >" KEY_FILE);
    assert_refused(WEFT_ERR_VERSION, "has version 2 and this Weft reads version 1");
    command_ok("rm " KEY_FILE " && mkfifo " KEY_FILE);
    assert_refused(WEFT_ERR_INVALID, "not a plain file");
}

TEST(another_users_file_is_refused) {
    uint8_t key[NOISE_KEY];
    assert_ok(job_key_load(NULL, key));
    if (command_run("chown %u " KEY_FILE, geteuid() + 1).status != 0)
        test_skip("only root can give a file away");
    assert_refused(WEFT_ERR_DENIED, "another user");
}
