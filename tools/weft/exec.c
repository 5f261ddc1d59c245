/* `weft exec`: runs a program that was built for UCX or libfabric on Weft's front ends, by setting
 * variables. They state preferences and never demand a component, so that a program keeps all that
 * its stock stack can do. */
#include <dlfcn.h>
#include <errno.h>
#include <getopt.h>
#include <glob.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/wait.h>

#include "frontend/forwarded.h"
#include "frontend/used.h"
#include "tool.h"

static const char usage[] =
    "Usage: weft exec [--via WAY] [--trace FILE] COMMAND [ARGUMENTS...]\n"
    "       weft exec [--via WAY] [--trace FILE] --print\n\n"
    "Runs an unchanged program on Weft, as in: weft exec mpirun -n 4 ./app\n\n"
    "  --via WAY     the interface that an MPI is to use: ucx (the default) or ofi\n"
    "  --trace FILE  record every rank's operations, for ui.perfetto.dev\n"
    "  --print       print the variables for a job script, and run nothing\n";

enum { VARIABLES_MAX = 40 };

/* What has been put in the environment, in order. */
static const char *names_set[VARIABLES_MAX];
static size_t count_set;
/* The words to run, ending with NULL. */
static char **command;

/* ---- Variables ---- */

static PRINTF_LIKE(1, 2) __attribute__((returns_nonnull)) char *text_of(const char *format, ...) {
    char *text;
    va_list args;
    va_start(args, format);
    if (vasprintf(&text, format, args) < 0)
        die("out of memory");
    va_end(args);
    return text;
}

static void set(const char *name, const char *value) {
    if (setenv(name, value, 1))
        die("out of memory");
    for (size_t i = 0; i < count_set; i++)
        if (!strcmp(names_set[i], name))
            return;
    names_set[count_set++] = name;
}

/* The place of the word that follows this one in the command, or NULL. */
static char **word_after(const char *word) {
    for (char **at = command; *at && at[1]; at++)
        if (!strcmp(*at, word))
            return at + 1;
    return NULL;
}

static bool in_users_mca_file(const char *parameter) {
    char *path = text_of("%s/.openmpi/mca-params.conf", getenv("HOME") ? getenv("HOME") : "");
    FILE *file = fopen(path, "re");
    free(path);
    if (!file)
        return false;
    char line[1024];
    char name[128];
    bool found = false;
    while (!found && fgets(line, sizeof line, file))
        found = sscanf(line, " %127[^ \t=]", name) == 1 && !strcmp(name, parameter);
    (void)fclose(file);
    return found;
}

/* Open MPI's parameters also come from a file of the user's, which a variable would override. */
static bool user_has_set(const char *name) {
    static const char prefix[] = "OMPI_MCA_";
    return getenv(name) ||
           (!strncmp(name, prefix, strlen(prefix)) && in_users_mca_file(name + strlen(prefix)));
}

static void suggest(const char *name, const char *value) {
    if (!user_has_set(name))
        set(name, value);
}

static void extend(const char *name, const char *separator, const char *item) {
    const char *before = getenv(name);
    char *list = before && *before ? text_of("%s%s%s", before, separator, item) : NULL;
    set(name, list ? list : item);
    free(list);
}

/* ---- The ways ---- */

/* The path of a file in the folder of libweft, or NULL if it was not built. */
static char *library(const char *name) {
    Dl_info info;
    char folder[PATH_MAX];
    if (!dladdr(weft_version(), &info) || !realpath(info.dli_fname, folder))
        die("cannot find the folder of libweft");
    *strrchr(folder, '/') = 0;
    char *path = text_of("%s/%s", folder, name);
    if (!access(path, R_OK))
        return path;
    free(path);
    return NULL;
}

/* False if it was not built. */
static bool preload(const char *name) {
    char *path = library(name);
    if (!path)
        return false;
    if (strpbrk(path, " :"))
        die("LD_PRELOAD cannot hold %s, because of a space or a colon; install Weft elsewhere",
            path);
    const char *before = getenv("LD_PRELOAD");
    if (!before || !strstr(before, path))
        extend("LD_PRELOAD", ":", path);
    free(path);
    /* AddressSanitizer refuses to start behind a preloaded library. Ours replace nothing of its. */
    const char *options = getenv("ASAN_OPTIONS");
    if (!options || !strstr(options, "verify_asan_link_order"))
        extend("ASAN_OPTIONS", ":", "verify_asan_link_order=0");
    return true;
}

/* False if the provider was not built. */
static bool offer_provider(void) {
    char *folder = library("libfabric/libweft-fi.so");
    if (!folder)
        return false;
    *strrchr(folder, '/') = 0;
    const char *known = getenv("FI_PROVIDER_PATH");
    if (!known || !strstr(known, folder))
        extend("FI_PROVIDER_PATH", ":", folder);
    free(folder);
    return preload("weft/libweft-ofi-first.so");
}

static void note_encryption(void *encrypts, const weft_fact *fact) {
    if (fact->kind == WEFT_FACT_SETTING && !strcmp(fact->name, "WEFT_ENCRYPT"))
        *(bool *)encrypts = !strcmp(fact->value, "on");
}

/* What does not pass through Weft is not encrypted, so then no other component will do. */
static bool encrypts(void) {
    weft_context *context;
    bool found = false;
    if ((getenv("WEFT_ENCRYPT") || getenv("WEFT_CONFIG")) &&
        weft_context_open(NULL, &context) == WEFT_OK) {
        (void)!weft_context_describe(context, note_encryption, &found);
        weft_context_close(context);
    }
    return found;
}

/* Open MPI's fault tolerance chooses its components in a file, which variables would override. */
static bool wants_fault_tolerance(void) {
    char **mode = word_after("--with-ft");
    return (mode && strcmp(*mode, "no") != 0) || word_after("mpi_ft_enable") ||
           user_has_set("OMPI_MCA_mpi_ft_enable");
}

/* A list of components that begins with ^ names those to leave out. It replaces the system's list,
 * which on Debian leaves out ucx and ofi. Open MPI aborts if it lacks one that a list asks for.
 *
 * Open MPI would take btl/ofi for windows once it finds our provider, and on that it makes no
 * progress in a flush: a rank that polls a window would receive no message. */
#define BTLS_FOR_WINDOWS "^ofi,uct,openib"

static void via_ofi(void) {
    if (!offer_provider())
        die("the libfabric provider was left out of this build; `make` says what it needs");
    suggest("MPIR_CVAR_CH4_NETMOD", "ofi");
    bool encrypted = encrypts();
    if (!encrypted && wants_fault_tolerance())
        return;
    suggest("OMPI_MCA_pml", encrypted ? "cm" : "^ucx");
    suggest("OMPI_MCA_mtl", "^");
    suggest("OMPI_MCA_mtl_ofi_priority", "100");
    suggest("OMPI_MCA_mtl_ofi_provider_include", "weft");
    suggest("OMPI_MCA_osc", "^ucx");
    suggest("OMPI_MCA_btl", encrypted ? "ofi,self" : BTLS_FOR_WINDOWS);
    suggest("OMPI_MCA_osc_rdma_btls", "ofi");
    suggest("OMPI_MCA_btl_ofi_provider_include", "weft");
}

/* Open MPI's coll/ucc is wrong for some legal programs whichever UCC it calls: see docs/mpi.md. So
 * it stays off until the user names it. */
static void offer_ucc(void) {
    if (!preload("weft/libucc.so.1") ||
        !(user_has_set("OMPI_MCA_coll_ucc_enable") || user_has_set("OMPI_MCA_coll_ucc_cts") ||
          word_after("coll_ucc_enable") || word_after("coll_ucc_cts")))
        return;
    suggest("OMPI_MCA_coll_ucc_enable", "1");
    suggest("OMPI_MCA_coll_ucc_priority", "100");
    /* In the other collectives ranks may give different datatypes, and then only some call UCC.
     * Open MPI ignores the failure of a nonblocking one. */
    suggest("OMPI_MCA_coll_ucc_cts",
            "barrier,allreduce,reduce,reduce_scatter,reduce_scatter_block");
}

/* There Open MPI takes UCX of its own accord. */
static bool has_mellanox_device(void) {
    glob_t devices;
    bool found = !glob("/sys/class/infiniband/mlx*", GLOB_NOSORT, NULL, &devices);
    globfree(&devices);
    return found;
}

/* Whichever network module MPICH was built with finds Weft. */
static void via_ucx(void) {
    if (!preload("weft/libucp.so.0"))
        die("libucp was left out of this build; `make` says what it needs");
    offer_provider();
    offer_ucc();
    /* Otherwise MPICH 5 receives a derived type into a buffer of the message's size. */
    suggest("MPIR_CVAR_UCX_DT_RECV", "1");
    bool encrypted = encrypts();
    if (!encrypted && wants_fault_tolerance())
        return;
    suggest("OMPI_MCA_pml", encrypted ? "ucx" : "^");
    suggest("OMPI_MCA_osc", encrypted ? "ucx,sm" : "^");
    /* Otherwise Open MPI takes UCX only on InfiniBand. */
    suggest("OMPI_MCA_pml_ucx_tls", "any");
    suggest("OMPI_MCA_pml_ucx_devices", "any");
    /* osc/ucx can do less than osc/rdma, so it comes after that, and before osc/pt2pt. */
    if (!encrypted && !has_mellanox_device()) {
        suggest("OMPI_MCA_osc_ucx_priority", "15");
        suggest("OMPI_MCA_btl", BTLS_FOR_WINDOWS);
    }
}

static const struct way {
    const char *name;
    void (*prepare)(void);
    const char *library; /* for the user */
} ways[] = {
    {"ucx", via_ucx, "libucp or libfabric"},
    {"ofi", via_ofi, "libfabric"},
};

/* Open MPI 5 takes a list of patterns. For version 4, see src/frontend/preload/forward.c. */
static void have_open_mpi_forward(void) {
    static const char name[] = "PMIX_MCA_pmdl_ompi_include_envars";
    const char *before = getenv(name);
    if (!before)
        set(name, "OMPI_*,OPAL_*");
    if (!before || !strstr(before, FORWARDED_VARIABLES))
        extend(name, ",", FORWARDED_VARIABLES);
}

static void print_variables(void) {
    for (size_t i = 0; i < count_set; i++) {
        printf("export %s='", names_set[i]);
        for (const char *at = getenv(names_set[i]); at && *at; at++)
            if (*at == '\'')
                (void)fputs("'\\''", stdout);
            else
                putchar(*at);
        puts("'");
    }
}

/* ---- Running, and seeing whether Weft was used ---- */

/* -1 where there are no such sockets, and then nothing is checked. */
static int listen_for_use(void) {
    uint64_t random = 0;
    char name[40];
    struct sockaddr_un address;
    (void)!getrandom(&random, sizeof random, 0);
    (void)snprintf(name, sizeof name, "weft-exec-%016llx", (unsigned long long)random);
    socklen_t length = used_address(name, &address);
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd >= 0 && !bind(fd, (struct sockaddr *)&address, length) &&
        !setenv(USED_VARIABLE, name, 1))
        return fd;
    if (fd >= 0)
        close(fd);
    return -1;
}

/* Signals from a terminal reach the command by themselves, and a second SIGINT makes mpirun give up
 * its cleaning. So only those that a process sent are passed on. */
static int wait_for(pid_t child, const sigset_t *signals) {
    for (;;) {
        siginfo_t info;
        int status;
        int signal = sigwaitinfo(signals, &info);
        if (signal == SIGCHLD && waitpid(child, &status, WNOHANG) == child)
            return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
        if (signal > 0 && signal != SIGCHLD && info.si_code != SI_KERNEL)
            kill(child, signal);
    }
}

static int run(const struct way *way) {
    static const int passed[] = {SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2};
    int reports = listen_for_use();
    sigset_t signals;
    sigset_t before;
    sigemptyset(&signals);
    for (size_t i = 0; i < COUNT_OF(passed); i++)
        sigaddset(&signals, passed[i]);
    (void)signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &signals, &before);
    pid_t child = fork();
    if (child < 0)
        die("cannot start %s: %m", *command);
    if (!child) {
        prctl(PR_SET_PDEATHSIG, SIGTERM);
        sigprocmask(SIG_SETMASK, &before, NULL);
        execvp(*command, command);
        int status = errno == ENOENT ? 127 : 126;
        complain("cannot start %s: %m", *command);
        _exit(status);
    }
    int status = wait_for(child, &signals);
    char byte;
    if (reports >= 0 && status != 126 && status != 127 && recv(reports, &byte, 1, 0) < 0)
        complain("no process on this host used Weft. Does the program load %s, and may its MPI "
                 "choose that? For ranks on other hosts, WEFT_LOG=info shows their connections",
                 way->library);
    return status;
}

int exec_main(int argc, char **argv) {
    static const struct option options[] = {{"via", required_argument, NULL, 'v'},
                                            {"print", no_argument, NULL, 'p'},
                                            {"trace", required_argument, NULL, 'T'},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
    const char *via = ways[0].name;
    const char *trace = NULL;
    bool print = false;
    for (int option; (option = next_option(argc, argv, "+:h", options)) != -1;) {
        if (option == 'h') {
            (void)fputs(usage, stdout);
            return 0;
        }
        print |= option == 'p';
        via = option == 'v' ? optarg : via;
        trace = option == 'T' ? optarg : trace;
    }
    const struct way *way = ways;
    while (strcmp(way->name, via) != 0)
        if (++way == ways + COUNT_OF(ways))
            die_of_usage("there is no way \"%s\"", via);
    if (print == (optind < argc))
        die_of_usage(print ? "--print takes no command" : "give a command, or --print");
    command = argv + optind;
    if (trace) {
        set_trace(trace);
        set("WEFT_TRACE", getenv("WEFT_TRACE"));
    }
    way->prepare();
    preload("weft/libweft-mpi.so"); /* it chooses the build for each process's MPI */
    preload("weft/libweft-preload.so");
    have_open_mpi_forward();
    if (!print)
        return run(way);
    print_variables();
    return 0;
}
