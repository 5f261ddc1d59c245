/* Teams for tests: of real processes, and of simulated workers in one thread. */
#pragma once

#include "coll/sample.h"
#include "sim/sim.h"
#include "support/ranks.h"

/* The variants of a test that crew_run() takes its transport from. */
extern const char *const crew_transports[2];

/* Runs `body` in `size` processes, each with its world team, and closes all after it. */
void crew_run(int size, void (*body)(weft_team *world));
/* The same with these flags for the workers. */
void crew_run_with(int size, uint64_t flags, void (*body)(weft_team *world));

struct actor {
    weft_worker *worker;
    weft_team *team;
    struct transport_set *transports;
    weft_op op;
    struct sample sample;
};

struct troupe {
    struct sim *sim;
    int size;
    struct actor actors[];
};

/* Rank r is on host r / `per_host`. `options` may be NULL. */
struct troupe *troupe_open(int size, int per_host, const struct sim_options *options);
/* The same with the host of each rank. */
struct troupe *troupe_open_on(int size, const int *hosts, const struct sim_options *options);
void troupe_close(struct troupe *troupe);

/* Makes the rank's sample and posts it on its op. */
weft_status troupe_post(struct troupe *troupe, int rank, struct recipe recipe);
/* Lets time pass until the op has ended, and fails the test if that takes more than `within`. */
weft_status troupe_await(struct troupe *troupe, const weft_op *op, uint64_t within);
/* Runs a recipe at every rank and checks it. False if its algorithm cannot do it. */
bool troupe_run(struct troupe *troupe, struct recipe recipe);
/* The rank's sample must fail so within a second. It is freed. */
void troupe_expect(struct troupe *troupe, int rank, weft_status status, const char *words);
