/* Small checks that the suites of the tool and the examples share. */
#include "tool.h"

#include <stdio.h>
#include <string.h>

void write_file(const char *path, const void *data, size_t size) {
    FILE *file = fopen(path, "we");
    if (!file || fwrite(data, 1, size, file) != size || fclose(file))
        test_fail("cannot write %s: %m", path);
}

int count_lines(const char *text) {
    int count = 0;
    for (; *text; text++)
        count += *text == '\n';
    return count;
}

void check_lacks(const char *text, const char *part, const char *file, int line) {
    if (strstr(text, part))
        test_fail_at(file, line, "\"%s\" should not be in:\n%s", part, text);
}

void check_fails(struct command command, int status, const char *part, const char *file, int line) {
    if (command.status != status)
        test_fail_at(file, line, "the status is %d, not %d:\n%s", command.status, status,
                     command.err);
    check_contains(command.err, part, file, line);
}
