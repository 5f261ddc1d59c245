/* `weft run`, and the front of every job that the tool launches: see launch.h. */
#include <errno.h>
#include <fcntl.h>
#include <getopt.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <unistd.h>

#include "launch.h"
#include "relay.h"

static const char help[] =
    "Usage: weft run -n RANKS [OPTIONS] PROGRAM [ARGUMENTS...]\n"
    "\n"
    "Starts RANKS copies of PROGRAM on this host, which find each other by weft_join().\n"
    "Output is passed on by whole lines, signals go to every rank, and input goes to rank 0.\n"
    "When a rank fails, the others are ended and its status is returned.\n"
    "\n"
    "  -n, --ranks RANKS  how many to start\n"
    "  -k, --keep-going   let the others run on when a rank fails\n"
    "      --restart TIMES\n"
    "                     start a rank that fails again, so many times in all; the others\n"
    "                     admit it by weft_rejoin(), and its failure then does not count\n"
    "      --no-bind      do not divide the processors among the ranks\n"
    "      --trace FILE   record all ranks' operations there, for ui.perfetto.dev\n";

static const int forwarded[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};

static int to_keeper = -1;
static pid_t keeper;
static volatile sig_atomic_t asked_to_end;

static void set_variable(const char *name, const char *value) {
    if (setenv(name, value, 1))
        die("cannot set %s: %m", name);
}

/* Returns a socket that is bound but never listens. It keeps the port from other programs, and
 * SO_REUSEADDR lets rank 0 bind it too. */
static int reserve_port(struct sockaddr *address, socklen_t size) {
    int fd = socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -1;
    /* The option comes after the bind, which then picks a port that nobody shares. */
    if (!bind(fd, address, size) && !getsockname(fd, address, &size) &&
        !setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)))
        return fd;
    close(fd);
    return -1;
}

static int set_meeting_point(void) {
    struct sockaddr_in v4 = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr_in6 v6 = {.sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT};
    char meet[32];
    int fd = reserve_port((struct sockaddr *)&v4, sizeof v4);
    (void)snprintf(meet, sizeof meet, "127.0.0.1:%u", ntohs(v4.sin_port));
    if (fd < 0) {
        fd = reserve_port((struct sockaddr *)&v6, sizeof v6);
        (void)snprintf(meet, sizeof meet, "[::1]:%u", ntohs(v6.sin6_port));
    }
    if (fd < 0)
        die("cannot get a port on 127.0.0.1 or ::1 (%m); is the loopback interface up?");
    set_variable("WEFT_MEET", meet);
    set_variable("_WEFT_RUN", meet); /* tells these ranks' variables from ones set by hand */
    return fd;
}

static bool key_is_set(void) {
    const char *key = getenv("WEFT_KEY");
    bool found = key && *key;
    if (!found && getenv("WEFT_CONFIG")) {
        weft_context *context;
        must(weft_context_open(NULL, &context));
        found = setting_is_set(context, "WEFT_KEY");
        weft_context_close(context);
    }
    return found;
}

static void set_fresh_key(void) {
    uint8_t bytes[24];
    char text[2 * sizeof bytes + 1];
    if (getrandom(bytes, sizeof bytes, 0) != sizeof bytes)
        die("cannot make a key (%m); set WEFT_KEY");
    for (size_t i = 0; i < sizeof bytes; i++)
        (void)snprintf(&text[2 * i], 3, "%02x", bytes[i]);
    set_variable("WEFT_KEY", text);
}

static void forward(int number, siginfo_t *info, void *context) {
    (void)context;
    if (number == SIGCHLD || number == SIGPIPE)
        return; /* caught only so that a write returns */
    int saved = errno;
    /* A hang-up may come to the session's leader alone, but keys reach the whole group. */
    bool typed = info->si_code == SI_KERNEL && number != SIGHUP;
    uint8_t byte = (uint8_t)(number | (typed ? SIGNAL_FROM_TERMINAL : 0));
    if (signal_asks_to_end(number))
        asked_to_end = number;
    while (write(to_keeper, &byte, 1) < 0 && errno == EINTR)
        continue;
    errno = saved;
}

/* What was ignored, as under nohup, stays ignored. */
static void catch_signal(int number) {
    struct sigaction before;
    if (!sigaction(number, NULL, &before) && before.sa_handler != SIG_IGN)
        sigaction(number, &(struct sigaction){.sa_sigaction = forward, .sa_flags = SA_SIGINFO},
                  NULL);
}

/* A reader that has stalled must not keep us from ending when we are told to. */
static int ended_on_request(void) {
    siginfo_t info = {0};
    return asked_to_end && !waitid(P_PID, (id_t)keeper, &info, WEXITED | WNOHANG | WNOWAIT) &&
           info.si_pid;
}

void make_pipe(int *reader, int *writer) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC))
        die("cannot make the ranks' pipes (%m); use fewer ranks or raise `ulimit -n`");
    *reader = ends[0];
    *writer = ends[1];
}

void close_all(const int *fds, int count) {
    for (int i = 0; i < count; i++)
        close(fds[i]);
}

/* A group takes half of the descriptors at most, with both ends of two pipes for each rank. The
 * other half is for the pipes of the relays. */
static int choose_group_size(int ranks) {
    enum { OTHER_FILES = 48 };
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    rlim_t room = files.rlim_cur > OTHER_FILES + 8 ? files.rlim_cur - OTHER_FILES : 8;
    return 4 * (rlim_t)ranks <= room ? ranks : (int)(room / 8);
}

/* Returns the pipes to read: two for each rank of the first group and for each relay, and then the
 * keeper's. */
static int *start_keeper(const struct job *job, int *pipes) {
    struct keeper_links links = {0};
    getrlimit(RLIMIT_NOFILE, &links.files);
    (void)setrlimit(RLIMIT_NOFILE, &(struct rlimit){links.files.rlim_max, links.files.rlim_max});
    links.group_size = choose_group_size(job->ranks);
    int count = *pipes = 2 * (links.group_size + group_count(job, &links) - 1) + 1;
    int *readers = allocate((size_t)count, sizeof *readers);
    int *writers = allocate((size_t)count, sizeof *writers);
    links.outputs = writers;
    make_pipe(&links.signals, &to_keeper);
    for (int i = 0; i < count; i++)
        make_pipe(&readers[i], &writers[i]);

    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &links.mask);
    (void)signal(SIGCHLD, SIG_DFL);
    keeper = fork();
    if (keeper < 0)
        die("cannot start a process: %m");
    if (!keeper) {
        close(to_keeper);
        close_all(readers, count);
        dup2(writers[count - 1], STDERR_FILENO);
        keeper_main(job, &links);
    }
    close(links.signals);
    close_all(writers, count);
    free(writers);
    for (size_t i = 0; i < COUNT_OF(forwarded); i++)
        catch_signal(forwarded[i]);
    catch_signal(SIGCHLD);
    catch_signal(SIGPIPE);
    sigprocmask(SIG_SETMASK, &links.mask, NULL);
    return readers;
}

/* Otherwise a pipe or the trace could get the number of a standard stream. */
static void open_standard_streams(void) {
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0)
            die("cannot open /dev/null: %m");
}

int launch(const struct job *job) {
    char size[16];
    open_standard_streams();
    if (!key_is_set())
        set_fresh_key();
    (void)snprintf(size, sizeof size, "%d", job->ranks);
    set_variable("WEFT_SIZE", size);
    unsetenv("WEFT_RESTARTS"); /* those of a job around this one */
    unsetenv("_WEFT_KEEPER");
    int reservation = set_meeting_point();

    int count;
    int *readers = start_keeper(job, &count);
    int lost = relay(readers, count, ended_on_request);
    free(readers);

    int how = 0;
    while (waitpid(keeper, &how, 0) < 0 && errno == EINTR)
        continue;
    close(reservation);
    if (WIFSIGNALED(how))
        die("the ranks' parent was killed by signal %d, and they with it", WTERMSIG(how));
    if (lost)
        complain("cannot write the ranks' output: %s", strerror(lost));
    /* A shell goes on with its script unless its child dies of the interrupt itself. */
    if (asked_to_end == SIGINT && WEXITSTATUS(how) == 128 + SIGINT) {
        (void)signal(SIGINT, SIG_DFL);
        (void)raise(SIGINT);
    }
    return WEXITSTATUS(how) ? WEXITSTATUS(how) : lost != 0;
}

/* Ranks may change their folder. One that records nothing must not leave an earlier trace. The lock
 * that we keep tells a process that comes after others have ended that their events are its job's.
 */
void set_trace(const char *path) {
    open_standard_streams();
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666);
    struct flock alive = {.l_type = F_RDLCK, .l_len = 1};
    bool ready = fd >= 0 && !ftruncate(fd, 0) && !fcntl(fd, F_OFD_SETLK, &alive);
    char *whole = ready ? realpath(path, NULL) : NULL;
    if (!whole)
        die("cannot write the trace %s: %m", path);
    set_variable("WEFT_TRACE", whole);
    free(whole);
}

static int parse_restarts(const char *text) {
    char *end;
    long times = strtol(text, &end, 10);
    if (end == text || *end || times < 0 || times > INT32_MAX)
        die_of_usage("--restart takes a number of times, as in `--restart 3`, not \"%s\"", text);
    return (int)times;
}

int run_main(int argc, char **argv) {
    static const struct option options[] = {{"ranks", required_argument, NULL, 'n'},
                                            {"keep-going", no_argument, NULL, 'k'},
                                            {"no-bind", no_argument, NULL, 'B'},
                                            {"trace", required_argument, NULL, 'T'},
                                            {"restart", required_argument, NULL, 'R'},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
    struct job job = {.binding = BIND_SHARE};
    const char *trace = NULL;
    for (int option; (option = next_option(argc, argv, "+:n:kh", options)) != -1;) {
        if (option == 'h')
            return fputs(help, stdout) < 0;
        if (option == 'n')
            job.ranks = parse_ranks(optarg);
        if (option == 'k')
            job.keep_going = true;
        if (option == 'R')
            job.restarts = parse_restarts(optarg);
        if (option == 'B')
            job.binding = BIND_NONE;
        if (option == 'T')
            trace = optarg;
    }
    if (!job.ranks)
        die_of_usage("give the number of ranks, as in `weft run -n 4 PROGRAM`");
    if (optind == argc)
        die_of_usage("give a program, as in `weft run -n %d PROGRAM`", job.ranks);
    job.argv = &argv[optind];
    if (trace)
        set_trace(trace);
    return launch(&job);
}
