/* The scripts that install packages and check the layers. The first sees only stand-ins for
 * apt-get, sudo and id, so that nothing is really installed. */
#include <stdlib.h>
#include <unistd.h>

#include "support/command.h"

#define PACKAGES SOURCE_DIR "/scripts/packages build"

static void stand_in(const char *name, const char *body) {
    command_ok("printf '#!/bin/sh\\n%%s\\n' '%s' > %s && chmod +x %s", body, name, name);
}

/* A machine that lacks only libsodium. */
static void pretend_to_be(int user) {
    stand_in("id", test_format("echo %d", user));
    stand_in("apt-get", "echo apt-get \"$@\" >> calls");
    stand_in("sudo", "echo sudo >> calls; \"$@\"");
    stand_in("pkg-config", "test \"$2\" != libsodium");
    setenv("PATH", test_format("%s:%s", test_folder(), getenv("PATH")), 1);
    unsetenv("NO_FETCH");
}

static void assert_only_names_the_package(struct command command) {
    assert_int_equal(command.status, 1);
    assert_contains(test_format("%s%s", command.out, command.err), "names): libsodium-dev");
    assert_int_equal(access("calls", F_OK), -1);
}

static struct command answer_at_a_terminal(const char *answer) {
    command_require("script");
    return command_run("echo %s | SHELL=/bin/sh script -qec '" PACKAGES "' /dev/null", answer);
}

TEST(root_installs_only_what_is_missing) {
    pretend_to_be(0);
    command_ok(PACKAGES);
    assert_contains(command_ok("cat calls"), "--no-install-recommends libsodium-dev\n");
}

TEST(nothing_is_fetched_when_nothing_is_missing) {
    pretend_to_be(0);
    stand_in("pkg-config", "true");
    assert_string_equal(command_ok(PACKAGES), "");
    assert_int_equal(access("calls", F_OK), -1);
}

TEST(no_fetch_only_names_the_packages) {
    pretend_to_be(0);
    assert_only_names_the_package(command_run("NO_FETCH=1 " PACKAGES));
}

TEST(user_without_a_terminal_is_only_told_the_packages) {
    pretend_to_be(1000);
    assert_only_names_the_package(command_run("echo y | " PACKAGES));
}

TEST(sudo_is_used_only_after_a_yes) {
    pretend_to_be(1000);
    assert_only_names_the_package(answer_at_a_terminal("n"));
    assert_int_equal(answer_at_a_terminal("y").status, 0);
    assert_contains(command_ok("cat calls"), "sudo\napt-get install");
}

static struct command check_layers_of(const char *file, const char *include) {
    return command_run("rm -rf tree && mkdir -p tree/$(dirname %s) && "
                       "echo '#include %s' > tree/%s && " SOURCE_DIR "/scripts/check-layers tree",
                       file, include, file);
}

TEST(layer_check_lets_includes_point_only_down) {
    assert_int_equal(check_layers_of("src/core/a.c", "\"base/list.h\"").status, 0);
    assert_int_equal(check_layers_of("src/proto/msg/a.c", "\"core/peer.h\"").status, 0);
    assert_int_not_equal(check_layers_of("src/core/a.c", "\"cm/state.h\"").status, 0);
    assert_int_not_equal(
        check_layers_of("src/transport/tcp/a.c", "\"transport/rdma/nic.h\"").status, 0);
    assert_int_equal(check_layers_of("tools/weft/a.c", "<weft/weft.h>").status, 0);
    assert_int_not_equal(check_layers_of("src/mem/a.h", "\"core/op.h\"").status, 0);
    assert_int_not_equal(check_layers_of("src/mem/a.c", "\"../core/op.h\"").status, 0);
    assert_int_not_equal(check_layers_of("examples/a.c", "<base/list.h>").status, 0);
    assert_int_equal(check_layers_of("src/transport/new/a.c", "\"transport/link.h\"").status, 0);
    assert_int_not_equal(check_layers_of("src/transport/new/a.c", "\"core/op.h\"").status, 0);
    assert_int_not_equal(check_layers_of("src/unheard_of/a.c", "<stdio.h>").status, 0);
}

TEST(conda_packages_go_into_the_build_folder_unless_no_fetch_is_set) {
    pretend_to_be(1000);
    stand_in("micromamba", "echo \"$@\" >> calls");
    struct command refused = command_run("NO_FETCH=1 " SOURCE_DIR "/scripts/packages conda");
    assert_int_equal(refused.status, 1);
    assert_contains(refused.err, "openmpi=5");
    assert_contains(refused.err, "pytorch-cpu");
    assert_int_equal(access("calls", F_OK), -1);
    command_ok("BUILD=here " SOURCE_DIR "/scripts/packages conda");
    assert_contains(command_ok("cat calls"),
                    "/here/conda/openmpi --override-channels -c conda-forge mpi4py openmpi=5\n");
}
