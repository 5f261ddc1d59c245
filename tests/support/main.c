/* The main() of every suite. It hands the tests to cmocka, and runs each in a child process that
 * it watches and cleans up after. */
#include <dirent.h>
#include <fnmatch.h>
#include <ftw.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/runner.h"

enum { MOST_TESTS = 2048, DEFAULT_SECONDS = 60 };

struct test {
    char name[160];
    void (*body)(void);
    const char *variant;
};

static struct test tests[MOST_TESTS];
static size_t test_count;

void test_add(const char *name, void (*body)(void), const char *variant) {
    const char *network = getenv("TEST_NETWORK");
    if (network && (!variant || strncmp(variant, "tcp", 3) != 0 || strstr(name, "socket") ||
                    strstr(name, "kernel") || strstr(variant, "encrypted")))
        return;
    if (network)
        variant = test_format("%s%s", network, variant + 3);
    if (test_count == MOST_TESTS)
        test_fail("a suite holds at most %d tests", MOST_TESTS);
    struct test *test = &tests[test_count++];
    *test = (struct test){.body = body, .variant = variant};
    snprintf(test->name, sizeof test->name, "%s%s%s", name, variant ? "/" : "",
             variant ? variant : "");
}

static void make_environment_private(const char *folder) {
    for (char **entry = environ; *entry;) {
        if (strncmp(*entry, "WEFT_", 5) != 0 || strncmp(*entry, "WEFT_LOG=", 9) == 0) {
            entry++;
            continue;
        }
        char *name = strndup(*entry, strcspn(*entry, "="));
        unsetenv(name);
        free(name);
        entry = environ;
    }
    const char *provider = getenv("TEST_PROVIDER");
    if (provider)
        setenv("WEFT_FABRIC_PROVIDER", provider, 1);
    if (getenv("TEST_ZERO_COPY"))
        setenv("WEFT_ZERO_COPY", "on", 1);
    const char *names[] = {"HOME",          "TMPDIR",         "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR",
                           "XDG_DATA_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        setenv(names[i], folder, 1);
    assert_int_equal(chdir(folder), 0);
}

static _Noreturn void run_body(const struct test *test, const sigset_t *mask) {
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    sigprocmask(SIG_SETMASK, mask, NULL);
    /* A failed check must end this process, and not jump back into its copy of cmocka's loop. */
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    make_environment_private(test_current_folder);
    test->body();
    exit(0);
}

/* Returns 0 once the child has ended, -1 at the deadline, or the signal that asks us to stop. */
static int watch(pid_t child, const sigset_t *signals, int *status) {
    while (now_seconds() < test_verdict->deadline) {
        int got = sigtimedwait(signals, NULL, &(struct timespec){.tv_nsec = 200000000});
        if (got > 0 && got != SIGCHLD)
            return got;
        for (pid_t ended; (ended = waitpid(-1, status, WNOHANG)) > 0;)
            if (ended == child)
                return 0;
    }
    return -1;
}

static pid_t parent_of(const char *pid) {
    char text[512];
    snprintf(text, sizeof text, "/proc/%s/stat", pid);
    FILE *file = fopen(text, "re");
    if (!file)
        return 0;
    /* The name in brackets is followed by a letter for the state, then by the parent. */
    const char *name_end = fgets(text, sizeof text, file) ? strrchr(text, ')') : NULL;
    fclose(file);
    return name_end ? (pid_t)strtol(name_end + 4, NULL, 10) : 0;
}

/* This process adopts orphans, so even those that left the test's group become its children. */
static void end_descendants(pid_t group) {
    kill(-group, SIGKILL);
    for (pid_t ended; (ended = waitpid(-1, NULL, WNOHANG)) >= 0;) {
        DIR *all = ended == 0 ? opendir("/proc") : NULL;
        if (!all)
            continue;
        for (struct dirent *entry; (entry = readdir(all));) {
            pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
            if (pid > 0 && parent_of(entry->d_name) == getpid())
                kill(pid, SIGKILL);
        }
        closedir(all);
        sleep_ms(1);
    }
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *place) {
    (void)info, (void)kind, (void)place;
    remove(path);
    return 0;
}

/* The handlers from before cmocka's, so that a sanitizer can report a crash. */
static const int crash_signals[] = {SIGFPE, SIGILL, SIGSEGV, SIGBUS, SIGSYS};
static struct sigaction crash_actions[COUNT_OF(crash_signals)];

static void run_in_child(void **state) {
    const struct test *test = *state;
    static char folder[32];
    snprintf(folder, sizeof folder, "/tmp/weft-test-XXXXXX");
    test_current_folder = mkdtemp(folder);
    assert_non_null(test_current_folder);
    test_current_variant = test->variant;
    test_allow_seconds(DEFAULT_SECONDS);

    sigset_t signals, before;
    sigemptyset(&signals);
    const int watched[] = {SIGCHLD, SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < COUNT_OF(watched); i++)
        sigaddset(&signals, watched[i]);
    sigprocmask(SIG_BLOCK, &signals, &before);
    for (size_t i = 0; i < COUNT_OF(crash_signals); i++)
        sigaction(crash_signals[i], &crash_actions[i], NULL);
    fflush(NULL);
    pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0)
        run_body(test, &before);

    int status = 0, stop = watch(child, &signals, &status);
    end_descendants(child);
    nftw(folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
    sigprocmask(SIG_SETMASK, &before, NULL);
    if (stop > 0)
        exit(128 + stop);
    if (stop == 0 && WIFEXITED(status) && WEXITSTATUS(status) == EXIT_SKIPPED) {
        print_message("[  REASON  ] %s: %s\n", test->name, test_verdict->skip_reason);
        skip();
    }
    if (stop < 0 || status != 0) {
        print_error("\n%s %s, with TEST_SEED=%" PRIu64 "\n", test->name,
                    stop < 0 ? "ran out of time" : describe_wait_status(status), test_seed());
        fail();
    }
}

int main(int argc, char **argv) {
    static struct CMUnitTest chosen[MOST_TESTS];
    size_t count = 0;
    for (size_t i = 0; i < test_count; i++)
        if (argc < 2 || fnmatch(argv[1], tests[i].name, 0) == 0)
            chosen[count++] = (struct CMUnitTest){
                .name = tests[i].name, .test_func = run_in_child, .initial_state = &tests[i]};
    if (count == 0)
        return fprintf(stderr, "%s: no such test\n", argv[0]), 2;

    for (size_t i = 0; i < COUNT_OF(crash_signals); i++)
        sigaction(crash_signals[i], NULL, &crash_actions[i]);
    unsetenv("CMOCKA_TEST_ABORT");
    setvbuf(stdout, NULL, _IOLBF, 0);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    test_verdict = test_alloc_shared(sizeof *test_verdict);
    return _cmocka_run_group_tests(argv[0], chosen, count, NULL, NULL) != 0;
}
