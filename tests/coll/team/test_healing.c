/* Shrinks and grows under deaths, partitions and suspensions that come at random moments. */
#include "cm/address.h"
#include "coll/crew.h"

enum { MOST = 24, NEWCOMERS = 2, RUNS = 400 };

#define NOTICE (200 * MILLISECOND)

static struct member {
    weft_worker *worker;
    struct transport_set *transports;
    weft_team *team, *next;
    weft_op op, calls[3];
    int32_t values[3];
    uint64_t identity;
    int host;
    bool dead, posted;
} members[MOST + NEWCOMERS];

static struct sim *simulation;
static int size;
static uint64_t seed;

static void require(bool holds, const char *what) {
    if (!holds)
        test_fail("seed %llu: %s", (unsigned long long)seed, what);
}

static void open_members(void) {
    weft_address addresses[MOST];
    int per_host = 1 + (int)random_below(3);
    size = seed % 20 ? 2 + (int)random_below(7) : MOST;
    simulation = sim_open(&(struct sim_options){
        .seed = seed, .jitter_ns = random_below(5 * MILLISECOND), .firewalls = true});
    for (int at = 0; at < size + NEWCOMERS; at++) {
        weft_worker *worker = sim_worker(simulation, (uint32_t)(at / per_host));
        struct transport_set *transports = sim_net_of(simulation, worker);
        members[at] = (struct member){.worker = worker,
                                      .transports = transports,
                                      .identity = address_identity(&transports->address),
                                      .host = at / per_host};
        if (at < size)
            addresses[at] = transports->address;
    }
    for (int at = 0; at < size; at++)
        assert_ok(weft_team_open(members[at].worker,
                                 WEFT_ARGS(weft_team_args, .members = size, .addresses = addresses),
                                 &members[at].team, NULL));
}

static void close_members(void) {
    for (int at = 0; at < size + NEWCOMERS; at++) {
        weft_worker_close(members[at].worker);
        weft_team_close(members[at].team);
        weft_team_close(members[at].next);
    }
    sim_close(simulation);
}

static void post(int at, bool grows) {
    struct member *member = &members[at];
    const weft_address *address = &members[size + (int)random_below(NEWCOMERS)].transports->address;
    member->posted = true;
    if (grows)
        (void)!weft_team_grow(
            member->team,
            WEFT_ARGS(weft_grow_args, .count = (int)random_below(2), .addresses = address),
            &member->next, &member->op);
    else
        (void)!weft_team_shrink(member->team, &member->next, &member->op);
}

/* Returns whether the network has suffered. */
static bool do_harm(bool network) {
    struct member *victim = &members[random_below(random_below(2) ? 2 : (uint64_t)size)];
    struct member *other = &members[random_below((uint64_t)size)];
    unsigned side = (unsigned)random_below(2);
    switch (random_below(network ? 5 : 2)) {
    case 0:
        sim_lose_last_words(victim->transports);
        sim_kill(victim->transports, random_below(10 * MILLISECOND));
        victim->dead = true;
        return false;
    case 1:
        sim_pause(victim->transports, true);
        return false;
    case 2:
        if (victim->host != other->host)
            sim_sever(victim->transports, other->transports, NOTICE);
        return true;
    default:
        for (int at = 0; at < size + NEWCOMERS; at++)
            if (members[at].host == victim->host || members[at].host == other->host)
                sim_partition(members[at].transports, side, NOTICE);
        return true;
    }
}

static uint64_t members_of(weft_team *team) {
    uint64_t set = 0;
    for (int rank = 0; rank < weft_size(team); rank++) {
        weft_peer_info info = {.size = sizeof info};
        assert_ok(weft_peer_query(weft_team_peer(team, rank), &info));
        for (int at = 0; at < size + NEWCOMERS; at++)
            set |= (uint64_t)(members[at].identity == info.identity) << at;
    }
    return set;
}

/* Those that cannot go on close the team, as a program would, and others may be waiting for that.
 */
static void come_to_rest(void) {
    for (int turn = 0; turn < 40; turn++) {
        bool pending = false;
        for (struct member *member = members; member < members + size; member++) {
            sim_pause(member->transports, false);
            pending |= !member->dead && weft_test(&member->op) == WEFT_PENDING;
            if (!member->dead && weft_test(&member->op) < WEFT_OK) {
                weft_team_close(member->team);
                member->team = NULL;
            }
        }
        sim_run(simulation, pending ? SECOND : 50 * MILLISECOND);
        if (!pending)
            return;
    }
    require(false, "a shrink never ends");
}

static uint64_t first_unfinished(const struct member *member) {
    uint64_t call = 0;
    while (call < COUNT_OF(member->calls) && weft_test(&member->calls[call]) == WEFT_OK)
        call++;
    return call;
}

/* Those that died count too. Returns the successor's members, or 0. */
static uint64_t check_one_successor(void) {
    weft_team *first = NULL;
    uint64_t unfinished = UINT64_MAX;
    for (int at = 0; at < size + NEWCOMERS; at++) {
        weft_team *next = members[at].next;
        first = first ? first : next;
        require(!next || (members_of(next) == members_of(first) &&
                          weft_team_next_call(next) == weft_team_next_call(first)),
                "two successors");
    }
    uint64_t set = first ? members_of(first) : 0;
    for (int at = 0; at < size; at++) {
        if (set >> at & 1)
            unfinished = min_u64(unfinished, first_unfinished(&members[at]));
        else
            require(members[at].dead || weft_test(&members[at].op) < WEFT_OK, "left out, untold");
    }
    require(!first || weft_team_next_call(first) == unfinished, "the wrong call to go on at");
    return set;
}

static const char *const harms[] = {"deaths", "partitions"};

TEST_EACH(at_most_one_successor_goes_on, harms) {
    bool network = strcmp(test_variant(), "partitions") == 0;
    unsigned successors = 0, grown = 0;
    for (seed = test_seed() * RUNS; seed < (test_seed() + 1) * RUNS; seed++) {
        open_members();
        bool grows = random_below(2), cut = false;
        for (struct member *member = members; member < members + size; member++)
            for (size_t call = 0; call < COUNT_OF(member->calls); call++)
                (void)weft_allreduce(member->team, &member->values[call], &member->values[call], 1,
                                     WEFT_I32, WEFT_SUM, &member->calls[call]);
        for (int at = size; at < size + NEWCOMERS; at++)
            assert_status(
                weft_team_enter(members[at].worker, NULL, &members[at].next, &members[at].op),
                WEFT_PENDING);
        for (int step = 0; step < 2 * size; step++) {
            int at = (int)random_below((uint64_t)size);
            sim_run(simulation, random_below(random_below(4) ? 3 * MILLISECOND : 60 * MILLISECOND));
            if (!members[at].posted && !members[at].dead)
                post(at, grows);
            if (!random_below((uint64_t)size))
                cut |= do_harm(network);
        }
        for (int at = 0; at < size; at++)
            if (!members[at].posted && !members[at].dead)
                post(at, grows);
        for (uint64_t more = random_below(4); more; more--) {
            sim_run(simulation, random_below(random_below(2) ? 20 * MILLISECOND : NOTICE));
            cut |= do_harm(network);
        }
        come_to_rest();
        uint64_t set = check_one_successor();
        int alive = 0;
        for (int at = 0; at < size; at++)
            alive += !members[at].dead;
        for (int at = 0; at < size && !cut && 2 * alive > size; at++)
            require(members[at].dead || members[at].next, "a survivor does not go on");
        successors += set != 0;
        grown += set >> size != 0;
        close_members();
    }
    assert_true(successors > RUNS / 2 && grown > RUNS / 8);
}
