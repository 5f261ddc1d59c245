/* Completion queues: a ring that grows, with errors in their place among the other entries. */
#include "provider.h"

enum { FIRST_SIZE = 256, THRESHOLD_MAX = 1 << 20 };

bool cq_grow(struct cq *cq) {
    size_t size = cq->mask + 1;
    struct completion *ring = reallocarray(cq->ring, 2 * size, sizeof *ring);
    if (!ring) {
        cq->overrun = true;
        return false;
    }
    memcpy(ring + size, ring, size * sizeof *ring); /* each entry is now at both of its places */
    cq->ring = ring;
    cq->mask = 2 * size - 1;
    return true;
}

/* These come with no error string: some programs read them into an entry whose err_data is not set.
 */
static bool error_is_routine(int error) {
    return error == FI_ECANCELED || error == FI_ENOMSG || error == FI_ETRUNC;
}

void cq_add_error(struct cq *cq, struct completion completion, int error, weft_status status,
                  size_t overflow, const char *error_string) {
    if (!cq || (cq_is_full(cq) && !cq_grow(cq)))
        return;
    if (error_is_routine(error))
        error_string = "";
    size_t size = strlen(error_string) + 1;
    if (!(completion.failure = malloc(sizeof *completion.failure + size))) {
        cq->overrun = true;
        return;
    }
    *completion.failure = (struct failure){error, status, overflow};
    memcpy(completion.failure->error_string, error_string, size);
    cq_append(cq, completion);
}

static ALWAYS_INLINE ssize_t take(struct cq *cq, char *to, size_t most, fi_addr_t *sources) {
    if (cq->head == cq->tail)
        return UNLIKELY(cq->overrun) ? -FI_EOVERRUN : -FI_EAGAIN;
    if (UNLIKELY(cq->ring[cq->head & cq->mask].failure))
        return -FI_EAVAIL;
    size_t count = 0;
    for (; count < most && cq->head != cq->tail; count++, cq->head++, to += cq->entry_size) {
        const struct completion *next = &cq->ring[cq->head & cq->mask];
        if (UNLIKELY(next->failure))
            break;
        if (cq->entry_size == sizeof next->entry)
            memcpy(to, &next->entry, sizeof next->entry);
        else
            memcpy(to, &next->entry, cq->entry_size);
        if (sources)
            sources[count] = next->source;
    }
    return (ssize_t)count;
}

static ALWAYS_INLINE ssize_t read_from(struct fid_cq *fid, void *entries, size_t most,
                                       fi_addr_t *sources) {
    struct cq *cq = (struct cq *)fid;
    guard_enter(cq->waiter.guard);
    /* A queue that is never empty must not starve what arrives. */
    if (cq->head == cq->tail || !most || ++cq->reads % CALLS_PER_PROGRESS == 0)
        waiter_progress(&cq->waiter);
    ssize_t result = take(cq, entries, most, sources);
    guard_leave(cq->waiter.guard);
    return result;
}

static ssize_t cq_read(struct fid_cq *fid, void *entries, size_t most) {
    return read_from(fid, entries, most, NULL);
}

static ssize_t cq_read_from(struct fid_cq *fid, void *entries, size_t most, fi_addr_t *sources) {
    return read_from(fid, entries, most, sources);
}

static ssize_t cq_read_error(struct fid_cq *fid, struct fi_cq_err_entry *entry, uint64_t flags) {
    struct cq *cq = (struct cq *)fid;
    uint32_t version = cq->domain->fabric->fid.api_version;
    guard_enter(cq->waiter.guard);
    const struct completion *next = &cq->ring[cq->head & cq->mask];
    bool found = cq->head != cq->tail && next->failure;
    if (found) {
        cq->head++;
        free(cq->last_failure);
        cq->last_failure = next->failure;
        memcpy(entry, &next->entry, sizeof next->entry);
        entry->olen = next->failure->overflow;
        entry->err = next->failure->error;
        entry->prov_errno = next->failure->status;
        error_data_give(version, next->failure->error_string, &entry->err_data,
                        &entry->err_data_size);
        /* Version 1.20 added the source. */
        if (version >= FI_VERSION(1, 20))
            memcpy(&entry->err_data_size + 1, &next->source, sizeof next->source);
    }
    guard_leave(cq->waiter.guard);
    return found ? 1 : -FI_EAGAIN;
}

struct goal {
    struct cq *cq;
    size_t threshold, most;
    void *entries;
    fi_addr_t *sources;
    ssize_t result;
};

static bool has_failure(const struct cq *cq) {
    for (size_t at = cq->head; at != cq->tail; at++)
        if (cq->ring[at & cq->mask].failure)
            return true;
    return cq->overrun;
}

static bool reached(void *argument) {
    struct goal *goal = argument;
    struct cq *cq = goal->cq;
    if (goal->result != -FI_EAGAIN)
        return true;
    if (cq->tail - cq->head >= goal->threshold || has_failure(cq))
        goal->result = take(cq, goal->entries, goal->most, goal->sources);
    else if (cq->signalled && atomic_exchange(&cq->signalled, false))
        goal->result = -FI_ECANCELED;
    return goal->result != -FI_EAGAIN;
}

/* The manual makes the condition itself the number. Some providers take a pointer to one. */
static size_t threshold_of(const void *condition, size_t most) {
    size_t wanted =
        (size_t)condition <= THRESHOLD_MAX ? (size_t)condition : *(const size_t *)condition;
    return wanted < most ? wanted : most;
}

static ssize_t cq_wait_from(struct fid_cq *fid, void *entries, size_t most, fi_addr_t *sources,
                            const void *condition, int timeout_ms) {
    struct cq *cq = (struct cq *)fid;
    if (cq->waiter.kind == FI_WAIT_NONE)
        return refuse(FI_ENOSYS, "the completion queue was opened with FI_WAIT_NONE");
    size_t threshold = cq->has_threshold ? threshold_of(condition, most) : 1;
    struct goal goal = {cq, threshold ? threshold : 1, most, entries, sources, -FI_EAGAIN};
    if (waiter_wait(&cq->waiter, timeout_ms, reached, &goal))
        return cq_read_from(fid, entries, most, sources);
    return goal.result == -FI_ECANCELED ? -FI_EAGAIN : goal.result;
}

static ssize_t cq_wait(struct fid_cq *fid, void *entries, size_t most, const void *condition,
                       int timeout_ms) {
    return cq_wait_from(fid, entries, most, NULL, condition, timeout_ms);
}

static int cq_signal(struct fid_cq *fid) {
    struct cq *cq = (struct cq *)fid;
    cq->signalled = true;
    waiter_ring(&cq->waiter);
    return 0;
}

static const char *cq_explain(struct fid_cq *fid, int status, const void *data, char *buffer,
                              size_t size) {
    bool routine = error_is_routine(error_of(status)) || status == WEFT_AGAIN;
    return error_text(status, routine ? NULL : data, buffer, size);
}

static bool cq_ready(struct waiter *waiter) {
    struct cq *cq = OWNER(waiter, struct cq, waiter);
    return cq->head != cq->tail || cq->overrun || atomic_exchange(&cq->signalled, false);
}

static int cq_control(struct fid *fid, int command, void *argument) {
    return waiter_control(&((struct cq *)fid)->waiter, command, argument);
}

static int cq_close(struct fid *fid) {
    struct cq *cq = (struct cq *)fid;
    if (cq->waiter.users)
        return refuse(FI_EBUSY, "the completion queue is still bound to an endpoint or a poll set");
    waiter_close(&cq->waiter);
    for (; cq->head != cq->tail; cq->head++)
        free(cq->ring[cq->head & cq->mask].failure);
    cq->domain->users--;
    free(cq->last_failure);
    free(cq->ring);
    free(cq);
    return 0;
}

int cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **opened,
            void *context) {
    static struct fi_ops fid_ops = FID_OPS(cq_close, no_bind, cq_control);
    static struct fi_ops_cq ops = {sizeof ops, cq_read,      cq_read_from, cq_read_error,
                                   cq_wait,    cq_wait_from, cq_signal,    cq_explain};
    static const size_t entry_sizes[] = {[FI_CQ_FORMAT_UNSPEC] = sizeof(struct fi_cq_entry),
                                         [FI_CQ_FORMAT_CONTEXT] = sizeof(struct fi_cq_entry),
                                         [FI_CQ_FORMAT_MSG] = sizeof(struct fi_cq_msg_entry),
                                         [FI_CQ_FORMAT_DATA] = sizeof(struct fi_cq_data_entry),
                                         [FI_CQ_FORMAT_TAGGED] = sizeof(struct fi_cq_tagged_entry)};
    if (!attr || attr->format >= count_of(entry_sizes) || (attr->flags & ~FI_AFFINITY))
        return refuse(FI_EINVAL, "the completion queue's format or flags are unknown");
    struct cq *cq = malloc(sizeof *cq);
    if (!cq)
        return -FI_ENOMEM;
    *cq = (struct cq){.fid = {{FI_CLASS_CQ, context, &fid_ops}, &ops},
                      .ring = calloc(FIRST_SIZE, sizeof *cq->ring),
                      .mask = FIRST_SIZE - 1,
                      .entry_size = entry_sizes[attr->format],
                      .has_threshold = attr->wait_cond == FI_CQ_COND_THRESHOLD,
                      .domain = (struct domain *)domain};
    int error = cq->ring ? waiter_open(&cq->waiter, &cq->domain->guard, attr->wait_obj,
                                       attr->wait_set, cq_ready)
                         : -FI_ENOMEM;
    if (error) {
        free(cq->ring);
        free(cq);
        return error;
    }
    cq->domain->users++;
    *opened = &cq->fid;
    return 0;
}
