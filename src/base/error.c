/* Statuses as words, the thread's last error string, and the reading of size-tagged structs. */
#include "base/error.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define TEXT(token) #token
#define VERSION_TEXT(major, minor, patch) TEXT(major) "." TEXT(minor) "." TEXT(patch)

static _Thread_local char error_string[ERROR_MAX];

const char *weft_version(void) {
    return VERSION_TEXT(WEFT_VERSION_MAJOR, WEFT_VERSION_MINOR, WEFT_VERSION_PATCH);
}

const char *weft_status_name(weft_status status) {
    static const char *const names[] = {
        [-WEFT_OK] = "done",
        [-WEFT_AGAIN] = "try again",
        [-WEFT_ERR_INVALID] = "invalid argument",
        [-WEFT_ERR_NO_MEMORY] = "out of memory",
        [-WEFT_ERR_SYSTEM] = "system error",
        [-WEFT_ERR_UNSUPPORTED] = "unsupported",
        [-WEFT_ERR_TRUNCATED] = "truncated",
        [-WEFT_ERR_CANCELLED] = "cancelled",
        [-WEFT_ERR_TIMEOUT] = "timed out",
        [-WEFT_ERR_CLOSED] = "closed",
        [-WEFT_ERR_PEER_CLOSED] = "peer closed",
        [-WEFT_ERR_PEER_LOST] = "peer lost",
        [-WEFT_ERR_UNREACHABLE] = "unreachable",
        [-WEFT_ERR_DENIED] = "denied",
        [-WEFT_ERR_REJECTED] = "rejected",
        [-WEFT_ERR_VERSION] = "version mismatch",
        [-WEFT_ERR_LIMIT] = "limit reached",
        [-WEFT_ERR_MISMATCH] = "members disagree",
        [-WEFT_ERR_REVOKED] = "revoked",
    };
    if (status == WEFT_PENDING)
        return "pending";
    return status <= 0 && status > -(int)COUNT_OF(names) ? names[-status] : "unknown status";
}

const char *weft_last_error(void) {
    return error_string;
}

static PRINTF_LIKE(2, 0) void write_error_string(const char *cause, const char *format,
                                                 va_list args) {
    char text[ERROR_MAX];
    int length = vsnprintf(text, sizeof text, format, args);
    if (cause && length >= 0 && length < ERROR_MAX)
        (void)snprintf(text + length, sizeof text - (size_t)length, ": %s", cause);
    memcpy(error_string, text, strlen(text) + 1);
}

void error_write(const char *format, ...) {
    va_list args;
    va_start(args, format);
    write_error_string(NULL, format, args);
    va_end(args);
}

void error_write_errno(const char *format, ...) {
    int saved = errno;
    char room[128];
    va_list args;
    va_start(args, format);
    write_error_string(strerror_r(saved, room, sizeof room), format, args);
    va_end(args);
    errno = saved;
}

weft_status args_check_later(const char *call, const void *args, size_t ours, size_t theirs) {
    for (size_t at = ours; at < theirs; at++)
        if (((const uint8_t *)args)[at])
            return error_set(WEFT_ERR_UNSUPPORTED,
                             "%s: the arguments use a field that Weft %s lacks; use a newer Weft",
                             call, weft_version());
    return WEFT_OK;
}

weft_status args_read(const char *call, void *to, size_t size, const void *args,
                      uint64_t known_flags) {
    struct {
        size_t size;
        uint64_t flags;
    } head;
    memset(to, 0, size);
    if (!args)
        return WEFT_OK;
    memcpy(&head, args, sizeof head);
    if (head.size < sizeof head || head.size > ARGS_MAX)
        return error_set(WEFT_ERR_INVALID,
                         "%s: the arguments' size is %zu; set it to the size of the struct, or "
                         "use WEFT_ARGS",
                         call, head.size);
    if (head.flags & ~known_flags)
        return error_set(WEFT_ERR_INVALID,
                         "%s: unknown flag 0x%" PRIx64 "; this call takes 0x%" PRIx64, call,
                         head.flags & ~known_flags, known_flags);
    weft_status status = args_check_later(call, args, size, head.size);
    if (status == WEFT_OK)
        memcpy(to, args, min_u64(size, head.size));
    return status;
}
