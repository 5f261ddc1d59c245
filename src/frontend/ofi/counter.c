/* Counters of operations that have succeeded and failed. */
#include "provider.h"

static uint64_t read_value(struct counter *counter, const uint64_t *value) {
    guard_enter(counter->waiter.guard);
    waiter_progress(&counter->waiter);
    uint64_t result = *value;
    guard_leave(counter->waiter.guard);
    return result;
}

static uint64_t counter_read(struct fid_cntr *fid) {
    struct counter *counter = (struct counter *)fid;
    return read_value(counter, &counter->successes);
}

static uint64_t counter_read_failures(struct fid_cntr *fid) {
    struct counter *counter = (struct counter *)fid;
    return read_value(counter, &counter->failures);
}

static int change(struct fid_cntr *fid, bool successes, bool add, uint64_t amount) {
    struct counter *counter = (struct counter *)fid;
    uint64_t *value = successes ? &counter->successes : &counter->failures;
    guard_enter(counter->waiter.guard);
    *value = amount + (add ? *value : 0);
    counter->changed = true;
    waiter_notify(&counter->waiter);
    guard_leave(counter->waiter.guard);
    return 0;
}

static int counter_add(struct fid_cntr *fid, uint64_t amount) {
    return change(fid, true, true, amount);
}

static int counter_set(struct fid_cntr *fid, uint64_t amount) {
    return change(fid, true, false, amount);
}

static int counter_add_failures(struct fid_cntr *fid, uint64_t amount) {
    return change(fid, false, true, amount);
}

static int counter_set_failures(struct fid_cntr *fid, uint64_t amount) {
    return change(fid, false, false, amount);
}

struct goal {
    struct counter *counter;
    uint64_t threshold, failures;
    int result;
};

static bool reached(void *argument) {
    struct goal *goal = argument;
    goal->result = goal->counter->successes >= goal->threshold ? 0
                   : goal->counter->failures != goal->failures ? -FI_EAVAIL
                                                               : -FI_ETIMEDOUT;
    return goal->result != -FI_ETIMEDOUT;
}

static int counter_wait(struct fid_cntr *fid, uint64_t threshold, int timeout_ms) {
    struct counter *counter = (struct counter *)fid;
    if (counter->waiter.kind == FI_WAIT_NONE)
        return refuse(FI_EINVAL, "the counter was opened with FI_WAIT_NONE");
    guard_enter(counter->waiter.guard);
    struct goal goal = {counter, threshold, counter->failures, 0};
    guard_leave(counter->waiter.guard);
    waiter_wait(&counter->waiter, timeout_ms, reached, &goal);
    return goal.result;
}

static bool counter_ready(struct waiter *waiter) {
    struct counter *counter = OWNER(waiter, struct counter, waiter);
    bool changed = counter->changed;
    counter->changed = false;
    return changed;
}

static int counter_control(struct fid *fid, int command, void *argument) {
    return waiter_control(&((struct counter *)fid)->waiter, command, argument);
}

static int counter_close(struct fid *fid) {
    struct counter *counter = (struct counter *)fid;
    if (counter->waiter.users)
        return refuse(FI_EBUSY, "the counter is still bound to another object");
    waiter_close(&counter->waiter);
    counter->domain->users--;
    free(counter);
    return 0;
}

int counter_open(struct fid_domain *domain, struct fi_cntr_attr *attr, struct fid_cntr **opened,
                 void *context) {
    static struct fi_ops fid_ops = FID_OPS(counter_close, no_bind, counter_control);
    static struct fi_ops_cntr ops = {
        sizeof ops,  counter_read, counter_read_failures, counter_add,
        counter_set, counter_wait, counter_add_failures,  counter_set_failures};
    if (!attr || attr->flags || attr->events != FI_CNTR_EVENTS_COMP)
        return refuse(FI_EINVAL, "a counter counts completions, and takes no flags");
    struct counter *counter = malloc(sizeof *counter);
    if (!counter)
        return -FI_ENOMEM;
    *counter = (struct counter){.fid = {{FI_CLASS_CNTR, context, &fid_ops}, &ops},
                                .domain = (struct domain *)domain};
    int error = waiter_open(&counter->waiter, &counter->domain->guard, attr->wait_obj,
                            attr->wait_set, counter_ready);
    if (error) {
        free(counter);
        return error;
    }
    counter->domain->users++;
    *opened = &counter->fid;
    return 0;
}
