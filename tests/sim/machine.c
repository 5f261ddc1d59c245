/* What a simulated host is made of: memory for the shared-memory engine, and the time that its
 * ranks take to compute.
 *
 * Work is done at once, and charged afterwards to the worker's own clock, which then runs ahead of
 * the simulation's. The worker rests until that has caught up. What it sends leaves by its own
 * clock, and whoever reads one of its flags waits for the time at which it was set. */
#include <stdlib.h>
#include <sys/mman.h>

#include "coll/team/engines.h"
#include "core/peer.h"
#include "sim/world.h"
#include "support/test.h"

struct core {
    struct shm_system system;
    struct node *node;
    const struct sim_machine *machine;
    int socket;
    void *segment;
    uint64_t size;
    bool refuses;
};

static struct core *core_of(struct shm_system *system) {
    return CONTAINER_OF(system, struct core, system);
}

/* ---- Time ---- */

uint64_t sim_clock(const struct transport_set *transports) {
    const struct node *node = CONTAINER_OF(transports, struct node, transports);
    return max_u64(node->clock, node->sim->now);
}

static void work_until(struct node *node, uint64_t time) {
    if (time <= sim_clock(&node->transports))
        return;
    node->clock = time;
    node_occupy(node, time - node->sim->now);
}

static uint64_t time_for(uint64_t bytes, uint64_t bytes_per_us) {
    return bytes_per_us ? bytes * MICROSECOND / bytes_per_us : 0;
}

static uint64_t work_time(const struct sim_machine *machine, uint64_t bytes, bool reduced) {
    return time_for(bytes, reduced ? machine->reduce_bytes_per_us : machine->copy_bytes_per_us);
}

void machine_charge(struct transport_set *transports, uint64_t bytes, bool reduced) {
    struct node *node = CONTAINER_OF(transports, struct node, transports);
    if (node->core)
        work_until(node, sim_clock(transports) + work_time(node->core->machine, bytes, reduced));
}

/* A flag's entry is the time at which it was set, and the writer's socket in the lowest bit. */
static void observe(struct shm_system *system, const void *flag, int member, uint64_t bytes,
                    bool reduced) {
    struct core *core = core_of(system);
    struct node *node = core->node;
    const struct sim_machine *machine = core->machine;
    if (member < 0) {
        node_enqueue(node); /* the test may have posted a call that sends no message */
        machine_charge(&node->transports, bytes, reduced);
        uintptr_t entry = (sim_clock(&node->transports) + 1) << 1 | (uintptr_t)core->socket;
        sim_put(&node->sim->flags, (uintptr_t)flag, (void *)entry);
        return;
    }
    uintptr_t entry = (uintptr_t)map_get(&node->sim->flags, (uintptr_t)flag);
    const struct sim_distance *distance =
        (int)(entry & 1) == core->socket ? &machine->near : &machine->far;
    /* Loads of flags that were set a while ago overlap each other. */
    uint64_t seen =
        max_u64(sim_clock(&node->transports) + distance->ns / 4, (entry >> 1) + distance->ns);
    work_until(node, seen + max_u64(work_time(machine, bytes, reduced),
                                    time_for(bytes, distance->bytes_per_us)));
    node->sim->counts.flags_read++;
}

/* ---- Memory. A segment stays until the simulation closes, since peers may outlive its owner. ----
 */

// NOLINTNEXTLINE(readability-non-const-parameter): the type is that of struct shm_system
static weft_status create(struct shm_system *system, void **base, uint64_t *size, uint64_t *token) {
    struct core *core = core_of(system);
    assert_null(core->segment);
    core->segment = *base = mmap(NULL, core->size = *size, PROT_READ | PROT_WRITE,
                                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert_true(core->segment != MAP_FAILED);
    *token = core->node->identity;
    return WEFT_OK;
}

static weft_status attach(struct shm_system *system, weft_peer *peer, uint64_t token,
                          struct shm_attachment *attachment) {
    (void)peer;
    const struct core *core = core_of(system);
    const struct node *owner = map_get(&core->node->sim->by_identity, token);
    assert_true(owner && owner->host == core->node->host);
    if (core->refuses)
        return error_set(WEFT_ERR_SYSTEM, "the simulation refuses the mapping");
    attachment->base = owner->core->segment;
    attachment->size = owner->core->size;
    return WEFT_OK;
}

static void detach(struct shm_system *system, void *base, uint64_t size) {
    (void)system, (void)base, (void)size;
}

static void discard(struct shm_system *system, void *start, uint64_t size) {
    (void)system;
    assert_int_equal(madvise(start, size, MADV_DONTNEED), 0);
}

static void give_up(struct shm_system *system) {
    (void)system;
}

static struct topology_place place(struct shm_system *system) {
    int socket = core_of(system)->socket;
    return (struct topology_place){.package = socket, .node = socket, .cache = socket};
}

void sim_place(struct transport_set *transports, const struct sim_machine *machine, int socket) {
    static const struct sim_machine free_of_charge;
    struct node *node = CONTAINER_OF(transports, struct node, transports);
    struct core *core = node->core = sim_alloc(sizeof *core);
    *core = (struct core){.system = {.create = create,
                                     .attach = attach,
                                     .detach = detach,
                                     .discard = discard,
                                     .close = give_up,
                                     .place = place,
                                     .observe = observe},
                          .node = node,
                          .machine = machine ? machine : &free_of_charge,
                          .socket = socket};
    sim_spared++;
    assert_ok(shm_engine_use_system(node->worker, &core->system));
    sim_spared--;
}

void sim_refuse_mappings(struct transport_set *transports) {
    CONTAINER_OF(transports, struct node, transports)->core->refuses = true;
}

void machine_close(struct node *node) {
    if (node->core && node->core->segment)
        assert_int_equal(munmap(node->core->segment, node->core->size), 0);
    free(node->core);
}
