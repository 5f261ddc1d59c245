/* The UCX settings that libucp and libucc honour. Each translation gives Weft's value, "" for its
 * default, or NULL if there is none. */
#pragma once

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { UCX_VALUE_MAX = 512 };

/* NULL if it is empty, too. */
static inline const char *variable(const char *name) {
    const char *value = secure_getenv(name);
    return value && *value ? value : NULL;
}

/* Whether the front ends are to keep their own warnings back. */
static inline bool log_is_off(void) {
    const char *level = variable("WEFT_LOG") ? variable("WEFT_LOG") : variable("UCX_LOG_LEVEL");
    return level && (!strcasecmp(level, "off") || !strcasecmp(level, "fatal"));
}

/* An error's sentence without the name of Weft's function, which the client's user never called. */
static inline const char *without_call(const char *sentence) {
    size_t length = strspn(sentence, "abcdefghijklmnopqrstuvwxyz_");
    bool named =
        !strncmp(sentence, "weft_", strlen("weft_")) && !strncmp(sentence + length, ": ", 2);
    return named ? sentence + length + 2 : sentence;
}

static inline bool is_word_of(const char *word, size_t length, const char *words) {
    for (const char *at = words; *at; at += strspn(at, " ")) {
        size_t size = strcspn(at, " ");
        if (size == length && !strncasecmp(at, word, length))
            return true;
        at += size;
    }
    return false;
}

/* A job that names its fabric wants to reach other hosts, so a fabric's name allows TCP. */
static inline const char *transports_for(const char *list) {
    bool negated = *list == '^';
    bool shm = false;
    bool tcp = false;
    bool self = false;
    bool rdma = false;
    for (const char *at = list + negated; *at; at += strspn(at, ",")) {
        at += *at == '\\';
        size_t length = strcspn(at, ",:");
        bool all = is_word_of(at, length, "all");
        shm |= all || is_word_of(at, length, "sm shm mm") ||
               (!negated && is_word_of(at, length, "posix sysv xpmem cma knem"));
        rdma |= all || is_word_of(at, length, "ib rc") ||
                (!negated && is_word_of(at, length,
                                        "rc_v rc_x rc_verbs rc_mlx5 ud ud_v ud_x ud_verbs ud_mlx5 "
                                        "dc dc_x dc_mlx5 srd ugni"));
        tcp |= all || is_word_of(at, length, "tcp") || (!negated && rdma);
        self |= is_word_of(at, length, "self");
        at += strcspn(at, ",");
    }
    /* Where there is no device, verbs need not be ruled out, and naming it would be an error. */
    bool device = access("/sys/class/infiniband_verbs/uverbs0", F_OK) == 0;
    if (shm != negated)
        return tcp == negated ? "shm" : device && rdma == negated ? "shm,tcp" : "";
    if (tcp != negated)
        return device && rdma && !negated ? "verbs,tcp" : "tcp";
    return self != negated ? "self" : NULL;
}

/* The RDMA devices of a list, which have a port as in mlx5_0:1, or else its interfaces. `room` and
 * `list` fit UCX_VALUE_MAX. */
static inline const char *devices_for(const char *list, bool rdma, char *room) {
    size_t used = 0;
    *room = 0;
    if (*list == '^')
        return room;
    for (const char *at = list; *at; at += strspn(at, ",")) {
        size_t length = strcspn(at, ",");
        if (is_word_of(at, length, "all"))
            return "";
        if (length && !memchr(at, ':', length) == !rdma)
            used += (size_t)snprintf(room + used, UCX_VALUE_MAX - used, "%s%.*s", used ? "," : "",
                                     (int)length, at);
        at += length;
    }
    return room;
}

static inline const char *log_for(const char *level) {
    size_t length = strlen(level);
    if (!length || is_word_of(level, length, "error warn diag"))
        return "";
    if (is_word_of(level, length, "debug trace req data async func poll"))
        return "debug";
    return is_word_of(level, length, "info")    ? "info"
           : is_word_of(level, length, "fatal") ? "off"
                                                : NULL;
}
