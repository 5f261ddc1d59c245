/* `weft exec`, the library's symbols, and one stock program as a smoke test. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "mpi/job.h"

#define LIBUCP BUILD_DIR "/lib/weft/libucp.so.0"

static void need_a_plain_build(void) {
    if (*BUILD_SANITIZE)
        test_skip("other programs lack the sanitizer's runtime");
}

TEST(the_library_has_ucps_functions_and_needs_nothing_of_ucx) {
    need_a_plain_build();
    command_require("nm");
    assert_string_equal(command_ok("nm -D --defined-only " LIBUCP " | grep -c ' T ucp_'"), "120\n");
    assert_string_equal(
        command_ok("nm -D " LIBUCP
                   " | grep -E ' uc[smt]_| T [^u]' | grep -Ev ' T (ompi|weft_ucp)_' || true"),
        "");
}

TEST(printed_variables_serve_a_job_script_and_keep_the_users) {
    need_a_plain_build();
    const char *out = command_ok(
        "export OMPI_MCA_osc=sm LD_PRELOAD=libm.so.6; eval \"$(" WEFT " exec --print)\"; "
        "eval \"$(" WEFT " exec --print)\"; echo $OMPI_MCA_pml $OMPI_MCA_osc $LD_PRELOAD");
    assert_contains(out, "^ sm libm.so.6:");
    assert_null(strstr(strstr(out, "libucp.so.0") + 1, "libucp.so.0"));
}

TEST(nothing_is_set_that_takes_a_feature_away) {
    static const char *const unwanted[] = {"NOLOCAL", "coll_ucc", "I_MPI_FABRICS", "OMPI_MCA_spml"};
    need_a_plain_build();
    const char *ucx = command_ok(WEFT " exec --print");
    const char *ofi = command_ok(WEFT " exec --via ofi --print");
    for (size_t i = 0; i < COUNT_OF(unwanted); i++)
        assert_true(!strstr(ucx, unwanted[i]) && !strstr(ofi, unwanted[i]));
    assert_null(strstr(ucx, "NETMOD"));
    assert_string_equal(command_ok(WEFT " exec sh -c 'echo \"[$OMPI_MCA_pml]\"' --with-ft ulfm"),
                        "[]\n");
}

TEST(a_script_that_sets_the_provider_path_anew_keeps_the_provider_first) {
    need_a_plain_build();
    if (access(BUILD_DIR "/lib/weft/libweft-ofi-first.so", R_OK))
        test_skip("the libfabric provider was not built");
    assert_string_equal(
        command_ok(WEFT " exec sh -c 'FI_PROVIDER_PATH=/a:/b env printenv FI_PROVIDER_PATH'"),
        BUILD_DIR "/lib/libfabric:/a:/b\n");
    assert_string_equal(
        command_ok("FI_PROVIDER_PATH=@/a " WEFT " exec printenv FI_PROVIDER_PATH | cut -d: -f1"),
        "@" BUILD_DIR "/lib/libfabric\n");
}

TEST(the_users_file_of_mca_parameters_is_not_overridden) {
    need_a_plain_build();
    command_ok("mkdir .openmpi && printf '# osc = sm\\n  pml = ob1\\n' >.openmpi/mca-params.conf");
    const char *variables = command_ok(WEFT " exec --print");
    assert_null(strstr(variables, "OMPI_MCA_pml="));
    assert_contains(variables, "OMPI_MCA_osc=");
}

TEST(with_encryption_open_mpi_may_use_nothing_but_weft) {
    need_a_plain_build();
    const char *variables = command_ok("WEFT_ENCRYPT=on " WEFT " exec --print");
    assert_contains(variables, "OMPI_MCA_pml='ucx'");
    assert_contains(variables, "OMPI_MCA_osc='ucx,sm'");
}

TEST(a_program_with_address_sanitizer_starts) {
    need_a_plain_build();
    if (command_run("echo 'int main(void) { return 0; }' | " BUILD_COMPILER
                    " -fsanitize=address -x c - -o checked && ./checked")
            .status)
        test_skip("AddressSanitizer does not work here");
    command_ok(WEFT " exec ./checked");
    command_ok(WEFT " exec sh -c 'ASAN_OPTIONS=detect_leaks=0 ./checked'");
}

TEST(it_passes_the_status_on_and_says_if_weft_was_not_used) {
    need_a_plain_build();
    struct command run = command_run(WEFT " exec sh -c 'exit 7'");
    assert_int_equal(run.status, 7);
    assert_contains(run.err, "no process on this host used Weft");
    assert_int_equal(command_run(WEFT " exec ./missing").status, 127);
    assert_int_equal(command_run(WEFT " exec").status, 2);
    assert_int_equal(command_run(WEFT " exec --via pigeon true").status, 2);
}

static const char *const smoke[] = {"openmpi4-shm"};

TEST_EACH(an_mpi_program_runs_with_one_notice_of_ignored_settings, smoke) {
    struct job job = job_prepare(2);
    job_build(&job, "p2p");
    struct command run = command_run("UCX_RNDV_THRESH=1 " WEFT " exec %s ./p2p", job.launcher);
    assert_string_equal(run.out, "passed\n");
    assert_string_equal(
        run.err,
        "weft (libucp): these settings are UCX's, and Weft ignores them: UCX_RNDV_THRESH\n");
}
