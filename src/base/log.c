/* Each line is one write, so the lines of different ranks and threads do not mix. */
#include "base/log.h"

#include <errno.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

static _Atomic int threshold = LOG_WARN;

void log_set_level(enum log_level level) {
    atomic_store_explicit(&threshold, (int)level, memory_order_relaxed);
}

bool log_enabled(enum log_level level) {
    return (int)level <= atomic_load_explicit(&threshold, memory_order_relaxed);
}

void log_line(enum log_level level, const char *format, ...) {
    static const char *const names[] = {"", "warning", "info", "debug"};
    if (!log_enabled(level))
        return;
    int saved = errno;
    char line[1200];
    size_t length = (size_t)snprintf(line, sizeof line, "weft[%d] %s: ", getpid(), names[level]);
    va_list args;
    va_start(args, format);
    length += (size_t)vsnprintf(line + length, sizeof line - length, format, args);
    va_end(args);
    length = min_u64(length, sizeof line - 1);
    line[length++] = '\n';
    while (write(STDERR_FILENO, line, length) < 0 && errno == EINTR)
        continue;
    errno = saved;
}
