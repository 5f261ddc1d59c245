/* Runs all members' plans together, one pipeline at a time. A send and its receive end at the same
 * moment, which is the least that a transport allows. */
#include "coll/plan/checker.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/map.h"
#include "coll/plan/races.h"

/* Comparing all pairs of steps is slow. Above 64 members, long plans are compared at a sample. */
enum { LONG_PLAN = 256, LONG_PLAN_SAMPLE = 16 };

static char first_flaw[200];

bool flaw(const char *format, ...) {
    va_list args;
    va_start(args, format);
    if (!first_flaw[0])
        (void)vsnprintf(first_flaw, sizeof first_flaw, format, args);
    va_end(args);
    return false;
}

const char *trial_flaw(void) {
    return first_flaw;
}

struct runner {
    struct plan *plans;
    uint64_t fragments, fragment;
    uint32_t *waits, left;
    const char *exposed;
    uint64_t exposed_bytes;
    /* In an empty call, a set for each step: the members that have called before it can end. */
    uint64_t *heard;
};

/* A step of the current plan of a member, as one word that is never 0. */
typedef uintptr_t task;

struct tasks {
    task *at;
    size_t count, room;
};

struct proof {
    struct model model;
    struct runner *runners;
    size_t words; /* of a set of members; 0 unless the call is empty */
    struct tasks ready;
    struct tasks gets;    /* put off, to show an owner that ends too early */
    struct map unmatched; /* by sender, receiver and tag */
};

static void push(struct tasks *tasks, int member, uint32_t index) {
    if (tasks->count == tasks->room) {
        tasks->room = 2 * tasks->room + 64;
        task *at = realloc(tasks->at, tasks->room * sizeof *at);
        assert_non_null(at);
        tasks->at = at;
    }
    tasks->at[tasks->count++] = (task)(member + 1) << 32 | index;
}

static int member_of(task task) {
    return (int)(task >> 32) - 1;
}

static const struct plan_step *step_of(const struct proof *proof, task task) {
    const struct runner *runner = &proof->runners[member_of(task)];
    return &runner->plans[runner->fragment].steps[(uint32_t)task];
}

static void *address(const struct proof *proof, task task, struct plan_ref ref) {
    return plan_address(proof->model.members[member_of(task)].bases, ref);
}

static uint64_t *heard_by(const struct proof *proof, int member, uint32_t index) {
    return proof->runners[member].heard + index * proof->words;
}

static void hear(const struct proof *proof, uint64_t *to, const uint64_t *from) {
    for (size_t word = 0; word < proof->words; word++)
        to[word] |= from[word];
}

static void begin(struct proof *proof, int member, uint64_t fragment) {
    struct runner *runner = &proof->runners[member];
    runner->exposed = NULL;
    while (fragment < runner->fragments && !runner->plans[fragment].step_count)
        fragment += PLAN_PIPELINES;
    runner->fragment = fragment;
    if (fragment >= runner->fragments)
        return;
    const struct plan *plan = &runner->plans[fragment];
    memset(proof->model.members[member].bases[PLAN_SCRATCH], 0xff, plan->scratch);
    runner->left = plan->step_count;
    for (uint32_t index = 0; index < plan->step_count; index++)
        if (!(runner->waits[index] = plan->steps[index].waits))
            push(&proof->ready, member, index);
}

static void end(struct proof *proof, task task) {
    int member = member_of(task);
    struct runner *runner = &proof->runners[member];
    const struct plan *plan = &runner->plans[runner->fragment];
    const struct plan_step *step = step_of(proof, task);
    for (uint32_t at = step->next_first; at < step->next_first + step->next_count; at++) {
        if (proof->words)
            hear(proof, heard_by(proof, member, plan->next[at]),
                 heard_by(proof, member, (uint32_t)task));
        if (--runner->waits[plan->next[at]] == 0)
            push(&proof->ready, member, plan->next[at]);
    }
    if (--runner->left == 0)
        begin(proof, member, runner->fragment + PLAN_PIPELINES);
}

static bool meet(struct proof *proof, task own) {
    const struct plan_step *step = step_of(proof, own);
    int member = member_of(own);
    int peer = model_member_of(&proof->model, step->peer);
    if (peer < 0 || peer == member)
        return flaw("member %d talks to rank %d", member, step->peer);
    bool sends = step->kind == PLAN_SEND;
    uint64_t key = (uint64_t)(sends ? member : peer) << 48 |
                   (uint64_t)(sends ? peer : member) << 32 | step->tag;
    task other = (task)map_get(&proof->unmatched, key);
    if (!other) {
        assert_true(map_put(&proof->unmatched, key, (void *)own));
        return true;
    }
    map_remove(&proof->unmatched, key);
    if (member_of(other) != peer || step_of(proof, other)->length != step->length)
        return flaw("members %d and %d disagree about a message", member, peer);
    task send = sends ? own : other;
    task receive = sends ? other : own;
    if (step->length)
        memcpy(address(proof, receive, step_of(proof, receive)->to),
               address(proof, send, step_of(proof, send)->a), step->length);
    if (proof->words) {
        uint64_t *heard = heard_by(proof, member_of(receive), (uint32_t)receive);
        hear(proof, heard, heard_by(proof, member_of(send), (uint32_t)send));
        heard[member_of(send) / 64] |= 1ULL << member_of(send) % 64;
    }
    end(proof, send);
    end(proof, receive);
    return true;
}

/* A member's key is its number. */
static bool get(struct proof *proof, task task) {
    const struct plan_step *step = step_of(proof, task);
    int peer = model_member_of(&proof->model, step->peer);
    uint64_t key;
    memcpy(&key, address(proof, task, step->a), sizeof key);
    if (peer < 0 || key != (uint64_t)peer || !proof->runners[peer].exposed ||
        step->value + step->length > proof->runners[peer].exposed_bytes)
        return flaw("member %d reads what rank %d does not expose", member_of(task), step->peer);
    memcpy(address(proof, task, step->to), proof->runners[peer].exposed + step->value,
           step->length);
    end(proof, task);
    return true;
}

static bool start(struct proof *proof, task task) {
    const struct plan_step *step = step_of(proof, task);
    int member = member_of(task);
    if (step->kind <= PLAN_RECEIVE)
        return meet(proof, task);
    if (step->kind == PLAN_GET) {
        push(&proof->gets, member, (uint32_t)task);
        return true;
    }
    if (step->kind == PLAN_EXPOSE) {
        proof->runners[member].exposed = address(proof, task, step->a);
        proof->runners[member].exposed_bytes = step->length;
        memcpy(address(proof, task, step->to), &(uint64_t){(uint64_t)member}, sizeof(uint64_t));
    } else if (!plan_step_run(step, proof->model.members[member].bases, &proof->model.reducer)) {
        return flaw("member %d expects another count of rank %d", member, step->peer);
    }
    end(proof, task);
    return true;
}

static bool run_pipeline(struct proof *proof, unsigned pipeline) {
    int size = proof->model.trial->size;
    for (int member = 0; member < size; member++)
        begin(proof, member, pipeline);
    while (proof->ready.count || proof->gets.count)
        if (proof->ready.count ? !start(proof, proof->ready.at[--proof->ready.count])
                               : !get(proof, proof->gets.at[--proof->gets.count]))
            return false;
    for (int member = 0; member < size; member++)
        if (proof->runners[member].fragment < proof->runners[member].fragments)
            return flaw("deadlock: member %d has %u steps left", member,
                        proof->runners[member].left);
    return true;
}

/* With no data, what a call is for is that `member` ends only after `other` has called. */
static bool must_hear(const struct trial *trial, int member, int other) {
    switch (trial->kind) {
    case COLL_FANIN:
    case COLL_REDUCE:
    case COLL_GATHER:
    case COLL_GATHERV:
        return member == trial->root;
    case COLL_FANOUT:
    case COLL_BROADCAST:
    case COLL_SCATTER:
    case COLL_SCATTERV:
        return other == trial->root;
    case COLL_SCAN:
        return other < member;
    default:
        return true;
    }
}

static bool all_have_heard(const struct proof *proof) {
    const struct trial *trial = proof->model.trial;
    for (int member = 0; proof->words && member < trial->size; member++) {
        uint64_t *heard = heard_by(proof, member, 0);
        for (uint32_t index = 1; index < proof->runners[member].plans[0].step_count; index++)
            hear(proof, heard, heard_by(proof, member, index));
        for (int other = 0; other < trial->size; other++)
            if (other != member && must_hear(trial, member, other) &&
                !(heard[other / 64] >> other % 64 & 1))
                return flaw("member %d may end before member %d has called", member, other);
    }
    return true;
}

/* Returns the memory that it took. */
static uint64_t prepare(struct proof *proof, int member) {
    const struct trial *trial = proof->model.trial;
    struct model_member *self = &proof->model.members[member];
    struct runner *runner = &proof->runners[member];
    runner->fragments = plan_fragments(&self->spec);
    runner->plans = calloc(runner->fragments, sizeof *runner->plans);
    assert_non_null(runner->plans);
    uint64_t bytes = self->bytes[PLAN_IN] + self->bytes[PLAN_OUT];
    uint64_t steps = 1;
    for (uint64_t fragment = 0; fragment < runner->fragments; fragment++) {
        struct plan *plan = &runner->plans[fragment];
        assert_ok(plan_build(plan, &self->spec, fragment));
        if (trial->spoil)
            trial->spoil(plan, member);
        bytes += plan->step_count * sizeof *plan->steps + plan->next_count * sizeof *plan->next;
        steps = max_u64(steps, plan->step_count);
        self->bytes[PLAN_SCRATCH] = max_u64(self->bytes[PLAN_SCRATCH], plan->scratch);
    }
    self->bases[PLAN_SCRATCH] = malloc(self->bytes[PLAN_SCRATCH] + 1);
    runner->waits = malloc(steps * sizeof *runner->waits);
    runner->heard = calloc(steps * proof->words + 1, sizeof *runner->heard);
    assert_true(self->bases[PLAN_SCRATCH] && runner->waits && runner->heard);
    return bytes + self->bytes[PLAN_SCRATCH] + steps * proof->words * sizeof *runner->heard;
}

static bool member_is_sound(const struct proof *proof, int member) {
    const struct model_member *self = &proof->model.members[member];
    const struct runner *runner = &proof->runners[member];
    int size = proof->model.trial->size;
    bool sampled = size <= 64 || member % (size / LONG_PLAN_SAMPLE) == 0;
    if (!plans_are_sound(self, runner->plans, runner->fragments))
        return false;
    for (const struct plan *plan = runner->plans; plan < runner->plans + runner->fragments; plan++)
        if ((sampled || plan->step_count < LONG_PLAN) && !plan_is_ordered(self, plan))
            return false;
    return true;
}

static enum verdict prove(struct proof *proof, uint64_t most_bytes) {
    int size = proof->model.trial->size;
    uint64_t bytes = 0;
    for (int member = 0; member < size; member++) {
        model_make(&proof->model, member);
        if (!algorithm_fits(&proof->model.members[member].spec))
            return UNFIT;
        bytes += prepare(proof, member);
        /* The first few members tell what all will take, but for the root of a linear plan. */
        if (bytes > most_bytes || (member == 63 && bytes / 64 * (uint64_t)size > most_bytes))
            return TOO_LARGE;
        if (!member_is_sound(proof, member))
            return REFUTED;
    }
    for (unsigned pipeline = 0; pipeline < PLAN_PIPELINES; pipeline++)
        if (!run_pipeline(proof, pipeline))
            return REFUTED;
    return all_have_heard(proof) && model_holds(&proof->model) ? PROVED : REFUTED;
}

enum verdict trial_check(const struct trial *trial, uint64_t most_bytes) {
    struct proof proof = {
        .runners = calloc((size_t)trial->size, sizeof *proof.runners),
        .words = trial->count ? 0 : (size_t)trial->size / 64 + 1,
    };
    assert_non_null(proof.runners);
    first_flaw[0] = '\0';
    model_open(&proof.model, trial);
    enum verdict verdict = prove(&proof, most_bytes);
    for (struct runner *runner = proof.runners; runner < proof.runners + trial->size; runner++) {
        for (uint64_t fragment = 0; fragment < runner->fragments; fragment++)
            plan_free(&runner->plans[fragment]);
        free(runner->plans);
        free(runner->waits);
        free(runner->heard);
    }
    model_close(&proof.model);
    map_free(&proof.unmatched);
    free(proof.ready.at);
    free(proof.gets.at);
    free(proof.runners);
    return verdict;
}

enum verdict trial_prove(const struct trial *trial, uint64_t most_bytes) {
    enum verdict verdict = trial_check(trial, most_bytes);
    if (verdict == REFUTED)
        test_fail("%s by %s radix=%d fragment=%" PRIu64 " on %d members, root %d, count %" PRIu64
                  "%s, flavour %d, spread %d by %d: %s",
                  coll_kind_name(trial->kind), algorithm_name(trial->choice.algorithm),
                  trial->choice.radix, trial->choice.fragment, trial->size, trial->root,
                  trial->count, trial->in_place ? ", in place" : "", trial->flavour, trial->spread,
                  trial->per_host, trial_flaw());
    return verdict;
}

struct trial trial_draw(enum coll_kind kind, enum algorithm algorithm, int size, uint64_t count) {
    static const int radices[] = {0, 0, 2, 3, 4, 5, 8, PLAN_RADIX_MAX};
    bool levels = algorithm == ALGO_LEADERS || algorithm == ALGO_MULTI_LEADER;
    struct trial trial = {.kind = kind, .choice.algorithm = algorithm, .size = size};
    trial.count = kind < COLL_BROADCAST ? 0 : count;
    trial.choice.radix = radices[random_below(COUNT_OF(radices))];
    trial.root = (int)random_below((uint64_t)size);
    trial.in_place = random_below(2);
    trial.flavour = (enum flavour)random_below(FLAVOURS);
    trial.spread = (enum spread)(levels + random_below(SPREADS - levels));
    trial.per_host = 2 + (int)random_below(7);
    while (algorithm == ALGO_MULTI_LEADER && size % trial.per_host && trial.per_host < size)
        trial.per_host++;
    trial.seed = random_u64();
    return trial;
}

/* Gives up on an algorithm that no draw suits, as multi-leader on a prime number of members. */
static void prove_count(enum coll_kind kind, enum algorithm algorithm, int size, uint64_t count,
                        bool cut) {
    bool reduces = kind == COLL_REDUCE || kind == COLL_ALLREDUCE || kind >= COLL_REDUCE_SCATTER;
    for (int draws = 0; draws < 20; draws++) {
        struct trial trial = trial_draw(kind, algorithm, size, count);
        if (cut) /* into more fragments than there are pipelines */
            trial.choice.fragment = (count / 7 + 1) * (reduces ? 32 : MODEL_GRAIN);
        if (trial_prove(&trial, UINT64_MAX) == PROVED)
            return;
    }
    assert_true(algorithm == ALGO_MULTI_LEADER || (algorithm == ALGO_NEIGHBOUR && size % 2) ||
                (algorithm == ALGO_LEADERS && size < 5));
}

void prove_team(int size, int rounds) {
    for (enum coll_kind kind = 0; kind < COLL_KINDS; kind++) {
        bool vector = kind <= COLL_ALLREDUCE || kind == COLL_SCAN;
        uint64_t longer = vector ? 3 * (uint64_t)size + 1 : kind == COLL_ALLTOALLV ? 30 : 6;
        for (enum algorithm algorithm = 0; algorithm < ALGO_COUNT; algorithm++) {
            for (int round = 0; round < rounds && algorithm_serves(algorithm, kind); round++) {
                prove_count(kind, algorithm, size, 0, false);
                prove_count(kind, algorithm, size, vector ? random_below(size) + 1 : 1, false);
                prove_count(kind, algorithm, size, longer, false);
                prove_count(kind, algorithm, size, longer, true);
                /* Hierarchies change their method for long vectors. */
                if (kind == COLL_ALLREDUCE && algorithm >= ALGO_LEADERS)
                    prove_count(kind, algorithm, size, 6000, false);
            }
        }
    }
}
