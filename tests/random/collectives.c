/* Collectives on the world and on a team of some of its members. Each team has a script of calls,
 * which its members post at their own pace. At the end the survivors may shrink the world. */
#include <string.h>

#include "coll/team/team.h"
#include "random/heap.h"
#include "random/program.h"

enum { TEAMS = 2, CALLS_MOST = 6, ELEMENTS = 40000 };

static struct script {
    int size, members[WORKERS_MOST];
    unsigned length, begun;
    struct part {
        weft_team *team; /* NULL once it has closed it */
        unsigned next;
        bool failed;       /* a call has, so all that are posted from now on must */
    } parts[WORKERS_MOST]; /* by player */
} scripts[TEAMS];

static struct recipe recipe_of(const struct script *script, unsigned call) {
    uint64_t seed = hash_u64(program.seed * 100 + (uint64_t)(script - scripts) * 10 + call);
    uint64_t size = (uint64_t)script->size;
    struct recipe recipe = recipe_from(seed, script->size, ELEMENTS / size);
    if (recipe.kind >= WEFT_ALLGATHER && recipe.kind < WEFT_SCAN)
        recipe.count /= size / 2 + 1;
    recipe.algorithm = weft_collective_algorithm(recipe.kind, (int)(seed >> 50) % 8);
    return recipe;
}

static void spoil(struct side *side) {
    for (uint64_t at = 0; at < side->length; at++)
        side->data[at] = side->expected[at] = SPOILT;
}

static void check_call(struct job *job) {
    struct part *part = &job->script->parts[job->at];
    struct sample *sample = job->sample;
    if (job->status == WEFT_OK) {
        require(job, !job->doomed);
        sample_check(sample);
        return;
    }
    part->failed |= job->status != WEFT_ERR_UNSUPPORTED;
    spoil(&sample->in);
    spoil(&sample->out);
    sample->recipe.in_place = false; /* so that all of it is compared */
}

static void post_call(struct script *script, int at) {
    struct part *part = &script->parts[at];
    struct job *job = job_add(COLLECTIVE, at, ANY, check_call);
    job->script = script;
    job->call = part->next++;
    job->doomed = part->failed;
    script->begun = (unsigned)max_u64(script->begun, part->next);
    job->sample = scratch(sizeof *job->sample);
    sim_spared++;
    sample_make(job->sample, recipe_of(script, job->call), weft_rank(part->team), script->size);
    sim_spared--;
    job_equip(job, 0);
    job->flags = job->sample->args.kind;
    weft_collective *prepared = NULL;
    if (one_in(5) && weft_collective_prepare(part->team, &job->sample->args, &prepared) == WEFT_OK)
        job_posted(job, weft_collective_start(prepared, &job->op));
    else
        job_posted(job, weft_collective_with(part->team, &job->sample->args, &job->op));
    weft_collective_free(prepared);
}

static void open_collectives(void) {
    weft_address addresses[WORKERS_MOST];
    struct script *world = &scripts[0], *some = &scripts[1];
    memset(scripts, 0, sizeof scripts);
    for (int at = 0; at < program.size; at++) {
        addresses[at] = program.players[at].address;
        world->members[world->size++] = at;
        if (!one_in(3)) {
            int place = (int)random_below((uint64_t)++some->size);
            some->members[some->size - 1] = some->members[place];
            some->members[place] = at;
        }
    }
    for (int at = 0; at < program.size; at++)
        assert_ok(team_open_world(worker_at(at), at, program.size, addresses, NULL,
                                  &world->parts[at].team));
    for (int rank = 0; rank < some->size; rank++)
        assert_ok(weft_team_select(world->parts[some->members[rank]].team, some->members,
                                   some->size, 1, &some->parts[some->members[rank]].team));
    for (int team = 0; team < TEAMS; team++)
        scripts[team].length = 1 + (unsigned)random_below(program.size > 12 ? 2 : CALLS_MOST);
}

static bool takes_part(const struct script *script, int at) {
    return alive(at) && script->parts[at].team;
}

static void leave(struct part *part) {
    weft_team_close(part->team);
    part->team = NULL;
}

/* Sometimes all members, so that calls also end while the faults go on. */
static void step(int at) {
    struct script *script = &scripts[random_below(TEAMS)];
    unsigned call = script->parts[at].next;
    bool all = !program.copying && one_in(4);
    if (program.faults[GOODBYES] && one_in(20))
        leave(&scripts[1].parts[at]);
    if (call == script->length || !script->parts[at].team || !one_in(3))
        return;
    for (int rank = 0; rank < script->size; rank++) {
        int member = script->members[rank];
        if ((member == at || all) && takes_part(script, member) &&
            script->parts[member].next <= call)
            post_call(script, member);
    }
}

/* ---- Rules ---- */

/* The first call that may fail. Those that a member finished before its goodbye may not. */
static unsigned first_excused(const struct script *script) {
    unsigned first = heap.failures || program.hung_up ? 0 : CALLS_MOST;
    for (int rank = 0; rank < script->size; rank++) {
        int at = script->members[rank];
        if (!takes_part(script, at))
            first = program.players[at].fate == KILLED
                        ? 0
                        : (unsigned)min_u64(first, script->parts[at].next);
    }
    EACH_JOB (job)
        if (job->kind == COLLECTIVE && job->script == script && job->status != WEFT_OK &&
            (job->disturbed || !takes_part(script, job->at)))
            first = (unsigned)min_u64(first, job->call);
    return first;
}

static void check_calls(const struct script *script) {
    unsigned first = first_excused(script);
    EACH_JOB (job) {
        if (job->kind != COLLECTIVE || job->script != script || job->status == WEFT_OK ||
            program.players[job->at].fate == KILLED)
            continue;
        require(job, job->status != WEFT_PENDING && job->status != WEFT_ERR_MISMATCH);
        require(job, job->call >= first || (job->status == WEFT_ERR_UNSUPPORTED &&
                                            recipe_of(script, job->call).algorithm));
    }
}

/* The players of a team, a bit for each. */
static uint64_t members_of(weft_team *team) {
    uint64_t members = 0;
    for (int rank = 0; rank < weft_size(team); rank++) {
        int at = player_of(weft_team_peer(team, rank));
        assert_true(members >> at == 0);
        members |= (uint64_t)1 << at;
    }
    return members;
}

/* Perhaps before all have heard what it has just decided. */
static void die_at_times(struct job *job) {
    if (!alive(job->at) || !one_in(job->at < 2 ? 3 : 20))
        return;
    if (count_alive() > 1)
        sim_lose_last_words(program.players[job->at].transports);
    kill_player(job->at);
}

static void post_shrink(int at) {
    struct job *job = job_add(SHRINK, at, ANY, die_at_times);
    job_equip(job, 0);
    job_posted(job, weft_team_shrink(scripts[0].parts[at].team, &job->made, &job->op));
}

/* All survivors get one team, with all of them in it, however many die meanwhile. */
static void shrink(void) {
    struct job *first = program.end;
    for (int at = 0; at < program.size; at++) {
        if (!alive(at))
            continue;
        post_shrink(at);
        sim_run(program.sim, random_below(20 * MICROSECOND));
    }
    for (uint64_t kills = random_below(3); kills; kills--) {
        sim_run(program.sim, random_below(one_in(2) ? 20 * MILLISECOND : 100 * MICROSECOND));
        kill_player((int)random_below(one_in(2) ? 2 : (uint64_t)program.size));
    }
    come_to_rest();
    heap.fail_in = 0;
    /* The others wait for a member that had no memory to take part. */
    for (struct job *job = first, *end = program.end; job < end; job++)
        if (job->kind == SHRINK && alive(job->at) && job->status == WEFT_ERR_NO_MEMORY)
            post_shrink(job->at);
    come_to_rest();
    uint64_t agreed = 0;
    for (struct job *job = first; job < program.end; job++) {
        if (job->kind != SHRINK || !alive(job->at))
            continue;
        require(job, job->status != WEFT_PENDING);
        /* Members that are alive but cut off from each other can agree on nothing. */
        if (heap.failures || program.hung_up)
            continue;
        require(job, job->status == WEFT_OK);
        agreed = agreed ? agreed : members_of(job->made);
        require(job, members_of(job->made) == agreed && (agreed >> job->at & 1));
    }
}

static void finish(void) {
    for (struct script *script = scripts; script < scripts + TEAMS; script++)
        for (int rank = 0; rank < script->size; rank++)
            for (int at = script->members[rank];
                 takes_part(script, at) && script->parts[at].next < script->begun;)
                post_call(script, at);
    come_to_rest();
    for (int team = 0; team < TEAMS; team++)
        check_calls(&scripts[team]);
    program.faults[DEADLINES] = false;
    if (one_in(program.faults[KILLS] ? 2 : 10))
        shrink();
}

static void close_collectives(void) {
    EACH_JOB (job) {
        if (job->kind == COLLECTIVE && job->status != WEFT_OK)
            sample_check(job->sample);
        else if (job->kind == SHRINK)
            weft_team_close(job->made);
    }
    for (int team = 0; team < TEAMS; team++)
        for (int at = 0; at < program.size; at++)
            leave(&scripts[team].parts[at]);
}

const struct traffic_kind collectives = {open_collectives, step, finish, close_collectives};
