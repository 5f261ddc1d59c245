/* The front end for MPI's collectives, on Debian's MPIs and one host. */
#include "frontend/mpi/checks.h"

static const char *const mpis[] = {"openmpi4-shm", "mpich4-shm"};
static const char *const open_mpi[] = {"openmpi4-shm"};

TEST_EACH(results_are_those_of_the_mpi, mpis) {
    check_against_the_mpi(3, 1, 300);
}

TEST_EACH(progress_lives_and_threads_are_right, mpis) {
    check_cases(3, "semantics persistent threads newer");
}

TEST_EACH(errors_go_to_the_communicators_handler, mpis) {
    check_errors();
}

TEST_EACH(profilers_and_plugins_reach_weft, open_mpi) {
    check_profilers_and_plugins();
}

TEST(a_library_that_is_no_known_mpi_keeps_its_calls) {
    if (*BUILD_SANITIZE)
        test_skip("the program lacks the sanitizer's runtime");
    command_ok("echo 'int MPI_Barrier(int comm) { return comm + 1; }' >serial.c && "
               "echo 'int MPI_Barrier(int); int main(void) { return MPI_Barrier(41); }' >main.c");
    command_ok(BUILD_COMPILER " -shared -fPIC -o serial.so serial.c && " BUILD_COMPILER
                              " main.c $PWD/serial.so");
    struct command run = command_run("LD_PRELOAD=" BUILD_DIR "/lib/weft/libweft-mpi.so ./a.out");
    assert_string_equal(run.err, "");
    assert_int_equal(run.status, 42);
}
