/* What Weft's messages may say to a user who does not write C. */
#include "support/command.h"

/* A sentence may begin with the function that failed, which Python and the front ends leave out.
 * Beyond that, only a mistake that takes a C program to make may name anything of the C API. */
TEST(no_message_names_a_c_function) {
    if (*BUILD_SANITIZE)
        test_skip("a sanitizer adds the names of types to the strings");
    command_require("strings");
    static const char only_in_c[] = "sizeof\\(weft_|is not a (type|reduction); use a weft_|"
                                    "this team is not from weft_join|the op has a callback";
    const char *messages = "cat " BUILD_DIR "/lib/libweft.so " BUILD_DIR "/lib/*/*.so | "
                           "strings | grep -E '[a-z]+ [a-z]+ ' | grep -v '^GNU C'";
    assert_contains(command_ok("%s | grep 'is lost'", messages), "the others can go on");
    assert_string_equal(command_ok("%s | sed -E 's/^weft_[a-z_]+: //' | grep -E '\\bweft_[a-z]' | "
                                   "grep -Ev '%s' || true",
                                   messages, only_in_c),
                        "");
}
