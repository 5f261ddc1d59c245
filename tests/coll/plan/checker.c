/* Runs all members' plans together, all pipelines at once. A send and its receive end at the same
 * moment, which is the least that a transport allows, and so does a stage at all members of a host.
 */
#include "coll/plan/checker.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/map.h"
#include "coll/plan/races.h"
#include "coll/plan/stages.h"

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

/* One pipeline of one member. */
struct runner {
    struct plan *plans; /* the member's, which its pipeline 0 owns */
    uint64_t fragments, fragment;
    void *bases[PLAN_SPACES];
    uint32_t *waits, left;
    const char *exposed;
    uint64_t exposed_bytes;
    uintptr_t stage; /* the task of a stage that is ready, or 0 */
    unsigned turn;   /* in pipeline 0: the pipeline whose stage is next */
    /* In an empty call, a set for each step: the members that have called before it can end. */
    uint64_t *heard;
};

/* A step of the current plan of a runner, as one word that is never 0. */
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

static void push(struct tasks *tasks, int runner, uint32_t index) {
    if (tasks->count == tasks->room) {
        tasks->room = 2 * tasks->room + 64;
        task *at = realloc(tasks->at, tasks->room * sizeof *at);
        assert_non_null(at);
        tasks->at = at;
    }
    tasks->at[tasks->count++] = (task)(runner + 1) << 32 | index;
}

static int runner_of(task task) {
    return (int)(task >> 32) - 1;
}

static int member_of(task task) {
    return runner_of(task) / PLAN_PIPELINES;
}

static struct runner *first_runner(const struct proof *proof, int member) {
    return &proof->runners[(size_t)member * PLAN_PIPELINES];
}

static const struct plan_step *step_of(const struct proof *proof, task task) {
    const struct runner *runner = &proof->runners[runner_of(task)];
    return &runner->plans[runner->fragment].steps[(uint32_t)task];
}

static void *address(const struct proof *proof, task task, struct plan_ref ref) {
    return plan_address(proof->runners[runner_of(task)].bases, ref);
}

static uint64_t *heard_by(const struct proof *proof, int member, uint32_t index) {
    return first_runner(proof, member)->heard + index * proof->words;
}

static void hear(const struct proof *proof, uint64_t *to, const uint64_t *from) {
    for (size_t word = 0; word < proof->words; word++)
        to[word] |= from[word];
}

static void begin(struct proof *proof, int which, uint64_t fragment) {
    struct runner *runner = &proof->runners[which];
    runner->exposed = NULL;
    while (fragment < runner->fragments && !runner->plans[fragment].step_count)
        fragment += PLAN_PIPELINES;
    runner->fragment = fragment;
    if (fragment >= runner->fragments)
        return;
    const struct plan *plan = &runner->plans[fragment];
    memset(runner->bases[PLAN_SCRATCH], 0xff, plan->scratch);
    runner->left = plan->step_count;
    for (uint32_t index = 0; index < plan->step_count; index++)
        if (!(runner->waits[index] = plan->steps[index].waits))
            push(&proof->ready, which, index);
}

static void end(struct proof *proof, task task) {
    int member = member_of(task);
    struct runner *runner = &proof->runners[runner_of(task)];
    const struct plan *plan = &runner->plans[runner->fragment];
    const struct plan_step *step = step_of(proof, task);
    for (uint32_t at = step->next_first; at < step->next_first + step->next_count; at++) {
        if (proof->words)
            hear(proof, heard_by(proof, member, plan->next[at]),
                 heard_by(proof, member, (uint32_t)task));
        if (--runner->waits[plan->next[at]] == 0)
            push(&proof->ready, runner_of(task), plan->next[at]);
    }
    if (--runner->left == 0)
        begin(proof, runner_of(task), runner->fragment + PLAN_PIPELINES);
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
    if (peer < 0 || key != (uint64_t)peer || !first_runner(proof, peer)->exposed ||
        step->value + step->length > first_runner(proof, peer)->exposed_bytes)
        return flaw("member %d reads what rank %d does not expose", member_of(task), step->peer);
    memcpy(address(proof, task, step->to), first_runner(proof, peer)->exposed + step->value,
           step->length);
    end(proof, task);
    return true;
}

static bool start(struct proof *proof, task task) {
    const struct plan_step *step = step_of(proof, task);
    int member = member_of(task);
    if (step->kind <= PLAN_RECEIVE)
        return meet(proof, task);
    if (step->kind == PLAN_STAGE) {
        proof->runners[runner_of(task)].stage = task;
        return true;
    }
    if (step->kind == PLAN_GET) {
        push(&proof->gets, runner_of(task), (uint32_t)task);
        return true;
    }
    if (step->kind == PLAN_EXPOSE) {
        first_runner(proof, member)->exposed = address(proof, task, step->a);
        first_runner(proof, member)->exposed_bytes = step->length;
        memcpy(address(proof, task, step->to), &(uint64_t){(uint64_t)member}, sizeof(uint64_t));
    } else if (!plan_step_run(step, proof->runners[runner_of(task)].bases, &proof->model.reducer)) {
        return flaw("member %d expects another count of rank %d", member, step->peer);
    }
    end(proof, task);
    return true;
}

/* The stage that is ready in the pipeline whose turn it is, or 0. */
static task next_stage(const struct proof *proof, int member) {
    struct runner *runners = first_runner(proof, member);
    for (int skips = 0; skips < PLAN_PIPELINES; skips++) {
        const struct runner *runner = &runners[runners->turn];
        if (runner->fragment < runner->fragments)
            return runner->stage;
        runners->turn = (runners->turn + 1) % PLAN_PIPELINES;
    }
    return 0;
}

static const struct plan_spec *stage_of(const struct proof *proof, task task) {
    const struct runner *runner = &proof->runners[runner_of(task)];
    return &runner->plans[runner->fragment].stages[step_of(proof, task)->value]->spec;
}

static void hear_stage(const struct proof *proof, const task *tasks, int size) {
    uint64_t *before = calloc((size_t)size * proof->words, sizeof *before);
    assert_non_null(before);
    for (int at = 0; at < size; at++) {
        int member = member_of(tasks[at]);
        hear(proof, before + at * proof->words, heard_by(proof, member, (uint32_t)tasks[at]));
        before[at * proof->words + member / 64] |= 1ULL << member % 64;
    }
    for (int at = 0; at < size; at++)
        for (int other = 0; other < size; other++)
            if (stage_hears(stage_of(proof, tasks[at]), at, other))
                hear(proof, heard_by(proof, member_of(tasks[at]), (uint32_t)tasks[at]),
                     before + other * proof->words);
    free(before);
}

/* Runs the host's next stage, if all its members are there. */
static bool run_stage(struct proof *proof, int host, bool *ran) {
    static task tasks[TRIAL_SIZE_MOST];
    static struct stage_part parts[TRIAL_SIZE_MOST];
    const struct grouping *hosts = &proof->model.placement.hosts;
    int size = hosts->start[host + 1] - hosts->start[host];
    for (int at = 0; at < size; at++) {
        if (!(tasks[at] = next_stage(proof, hosts->members[hosts->start[host] + at])))
            return true;
        const struct plan_step *step = step_of(proof, tasks[at]);
        parts[at] =
            (struct stage_part){stage_of(proof, tasks[at]), address(proof, tasks[at], step->a),
                                address(proof, tasks[at], step->to)};
    }
    if (!stage_run(parts, size))
        return false;
    if (proof->words)
        hear_stage(proof, tasks, size);
    for (int at = 0; at < size; at++) {
        unsigned *turn = &first_runner(proof, member_of(tasks[at]))->turn;
        *turn = (*turn + plan_stage_passes_turn(step_of(proof, tasks[at]))) % PLAN_PIPELINES;
        proof->runners[runner_of(tasks[at])].stage = 0;
        end(proof, tasks[at]);
    }
    return *ran = true;
}

static bool run_plans(struct proof *proof) {
    int runners = proof->model.trial->size * PLAN_PIPELINES;
    for (int which = 0; which < runners; which++)
        begin(proof, which, (uint64_t)which % PLAN_PIPELINES);
    for (bool ran = true; ran;) {
        while (proof->ready.count || proof->gets.count)
            if (proof->ready.count ? !start(proof, proof->ready.at[--proof->ready.count])
                                   : !get(proof, proof->gets.at[--proof->gets.count]))
                return false;
        ran = false;
        for (int host = 0; host < proof->model.placement.hosts.count; host++)
            if (!run_stage(proof, host, &ran))
                return false;
    }
    for (int which = 0; which < runners; which++)
        if (proof->runners[which].fragment < proof->runners[which].fragments)
            return flaw("deadlock: member %d has %u steps left", which / PLAN_PIPELINES,
                        proof->runners[which].left);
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
        for (uint32_t index = 1; index < first_runner(proof, member)->plans[0].step_count; index++)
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
    struct runner *runner = first_runner(proof, member);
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
        bytes += plan_bytes(plan);
        steps = max_u64(steps, plan->step_count);
        self->bytes[PLAN_SCRATCH] = max_u64(self->bytes[PLAN_SCRATCH], plan->scratch);
    }
    runner->heard = calloc(steps * proof->words + 1, sizeof *runner->heard);
    for (uint64_t pipeline = 0; pipeline < min_u64(runner->fragments, PLAN_PIPELINES); pipeline++) {
        struct runner *each = &runner[pipeline];
        each->plans = runner->plans;
        each->fragments = runner->fragments;
        each->bases[PLAN_IN] = self->bases[PLAN_IN];
        each->bases[PLAN_OUT] = self->bases[PLAN_OUT];
        each->bases[PLAN_SCRATCH] = malloc(self->bytes[PLAN_SCRATCH] + 1);
        each->waits = malloc(steps * sizeof *each->waits);
        assert_true(each->bases[PLAN_SCRATCH] && each->waits && runner->heard);
        bytes += self->bytes[PLAN_SCRATCH];
    }
    return bytes + steps * proof->words * sizeof *runner->heard;
}

static bool member_is_sound(const struct proof *proof, int member) {
    const struct model_member *self = &proof->model.members[member];
    const struct runner *runner = first_runner(proof, member);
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
    return run_plans(proof) && all_have_heard(proof) && model_holds(&proof->model) ? PROVED
                                                                                   : REFUTED;
}

/* `orders` gets a hash of the order in which each result was combined. */
static enum verdict check(const struct trial *trial, uint64_t most_bytes, uint64_t *orders) {
    struct proof proof = {
        .runners = calloc((size_t)trial->size * PLAN_PIPELINES, sizeof *proof.runners),
        .words = trial->count ? 0 : (size_t)trial->size / 64 + 1,
    };
    assert_non_null(proof.runners);
    first_flaw[0] = '\0';
    model_open(&proof.model, trial);
    enum verdict verdict = prove(&proof, most_bytes);
    *orders = verdict == PROVED ? model_orders(&proof.model) : 0;
    for (int which = 0; which < trial->size * PLAN_PIPELINES; which++) {
        struct runner *runner = &proof.runners[which];
        if (which % PLAN_PIPELINES == 0) {
            for (uint64_t fragment = 0; fragment < runner->fragments; fragment++)
                plan_free(&runner->plans[fragment]);
            free(runner->plans);
        }
        free(runner->bases[PLAN_SCRATCH]);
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

enum verdict trial_check(const struct trial *trial, uint64_t most_bytes) {
    uint64_t orders;
    uint64_t by_messages;
    enum verdict verdict = check(trial, most_bytes, &orders);
    if (verdict != PROVED || trial->choice.algorithm != ALGO_LEVELS ||
        trial->engines == ENGINES_NONE)
        return verdict;
    struct trial without = *trial;
    without.engines = ENGINES_NONE;
    verdict = check(&without, most_bytes, &by_messages);
    if (verdict != PROVED || by_messages == orders)
        return verdict;
    flaw("messages and the engine combine in different orders");
    return REFUTED;
}

enum verdict trial_prove(const struct trial *trial, uint64_t most_bytes) {
    enum verdict verdict = trial_check(trial, most_bytes);
    if (verdict == REFUTED)
        test_fail("%s by %s radix=%d fragment=%" PRIu64 " on %d members, root %d, count %" PRIu64
                  "%s, flavour %d, spread %d by %d, %d slices, engines %d: %s",
                  coll_kind_name(trial->kind), algorithm_name(trial->choice.algorithm),
                  trial->choice.radix, trial->choice.fragment, trial->size, trial->root,
                  trial->count, trial->in_place ? ", in place" : "", trial->flavour, trial->spread,
                  trial->per_host, trial->choice.slices, trial->engines, trial_flaw());
    return verdict;
}

struct trial trial_draw(enum coll_kind kind, enum algorithm algorithm, int size, uint64_t count) {
    static const int radices[] = {0, 0, 2, 3, 4, 5, 8, PLAN_RADIX_MAX};
    bool levels = algorithm >= ALGO_LEADERS;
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
    if (algorithm == ALGO_LEVELS) {
        static const int slices[] = {0, 1, 2, 3, PLAN_SLICES_MAX, PLAN_SLICES_MAX};
        trial.choice.slices = slices[random_below(COUNT_OF(slices))];
        trial.engines = (enum engines)random_below(ENGINES_KINDS);
        trial.per_host += random_below(2) ? 0 : (int)random_below((uint64_t)size / 2 + 1);
    }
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
                (algorithm >= ALGO_LEADERS && size < 5));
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
