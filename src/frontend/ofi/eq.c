/* Event queues. Any thread may use one, and reading it makes progress on its endpoints. */
#include "provider.h"

struct event {
    struct chain link;
    uint32_t kind;
    const struct fid *fid; /* NULL if the program wrote it */
    struct fi_info *info;  /* ours until the event has been read */
    struct fi_eq_err_entry error;
    size_t size; /* a reader's buffer may cut it short */
    _Alignas(8) char bytes[];
};

static struct event *event_new(struct eq *eq, uint32_t kind, const struct fid *fid,
                               const void *head, size_t head_size, const void *rest, size_t size) {
    struct event *event = calloc(1, sizeof *event + head_size + size + 1);
    if (!event) {
        pthread_mutex_lock(&eq->lock);
        eq->overrun = true;
        pthread_mutex_unlock(&eq->lock);
        return NULL;
    }
    *event = (struct event){.kind = kind, .fid = fid, .size = head_size + size};
    if (head_size)
        memcpy(event->bytes, head, head_size);
    if (size)
        memcpy(event->bytes + head_size, rest, size);
    return event;
}

static bool append(struct eq *eq, struct chain *chain, struct event *event) {
    pthread_mutex_lock(&eq->lock);
    if (event)
        chain_append(chain, &event->link);
    waiter_notify(&eq->waiter);
    pthread_mutex_unlock(&eq->lock);
    return event;
}

void eq_add(struct eq *eq, uint32_t kind, struct fi_eq_entry entry) {
    append(eq, &eq->events, event_new(eq, kind, entry.fid, &entry, sizeof entry, NULL, 0));
}

bool eq_add_connection(struct eq *eq, uint32_t kind, struct fid *fid, struct fi_info *info,
                       const void *data, size_t size) {
    struct fi_eq_cm_entry entry = {fid, info};
    struct event *event = event_new(eq, kind, fid, &entry, sizeof entry, data, size);
    if (event)
        event->info = info;
    else
        fi_freeinfo(info);
    return append(eq, &eq->events, event);
}

void eq_add_error(struct eq *eq, struct fi_eq_entry entry, int error, weft_status status,
                  const void *data, size_t size) {
    struct event *event = event_new(eq, 0, entry.fid, NULL, 0, data, size);
    if (event)
        event->error = (struct fi_eq_err_entry){
            entry.fid, entry.context, entry.data, error, status, size ? event->bytes : NULL, size};
    append(eq, &eq->errors, event);
}

/* With NULL, all of them. */
static void drop_events(struct chain *chain, const struct fid *fid) {
    for (struct chain *link = chain->next, *next; link != chain; link = next) {
        struct event *event = (struct event *)link;
        next = link->next;
        if (!fid || event->fid == fid) {
            chain_remove(link);
            fi_freeinfo(event->info);
            free(event);
        }
    }
}

void eq_forget(struct eq *eq, const struct fid *fid) {
    pthread_mutex_lock(&eq->lock);
    drop_events(&eq->events, fid);
    drop_events(&eq->errors, fid);
    pthread_mutex_unlock(&eq->lock);
}

struct goal {
    struct eq *eq;
    uint32_t *kind;
    void *buffer;
    size_t size;
    uint64_t flags;
    ssize_t result;
};

static ssize_t take_event(const struct goal *goal, struct event *event) {
    size_t size = event->size < goal->size ? event->size : goal->size;
    if (event->info && size < sizeof(struct fi_eq_cm_entry))
        return -FI_ETOOSMALL;
    if (goal->kind)
        *goal->kind = event->kind;
    if (size)
        memcpy(goal->buffer, event->bytes, size);
    if (!(goal->flags & FI_PEEK)) {
        chain_remove(&event->link);
        free(event);
    }
    return (ssize_t)size;
}

static bool take(void *argument) {
    struct goal *goal = argument;
    struct eq *eq = goal->eq;
    if (goal->result != -FI_EAGAIN)
        return true;
    pthread_mutex_lock(&eq->lock);
    goal->result = !chain_empty(&eq->errors)   ? -FI_EAVAIL
                   : !chain_empty(&eq->events) ? take_event(goal, (struct event *)eq->events.next)
                   : eq->overrun               ? -FI_EOVERRUN
                                               : -FI_EAGAIN;
    pthread_mutex_unlock(&eq->lock);
    return goal->result != -FI_EAGAIN;
}

static ssize_t eq_read(struct fid_eq *fid, uint32_t *kind, void *buffer, size_t size,
                       uint64_t flags) {
    struct goal goal = {(struct eq *)fid, kind, buffer, size, flags, -FI_EAGAIN};
    waiter_wait(&goal.eq->waiter, 0, take, &goal);
    return goal.result;
}

static ssize_t eq_wait(struct fid_eq *fid, uint32_t *kind, void *buffer, size_t size,
                       int timeout_ms, uint64_t flags) {
    struct goal goal = {(struct eq *)fid, kind, buffer, size, flags, -FI_EAGAIN};
    if (goal.eq->waiter.kind == FI_WAIT_NONE)
        return refuse(FI_ENOSYS, "the event queue was opened with FI_WAIT_NONE");
    waiter_wait(&goal.eq->waiter, timeout_ms, take, &goal);
    return goal.result;
}

static void give_error(uint32_t version, const struct event *event, struct fi_eq_err_entry *entry) {
    bool has_size = version >= FI_VERSION(1, 5);
    void *room = has_size && entry->err_data_size ? entry->err_data : NULL;
    size_t size = room && entry->err_data_size < event->size ? entry->err_data_size : event->size;
    memcpy(entry, &event->error, offsetof(struct fi_eq_err_entry, err_data_size));
    if (room)
        entry->err_data = memcpy(room, event->bytes, size);
    /* All but a rejection's data is an error string, which stays terminated. */
    if (room && size && event->error.prov_errno != WEFT_ERR_REJECTED)
        ((char *)room)[size - 1] = 0;
    if (has_size)
        entry->err_data_size = size;
}

static ssize_t eq_read_error(struct fid_eq *fid, struct fi_eq_err_entry *entry, uint64_t flags) {
    struct eq *eq = (struct eq *)fid;
    pthread_mutex_lock(&eq->lock);
    struct event *event = chain_empty(&eq->errors) ? NULL : (struct event *)eq->errors.next;
    if (event)
        give_error(eq->fabric->fid.api_version, event, entry);
    if (event && !(flags & FI_PEEK)) {
        chain_remove(&event->link);
        free(eq->last_error);
        eq->last_error = event;
    }
    pthread_mutex_unlock(&eq->lock);
    return event ? (ssize_t)sizeof *entry : -FI_EAGAIN;
}

static ssize_t eq_write(struct fid_eq *fid, uint32_t kind, const void *buffer, size_t size,
                        uint64_t flags) {
    struct eq *eq = (struct eq *)fid;
    if (!eq->writable)
        return refuse(FI_EINVAL, "the event queue was opened without FI_WRITE");
    return append(eq, &eq->events, event_new(eq, kind, NULL, buffer, size, NULL, 0)) ? (ssize_t)size
                                                                                     : -FI_ENOMEM;
}

static const char *eq_explain(struct fid_eq *fid, int status, const void *data, char *buffer,
                              size_t size) {
    return error_text(status, status == WEFT_ERR_REJECTED ? NULL : data, buffer, size);
}

static bool eq_ready(struct waiter *waiter) {
    struct eq *eq = OWNER(waiter, struct eq, waiter);
    pthread_mutex_lock(&eq->lock);
    bool ready = !chain_empty(&eq->events) || !chain_empty(&eq->errors) || eq->overrun;
    pthread_mutex_unlock(&eq->lock);
    return ready;
}

static int eq_control(struct fid *fid, int command, void *argument) {
    return waiter_control(&((struct eq *)fid)->waiter, command, argument);
}

static int eq_close(struct fid *fid) {
    struct eq *eq = (struct eq *)fid;
    if (eq->waiter.users)
        return refuse(FI_EBUSY, "the event queue is still bound to another object");
    waiter_close(&eq->waiter);
    eq_forget(eq, NULL);
    eq->fabric->users--;
    free(eq->last_error);
    free(eq);
    return 0;
}

int eq_open(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **opened,
            void *context) {
    static struct fi_ops fid_ops = FID_OPS(eq_close, no_bind, eq_control);
    static struct fi_ops_eq ops = {sizeof ops, eq_read, eq_read_error,
                                   eq_write,   eq_wait, eq_explain};
    if (!attr || (attr->flags & ~(FI_WRITE | FI_AFFINITY)))
        return refuse(FI_EINVAL, "an event queue takes no flags but FI_WRITE and FI_AFFINITY");
    struct eq *eq = malloc(sizeof *eq);
    if (!eq)
        return -FI_ENOMEM;
    *eq = (struct eq){.fid = {{FI_CLASS_EQ, context, &fid_ops}, &ops},
                      .fabric = (struct fabric *)fabric,
                      .guard = {true, PTHREAD_MUTEX_INITIALIZER},
                      .lock = PTHREAD_MUTEX_INITIALIZER,
                      .writable = attr->flags & FI_WRITE};
    chain_init(&eq->events);
    chain_init(&eq->errors);
    int error = waiter_open(&eq->waiter, &eq->guard, attr->wait_obj, attr->wait_set, eq_ready);
    if (error) {
        free(eq);
        return error;
    }
    eq->fabric->users++;
    *opened = &eq->fid;
    return 0;
}
