/* Finding the other ranks, and what all bootstrap methods need. */
#include "boot/job.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "mem/segment.h"

enum { SIZE_MOST = 1 << 24, RANKS_NAMED = 8 };

weft_status job_place(struct job *job, const char *rank_name, long rank, const char *size_name,
                      long size) {
    if (size < 1 || size > SIZE_MOST)
        return error_set(WEFT_ERR_INVALID, "%s is %ld; a job has 1 to %d ranks", size_name, size,
                         SIZE_MOST);
    if (rank < 0 || rank >= size)
        return error_set(WEFT_ERR_INVALID, "%s is %ld and %s is %ld; ranks count from 0 to %ld",
                         rank_name, rank, size_name, size, size - 1);
    job->modex_entries = calloc((size_t)size, sizeof *job->modex_entries);
    if (!job->modex_entries)
        return error_no_memory("the ranks' addresses");
    job->rank = (int)rank;
    job->size = (int)size;
    job->modex_entries[rank] = job->mine;
    return WEFT_OK;
}

void job_free(struct job *job) {
    if (job->mapped)
        segment_unmap(job->modex_entries, job->mapped);
    else
        free(job->modex_entries);
    job->modex_entries = NULL;
    job->mapped = 0;
}

weft_status job_place_by(struct job *job, const char *rank_name, const char *size_name) {
    long rank;
    long size;
    weft_status status = variable_number(rank_name, INT_MAX, &rank);
    if (status == WEFT_OK)
        status = variable_number(size_name, INT_MAX, &size);
    return status == WEFT_OK ? job_place(job, rank_name, rank, size_name, size) : status;
}

bool job_has(const struct job *job, int rank) {
    static const struct modex_entry none;
    return memcmp(&job->modex_entries[rank], &none, sizeof none) != 0;
}

weft_status job_name_missing(const struct job *job) {
    char names[(RANKS_NAMED + 1) * 20] = "";
    size_t length = 0;
    int missing = 0;
    for (int rank = 0; rank < job->size; rank++)
        if (!job_has(job, rank) && missing++ < RANKS_NAMED)
            length += (size_t)snprintf(names + length, sizeof names - length, "%srank %d",
                                       length ? ", " : "", rank);
    if (missing > RANKS_NAMED)
        (void)snprintf(names + length, sizeof names - length, " and %d more",
                       missing - RANKS_NAMED);
    return error_set(WEFT_ERR_TIMEOUT,
                     "%s did not join this job of %d in time; check that every rank starts and "
                     "joins, or raise WEFT_JOIN_TIMEOUT",
                     missing ? names : "some rank", job->size);
}

weft_status job_no_modex_entry(int rank) {
    return error_set(WEFT_ERR_MISMATCH,
                     "rank %d left no address of version %d with the launcher; check that every "
                     "rank joins at the same point, with the same Weft",
                     rank, MODEX_VERSION);
}

const char *variable(const char *name) {
    const char *text = secure_getenv(name);
    return text && *text ? text : NULL;
}

weft_status variable_number(const char *name, long most, long *number) {
    const char *text = variable(name);
    if (!text)
        return error_set(WEFT_ERR_INVALID,
                         "a launcher's variables are set, but %s is not; pass all of them on, or "
                         "none to run alone",
                         name);
    *number = strtol(text, NULL, 10);
    if (text[strspn(text, "0123456789")] || *number > most)
        return error_set(WEFT_ERR_INVALID, "%s is \"%.100s\"; it must be a number from 0 to %ld",
                         name, text, most);
    return WEFT_OK;
}

int milliseconds_until(uint64_t deadline) {
    uint64_t now = clock_now();
    return deadline <= now ? 0 : (int)min_u64((deadline - now - 1) / MILLISECOND + 1, INT_MAX);
}

bool await_fd(int fd, short events, uint64_t deadline) {
    struct pollfd watch = {.fd = fd, .events = events};
    do {
        int ready = poll(&watch, 1, milliseconds_until(deadline));
        if (ready > 0)
            return true;
        if (ready < 0 && errno != EINTR)
            return false;
    } while (clock_now() < deadline);
    return false;
}

bool send_all(int fd, const void *bytes, size_t size, uint64_t deadline) {
    for (size_t done = 0; done < size;) {
        ssize_t sent = TEMP_FAILURE_RETRY(
            send(fd, (const char *)bytes + done, size - done, MSG_NOSIGNAL | MSG_DONTWAIT));
        if (sent >= 0)
            done += (size_t)sent;
        else if (errno != EAGAIN || !await_fd(fd, POLLOUT, deadline))
            return false;
    }
    return true;
}
