/* Which process Weft names with PR_SET_PTRACER. slow_yama.c shows what the kernel makes of it. */
#include <stdlib.h>
#include <string.h>

#include "support/command.h"
#include "support/isolate.h"

#define RUN "'" BUILD_DIR "/bin/weft' run -n 2 "
#define PROGRAM "'" BUILD_DIR "/tests/transport/shm/programs/large_message'"
#define BY_HAND                                                                                    \
    "export WEFT_SIZE=2 WEFT_MEET=127.0.0.1:7000; WEFT_RANK=1 " PROGRAM " & WEFT_RANK=0 " PROGRAM  \
    "; wait"

static void assert_names_nobody(const char *out) {
    assert_contains(out, "the data is right");
    assert_null(strstr(out, "ptracer"));
}

TEST(a_rank_names_its_launcher_and_not_a_shell_between_them) {
    test_skip_under_qemu_user("shows its own name for each process");
    assert_contains(command_ok(RUN PROGRAM), "ptracer weft-keeper\n");
    const char *out = command_ok(RUN "sh -c \"" PROGRAM "; :\"");
    assert_contains(out, "ptracer weft-keeper\n");
    assert_null(strstr(out, "ptracer sh"));
}

TEST(ranks_of_a_shell_name_nobody_even_if_its_script_has_a_launchers_name) {
    isolate_network();
    setenv("SCRIPT", "#!/bin/sh\n" BY_HAND, 1);
    assert_names_nobody(command_ok(BY_HAND));
    assert_names_nobody(command_ok("echo \"$SCRIPT\" >mpirun; chmod +x mpirun; ./mpirun"));
}

TEST(a_rank_without_direct_copies_names_nobody) {
    assert_names_nobody(command_ok("WEFT_CMA=off " RUN PROGRAM));
    assert_names_nobody(command_ok("WEFT_TRANSPORTS=tcp " RUN PROGRAM));
}

TEST(a_rank_that_has_an_mpi_or_a_front_end_names_nobody) {
    static const char *const names[] = {"libmpi.so.40", "libmpich.so.12", "libucp.so.0",
                                        "libweft-fi.so"};
    if (SANITIZED)
        test_skip("nothing can be preloaded before a sanitizer");
    test_skip_under_qemu_user("does not pass LD_PRELOAD on");
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        command_ok(BUILD_COMPILER " -shared -xc /dev/null -o %s", names[i]);
        assert_names_nobody(command_ok(RUN "env LD_PRELOAD=./%s " PROGRAM, names[i]));
    }
}
