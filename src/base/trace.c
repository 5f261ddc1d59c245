/* Two locks in the file order the processes. Each that is alive shares one, so the first of a job
 * can tell that what it finds is an earlier job's; `weft run` shares it too. The other is held
 * while writing. Between writes the file is empty, or whole JSON. */
#include "base/trace.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <search.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/fd.h"
#include "base/log.h"

#define DAY (86400 * SECOND)
#define OPENING "[{\"ph\":\"M\",\"name\":\"weft\",\"pid\":0}"
#define CLOSING "\n]\n"

enum { RING_EVENTS = 1 << 17, THREADS_APART = 1 << 10 };
enum { BYTE_ALIVE, BYTE_WRITING };

struct ring {
    struct ring *next;
    pthread_mutex_t lock; /* wanted by another thread only while the trace is written */
    bool orphaned;        /* its thread has ended, and a new one may take it */
    uint64_t count;
    struct trace_event events[RING_EVENTS];
};

static pthread_mutex_t lock = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
static pthread_key_t own_ring;
static char file_name[PATH_MAX];
static struct {
    unsigned users;
    int fd, rank;
    struct ring *rings;
    void *texts; /* the tree of trace_intern() */
    int64_t wall_offset, correction;
    uint64_t origin;
} trace = {.fd = -1};

/* ---- Recording ---- */

static void orphan(void *ring) {
    pthread_mutex_lock(&lock);
    ((struct ring *)ring)->orphaned = true;
    pthread_mutex_unlock(&lock);
}

static COLD struct ring *take_ring(void) {
    pthread_mutex_lock(&lock);
    struct ring **at = &trace.rings;
    while (*at && !(*at)->orphaned)
        at = &(*at)->next;
    if (!*at && (*at = calloc(1, sizeof **at)))
        pthread_mutex_init(&(*at)->lock, NULL);
    struct ring *ring = *at;
    if (ring)
        ring->orphaned = pthread_setspecific(own_ring, ring) != 0;
    pthread_mutex_unlock(&lock);
    return ring;
}

void trace_record(const struct trace_event *event) {
    struct ring *ring = pthread_getspecific(own_ring);
    if (!ring && !(ring = take_ring()))
        return;
    pthread_mutex_lock(&ring->lock);
    ring->events[ring->count % RING_EVENTS] = *event;
    atomic_signal_fence(memory_order_release); /* for an exit() in a signal's handler */
    ring->count++;
    pthread_mutex_unlock(&ring->lock);
}

static int compare_texts(const void *a, const void *b) {
    return strcmp(a, b);
}

const char *trace_intern(const char *text) {
    if (!*text)
        return NULL;
    pthread_mutex_lock(&lock);
    char *const *found = tfind(text, &trace.texts, compare_texts);
    char *copy = found ? NULL : strdup(text);
    if (copy && !(found = tsearch(copy, &trace.texts, compare_texts)))
        free(copy);
    const char *kept = found ? *found : NULL;
    pthread_mutex_unlock(&lock);
    return kept;
}

int64_t trace_wall_offset(void) {
    return trace.wall_offset;
}

void trace_align(uint64_t origin, int64_t correction) {
    pthread_mutex_lock(&lock);
    trace.origin = origin;
    trace.correction = correction;
    pthread_mutex_unlock(&lock);
}

/* ---- Writing ---- */

struct track {
    FILE *out;
    unsigned pid, tid;
    uint64_t shift, slices;
};

/* Leaves the object open. */
static void write_start(const struct track *track, char phase, const char *name, uint64_t time) {
    time += track->shift;
    (void)fprintf(track->out,
                  ",\n{\"ph\":\"%c\",\"cat\":\"weft\",\"name\":\"%s\",\"pid\":%u,\"tid\":%u,"
                  "\"ts\":%" PRIu64 ".%03u",
                  phase, name, track->pid, track->tid, time / 1000, (unsigned)(time % 1000));
}

/* A user's name may hold anything, and may have been cut inside a character. */
static void write_text(FILE *out, const char *key, const char *text) {
    (void)fprintf(out, "\"%s\":\"", key);
    for (const unsigned char *at = (const unsigned char *)text; *at; at++)
        (void)fputc(*at < ' ' || *at > '~' || *at == '"' || *at == '\\' ? '?' : *at, out);
    (void)fputs("\",", out);
}

static void write_tag(FILE *out, const struct trace_event *event) {
    if (event->communicator)
        write_text(out, "communicator", event->communicator);
    if (event->call)
        write_text(out, "call", event->call);
    else if (!event->communicator)
        (void)fprintf(out, "\"tag\":\"0x%" PRIx64 "\",", event->tag);
    else if ((int64_t)event->tag < 0)
        write_text(out, "tag", "any");
    else
        (void)fprintf(out, "\"tag\":\"%" PRIu64 "\",", event->tag);
}

static void write_event(struct track *track, const struct trace_event *event) {
    FILE *out = track->out;
    uint64_t took = event->end - event->start;
    write_start(track, event->shape == TRACE_SLICE ? 'b' : 'X', event->name, event->start);
    (void)fputs(",\"args\":{", out);
    write_text(out, "with", event->with);
    write_tag(out, event);
    (void)fprintf(out, "\"bytes\":%" PRIu64, event->bytes);
    if (event->status != WEFT_OK)
        (void)fprintf(out, ",\"status\":\"%s\"", weft_status_name(event->status));
    if (event->shape == TRACE_SLICE) {
        (void)fprintf(out, "},\"id2\":{\"local\":\"0x%" PRIx64 "\"}}", ++track->slices);
        write_start(track, 'e', event->name, event->end);
        (void)fprintf(out, ",\"id2\":{\"local\":\"0x%" PRIx64 "\"}}", track->slices);
        return;
    }
    (void)fprintf(out, "},\"dur\":%" PRIu64 ".%03u", took / 1000, (unsigned)(took % 1000));
    if (event->shape != TRACE_WORK)
        (void)fprintf(out, ",\"bind_id\":\"0x%" PRIx64 "\",\"flow_%s\":true", event->flow,
                      event->shape == TRACE_DEPARTURE ? "out" : "in");
    (void)fputc('}', out);
}

static void write_name(const struct track *track, const char *of, const char *name) {
    (void)fprintf(track->out,
                  ",\n{\"ph\":\"M\",\"name\":\"%s_name\",\"pid\":%u,\"tid\":%u,"
                  "\"args\":{\"name\":\"%s\"}}",
                  of, track->pid, track->tid, name);
}

static void write_rings(FILE *out) {
    static uint64_t slices;
    char name[160];
    char host[72] = "";
    (void)gethostname(host, sizeof host - 1);
    host[strcspn(host, "\"\\")] = '\0';
    if (trace.rank >= 0)
        (void)snprintf(name, sizeof name, "rank %d (%s, pid %d)", trace.rank, host, getpid());
    else
        (void)snprintf(name, sizeof name, "%s, pid %d", host, getpid());
    /* Real ids repeat from host to host. Times start small, since readers keep them in doubles. */
    uint64_t number = trace.rank >= 0 ? (uint64_t)trace.rank + 1
                                      : hash_u64((uint64_t)trace.wall_offset + (uint64_t)getpid());
    struct track track = {.out = out,
                          .pid = (unsigned)(number * THREADS_APART & INT32_MAX),
                          .shift = (uint64_t)(trace.wall_offset + trace.correction) -
                                   (trace.origin / DAY - 1) * DAY,
                          .slices = slices};
    track.tid = track.pid;
    write_name(&track, "process", name);
    for (struct ring *ring = trace.rings; ring; ring = ring->next) {
        /* Our own needs no lock, and may have it already if a signal's handler called exit(). */
        bool others = ring != pthread_getspecific(own_ring);
        if (others)
            pthread_mutex_lock(&ring->lock);
        uint64_t lost = ring->count - min_u64(ring->count, RING_EVENTS);
        (void)snprintf(name, sizeof name, "%s", "Weft");
        if (lost)
            (void)snprintf(name, sizeof name, "Weft, less %" PRIu64 " older events", lost);
        track.tid++;
        write_name(&track, "thread", name);
        for (uint64_t at = lost; at < ring->count; at++)
            write_event(&track, &ring->events[at % RING_EVENTS]);
        ring->count = 0;
        if (others)
            pthread_mutex_unlock(&ring->lock);
    }
    slices = track.slices;
}

static bool lock_file(int command, int which, short type) {
    struct flock range = {.l_type = type, .l_start = which, .l_len = 1};
    return TEMP_FAILURE_RETRY(fcntl(trace.fd, command, &range)) == 0;
}

static bool write_at(const char *text, size_t size, off_t at) {
    for (ssize_t put; size; text += put, size -= (size_t)put, at += put)
        if ((put = TEMP_FAILURE_RETRY(pwrite(trace.fd, text, size, at))) < 0)
            return false;
    return true;
}

/* On a full disk, what the file had stays readable. */
static bool append(const char *text, size_t size) {
    off_t length = lseek(trace.fd, 0, SEEK_END);
    off_t at = length ? length - (off_t)strlen(CLOSING) : (off_t)strlen(OPENING);
    if ((length || write_at(OPENING, strlen(OPENING), 0)) && write_at(text, size, at))
        return true;
    int error = errno;
    if (!ftruncate(trace.fd, length) && length)
        write_at(CLOSING, strlen(CLOSING), at);
    errno = error;
    return false;
}

static void flush(void) {
    char *text = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);
    if (out) {
        write_rings(out);
        (void)fputs(CLOSING, out);
    }
    if (!out || fclose(out) || !lock_file(F_OFD_SETLKW, BYTE_WRITING, F_WRLCK) ||
        !append(text, size))
        log_line(LOG_WARN, "cannot add to the trace %s: %m", file_name);
    lock_file(F_OFD_SETLK, BYTE_WRITING, F_UNLCK);
    free(text);
}

__attribute__((destructor)) static void flush_at_exit(void) {
    if (pthread_mutex_lock(&lock) != 0)
        return; /* a signal's handler has interrupted this thread's own use of it */
    if (trace.users)
        flush();
    pthread_mutex_unlock(&lock);
}

/* ---- Joining ---- */

/* The closest of a few readings, since a thread can be put aside between two. */
static int64_t read_wall_offset(void) {
    int64_t best = INT64_MIN;
    for (int i = 0; i < 4; i++) {
        struct timespec wall;
        clock_gettime(CLOCK_REALTIME, &wall);
        int64_t offset = (int64_t)((uint64_t)wall.tv_sec * SECOND + wall.tv_nsec - clock_now());
        best = offset > best ? offset : best;
    }
    return best;
}

/* A forked child has its parent's events and locks, but not its other threads or its descriptor. */
static void forget_parent(void) {
    lock = (pthread_mutex_t)PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
    for (struct ring *ring = trace.rings; ring; ring = ring->next) {
        pthread_mutex_init(&ring->lock, NULL);
        ring->orphaned = ring != pthread_getspecific(own_ring);
        ring->count = 0;
    }
    trace.users = 0;
    trace.fd = -1;
}

static void set_up(void) {
    pthread_key_create(&own_ring, orphan);
    pthread_atfork(NULL, NULL, forget_parent);
    trace.wall_offset = read_wall_offset();
}

static weft_status open_file(const char *path) {
    fd_close(&trace.fd);
    (void)snprintf(file_name, sizeof file_name, "%s", path);
    fd_begin();
    trace.fd = fd_end(open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666));
    if (trace.fd >= 0 && lock_file(F_OFD_SETLKW, BYTE_WRITING, F_WRLCK) &&
        (!lock_file(F_OFD_SETLK, BYTE_ALIVE, F_WRLCK) || !ftruncate(trace.fd, 0)) &&
        lock_file(F_OFD_SETLK, BYTE_ALIVE, F_RDLCK) &&
        lock_file(F_OFD_SETLK, BYTE_WRITING, F_UNLCK))
        return WEFT_OK;
    fd_close(&trace.fd);
    error_write_errno("cannot write the trace %s", path);
    return error_set(WEFT_ERR_INVALID, "%s; WEFT_TRACE needs a plain file that can be locked",
                     weft_last_error());
}

weft_status trace_join(const char *path, int rank) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    weft_status status = WEFT_OK;
    pthread_once(&once, set_up);
    pthread_mutex_lock(&lock);
    /* The file stays open between users, or a second would take the first's events for old ones. */
    if (!trace.users && (trace.fd < 0 || strcmp(path, file_name) != 0))
        status = open_file(path);
    trace.users += status == WEFT_OK;
    trace.rank = rank;
    pthread_mutex_unlock(&lock);
    return status;
}

void trace_leave(void) {
    pthread_mutex_lock(&lock);
    if (!--trace.users)
        flush();
    pthread_mutex_unlock(&lock);
}
