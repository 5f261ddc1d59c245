#include "base/text_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"

void text_normalise(char *text) {
    static const char *const changes[][2] = {
        {"\xef\xbb\xbf", ""}, {"\xc2\xa0", " "}, {"\r\n", "\n"}, {"\r", "\n"}};
    char *to = text;
    const char *from = text;
    while (*from) {
        size_t change = 0;
        while (change < COUNT_OF(changes) &&
               strncmp(from, changes[change][0], strlen(changes[change][0])) != 0)
            change++;
        if (change == COUNT_OF(changes)) {
            *to++ = *from++;
        } else {
            to = mempcpy(to, changes[change][1], strlen(changes[change][1]));
            from += strlen(changes[change][0]);
        }
    }
    explicit_bzero(to, (size_t)(from - to) + 1);
}

/* Reads up to the end, or `room` bytes, or a zero byte. Returns how many, or -1 with errno. */
static ssize_t read_bytes(const char *path, char *bytes, size_t room) {
    fd_begin(); /* a pipe without a writer must not block here */
    int fd = fd_end(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    ssize_t got = fd < 0 ? -1 : fcntl(fd, F_SETFL, 0);
    size_t length = 0;
    while (got >= 0 && length < room) {
        got = TEMP_FAILURE_RETRY(read(fd, bytes + length, min_u64(room - length, 64 * KIB)));
        length += got > 0 ? (size_t)got : 0;
        if (got <= 0 || memchr(bytes + length - got, '\0', (size_t)got))
            break;
    }
    fd_close(&fd);
    return got < 0 ? -1 : (ssize_t)length;
}

static int count_lines(const char *text) {
    int lines = 1;
    for (; (text = strchr(text, '\n')); text++)
        lines++;
    return lines;
}

weft_status text_file_read(const char *path, const char *kind, size_t most, char **text) {
    *text = calloc(1, most + 2); /* only the pages that the file fills are touched */
    if (!*text)
        return error_no_memory("a file's text");
    ssize_t length = read_bytes(path, *text, most + 1);
    if (length < 0)
        error_write_errno("cannot read the %s %s", kind, path);
    bool is_text = strlen(*text) == (size_t)length;
    text_normalise(*text);
    if (is_text && (size_t)length <= most)
        return WEFT_OK;
    if (is_text)
        error_write("%s is not a %s: it has more than %zu MiB", path, kind, most >> 20);
    else if (length >= 0)
        error_write("line %d of %s is not a %s's UTF-8 text; save it as that", count_lines(*text),
                    path, kind);
    text_free(*text);
    *text = NULL;
    return WEFT_ERR_INVALID;
}

void text_free(char *text) {
    if (text)
        explicit_bzero(text, strlen(text));
    free(text);
}
