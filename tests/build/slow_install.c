/* Installs this build, moves it, and builds the example `hello` against it as a user would. */
#include <stdlib.h>

#include "support/command.h"

#define HELLO "'" SOURCE_DIR "/examples/hello.c'"

static void install_and_move(void) {
    if (*BUILD_SANITIZE)
        test_skip("a user's program would lack the sanitizer's runtime");
    command_ok("cmake --install '" BUILD_DIR "' --prefix $PWD/first && mv first prefix");
}

static void assert_runs(const char *program) {
    assert_contains(command_ok("prefix/bin/weft run -n 2 %s", program), "rank 1 of 2");
    assert_string_equal(
        command_ok("ldd prefix/bin/weft %s | grep libweft | grep -v $PWD/prefix || true", program),
        "");
}

TEST(pkg_config_finds_the_shared_and_the_static_library) {
    install_and_move();
    setenv("PKG_CONFIG_PATH", test_format("%s/prefix/lib/pkgconfig", test_folder()), 1);
    assert_string_equal(command_ok("pkg-config --modversion weft"),
                        test_format("%s\n", weft_version()));
    command_ok(BUILD_COMPILER " -std=c11 -Wall -Wextra -Wpedantic -Werror " HELLO
                              " -o shared $(pkg-config --cflags --libs weft)");
    assert_runs("./shared");
    command_ok(BUILD_COMPILER " " HELLO " -o static $(pkg-config --static --cflags --libs weft | "
                              "sed s/-lweft/-l:libweft.a/)");
    assert_runs("./static");
}

TEST(cmake_finds_the_package) {
    install_and_move();
    command_ok("cp " HELLO " . && cat >CMakeLists.txt <<END\n"
               "cmake_minimum_required(VERSION 3.20)\n"
               "project(User C)\n"
               "find_package(Weft 0.1 REQUIRED)\n"
               "add_executable(hello hello.c)\n"
               "target_link_libraries(hello Weft::weft)\n"
               "END");
    command_ok("cmake -B user -G Ninja -DCMAKE_PREFIX_PATH=$PWD/prefix && cmake --build user");
    assert_runs("user/hello");
}
