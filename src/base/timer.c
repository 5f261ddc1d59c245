/* A pairing heap: no timer is due before its parent. */
#include "base/timer.h"

static void attach(struct timer **from, struct timer *timer) {
    *from = timer;
    if (timer)
        timer->from = from;
}

/* Both are roots. The sibling of the result is left for the caller to set. */
static struct timer *meld(struct timer *a, struct timer *b) {
    if (!a || !b)
        return a ? a : b;
    struct timer *parent = b->due < a->due ? b : a;
    struct timer *child = parent == a ? b : a;
    attach(&child->sibling, parent->child);
    attach(&parent->child, child);
    return parent;
}

static struct timer *meld_siblings(struct timer *next) {
    struct timer *pairs = NULL;
    while (next) {
        struct timer *a = next;
        struct timer *b = a->sibling;
        next = b ? b->sibling : NULL;
        struct timer *pair = meld(a, b);
        pair->sibling = pairs;
        pairs = pair;
    }
    struct timer *root = NULL;
    while (pairs) {
        struct timer *pair = pairs;
        pairs = pair->sibling;
        root = meld(root, pair);
    }
    return root;
}

static void add_tree(struct timers *timers, struct timer *tree) {
    attach(&timers->first, meld(timers->first, tree));
    if (timers->first)
        timers->first->sibling = NULL;
}

void timer_start(struct timers *timers, struct timer *timer, uint64_t due,
                 void (*fire)(struct timer *timer)) {
    *timer = (struct timer){.due = due, .fire = fire};
    add_tree(timers, timer);
}

void timer_stop(struct timers *timers, struct timer *timer) {
    if (!timer_running(timer))
        return;
    attach(timer->from, timer->sibling);
    timer->from = NULL;
    add_tree(timers, meld_siblings(timer->child));
}

unsigned timers_fire(struct timers *timers, uint64_t now) {
    unsigned fired = 0;
    for (; timers->first && timers->first->due <= now; fired++) {
        struct timer *timer = timers->first;
        timer_stop(timers, timer);
        timer->fire(timer);
    }
    return fired;
}
