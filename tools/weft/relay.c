/* Each pipe has a buffer for its unfinished line. Bytes are passed on unchanged, except that a
 * line which was left open is ended before another rank's text follows it. */
#include "relay.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tool.h"

enum { CHUNK = 64 << 10, LONGEST_LINE = 64 << 20, PROMPT_MS = 200 };

struct sink {
    int fd;
    int error;
    const struct source *open_line; /* who wrote last, if that was not a whole line */
};

struct source {
    int fd;
    struct sink *sink;
    char *text;
    size_t length, room;
};

static int (*should_give_up)(void);

static void sink_write(struct sink *sink, const char *text, size_t length) {
    while (length && !sink->error) {
        ssize_t written = write(sink->fd, text, length);
        int error = written < 0 ? errno : 0;
        if (written > 0) {
            text += written;
            length -= (size_t)written;
        }
        if (error == EAGAIN)
            (void)poll(&(struct pollfd){sink->fd, POLLOUT, 0}, 1, -1);
        else if (error && error != EINTR)
            sink->error = error;
        if (length && !sink->error && should_give_up())
            sink->error = EPIPE;
    }
}

static void source_pass(struct source *source, size_t length) {
    struct sink *sink = source->sink;
    if (!length)
        return;
    if (sink->open_line && sink->open_line != source)
        sink_write(sink, "\n", 1);
    sink_write(sink, source->text, length);
    sink->open_line = source->text[length - 1] == '\n' ? NULL : source;
    source->length -= length;
    memmove(source->text, source->text + length, source->length);
}

static void source_close(struct source *source) {
    source_pass(source, source->length);
    close(source->fd);
    free(source->text);
    *source = (struct source){.fd = -1};
}

/* Returns whether there may be more at once. */
static bool source_read(struct source *source) {
    if (source->room - source->length < CHUNK) {
        source->room = 2 * source->length + CHUNK;
        char *grown = realloc(source->text, source->room);
        if (!grown)
            die("out of memory for a line of output");
        source->text = grown;
    }
    ssize_t got = read(source->fd, source->text + source->length, CHUNK);
    if (got < 0)
        return false;
    const char *end = memrchr(source->text + source->length, '\n', (size_t)got);
    source->length += (size_t)got;
    if (end || source->length >= LONGEST_LINE)
        source_pass(source, end ? (size_t)(end + 1 - source->text) : source->length);
    if (!got)
        source_close(source);
    return got > 0;
}

/* At a terminal, a line that stays unfinished is shown after a pause: it may be a prompt. */
static bool holds_prompt(const struct source *source) {
    return source->length && isatty(source->sink->fd);
}

/* The keeper's pipe is polled first and read last, so that a rank's last words come before the
 * news of its end. */
static void relay_once(struct source *sources, struct pollfd *fds, int count) {
    bool prompts = false;
    for (int i = 0; i < count; i++) {
        fds[count - 1 - i] = (struct pollfd){sources[i].fd, POLLIN, 0};
        prompts |= holds_prompt(&sources[i]);
    }
    int ready = poll(fds, (nfds_t)count, prompts ? PROMPT_MS : -1);
    for (int i = 0; i < count; i++) {
        struct source *source = &sources[i];
        if (ready > 0 && fds[count - 1 - i].revents)
            source_read(source);
        if (!ready && holds_prompt(source))
            source_pass(source, source->length);
        /* With no reader left, a rank gets SIGPIPE, as it would on its own. */
        if (i < count - 1 && source->fd >= 0 && source->sink->error == EPIPE)
            source_close(source);
    }
}

static bool same_file(int a, int b) {
    struct stat first;
    struct stat second;
    return !fstat(a, &first) && !fstat(b, &second) && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

int relay(const int *pipes, int count, int (*give_up)(void)) {
    struct sink out = {.fd = STDOUT_FILENO};
    struct sink own_err = {.fd = STDERR_FILENO};
    struct sink *err = same_file(out.fd, own_err.fd) ? &out : &own_err;
    struct source *sources = allocate((size_t)count, sizeof *sources);
    struct pollfd *fds = allocate((size_t)count, sizeof *fds);
    should_give_up = give_up;
    for (int i = 0; i < count; i++) {
        sources[i] = (struct source){.fd = pipes[i], .sink = i % 2 || i == count - 1 ? err : &out};
        (void)fcntl(pipes[i], F_SETFL, O_NONBLOCK);
    }
    while (sources[count - 1].fd >= 0)
        relay_once(sources, fds, count);
    for (int i = 0; i < count; i++) {
        while (sources[i].fd >= 0 && source_read(&sources[i]))
            continue;
        if (sources[i].fd >= 0)
            source_close(&sources[i]);
    }
    free(sources);
    free(fds);
    return out.error == EPIPE ? 0 : out.error;
}
