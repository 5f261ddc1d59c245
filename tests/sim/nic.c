/* Simulated NICs for reads, writes and atomics. Work takes effect at its time of arrival, with no
 * progress at its target, and only then are its keys and its local memory checked. As on a reliable
 * connection, the first failure ends the path. A nic cannot tell its worker, so it alerts all. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "sim/world.h"
#include "support/test.h"
#include "transport/rdma/nic.h"

enum { QUEUE_DEPTH = 24 };

struct sim_device {
    struct nic_device device;
    struct sim *sim;
    unsigned index;
    bool cut;
};

struct sim_nic {
    struct nic nic;
    struct list flights, paths;
    uint64_t busy_until;
    unsigned memories;
};

struct sim_path {
    struct nic_path path;
    struct list node;
    uint64_t name, other;
    unsigned depth;
    bool failed;
};

struct sim_memory {
    struct nic_memory memory;
    struct nic_range range;
};

struct flight {
    struct list node;
    struct timer timer;
    struct sim_path *path;
    struct nic_work *work;
    uint64_t local_key;
    const char *error;
};

static struct sim_device *device_of(const struct nic *nic) {
    return (struct sim_device *)nic->device;
}

static void alert_all(struct sim *sim) {
    LIST_EACH (entry, &sim->nodes)
        node_alert(CONTAINER_OF(entry, struct node, in_sim));
}

static weft_status register_mr(struct nic_device *device, const struct nic_range *range,
                               struct nic_memory **registered) {
    struct sim *sim = ((struct sim_device *)device)->sim;
    if (sim->counts.registered_bytes + range->size > sim->registered_max)
        return error_set(WEFT_ERR_NO_MEMORY, "the locked-memory limit is reached");
    if (range->cuda &&
        sim->options.gpu_direct != (range->dmabuf ? GPU_DIRECT_DMABUF : GPU_DIRECT_PEERMEM)) {
        sim->counts.gpu_refusals++;
        return error_set(WEFT_ERR_SYSTEM, "the NIC cannot register that");
    }
    assert_false(range->cuda && (range->access & NIC_ON_DEMAND));
    if (range->dmabuf) { /* the stand-in for the driver puts the range's start in the file */
        uintptr_t start;
        assert_int_equal(pread(range->fd, &start, sizeof start, 0), sizeof start);
        assert_int_equal(start + range->offset, (uintptr_t)range->start);
    }
    struct sim_memory *memory = sim_alloc(sizeof *memory);
    /* Addresses are not the owner's, as on providers that count from a registration's start. */
    *memory = (struct sim_memory){{device, ++sim->names, (uintptr_t)range->start % 4096}, *range};
    sim_put(&sim->memories, memory->memory.key, memory);
    sim->counts.registrations++;
    sim->counts.registered_bytes += range->size;
    ((struct sim_nic *)range->nic)->memories++;
    *registered = &memory->memory;
    return WEFT_OK;
}

static void release(struct nic_memory *registered) {
    struct sim *sim = ((struct sim_device *)registered->device)->sim;
    struct sim_memory *memory = map_remove(&sim->memories, registered->key);
    sim->counts.registered_bytes -= memory->range.size;
    ((struct sim_nic *)memory->range.nic)->memories--;
    free(memory);
}

static const char *carry_out(struct sim *sim, struct flight *flight) {
    const struct nic_work *work = flight->work;
    const struct sim_memory *here = map_get(&sim->memories, flight->local_key);
    const struct sim_memory *there = map_get(&sim->memories, work->key);
    const struct sim_path *other = map_get(&sim->paths, flight->path->other);
    bool answers = !flight->path->failed && other && !device_of(other->path.nic)->cut;
    if (!work->size)
        return answers ? NULL : "no answer";
    assert_non_null(here);
    assert_ptr_equal(here->range.nic, flight->path->path.nic);
    assert_in_range((char *)work->bytes - (char *)here->range.start, 0,
                    here->range.size - work->size);
    assert_true(work->verb == NIC_WRITE || (here->range.access & NIC_LOCAL_WRITE));
    if (!answers)
        return "no answer";
    unsigned needs = work->verb == NIC_WRITE  ? NIC_REMOTE_WRITE
                     : work->verb == NIC_READ ? NIC_REMOTE_READ
                                              : NIC_REMOTE_ATOMIC;
    if (!there)
        return "a remote access error";
    uint64_t offset = work->address - there->memory.address;
    bool allowed = there->range.nic == other->path.nic && (there->range.access & needs) &&
                   work->size <= there->range.size && offset <= there->range.size - work->size;
    assert_true(allowed || sim->options.forgeries);
    if (!allowed)
        return "a remote access error";
    char *remote = (char *)there->range.start + offset;
    char *local = here->range.cuda ? sim->options.gpu_reach(work->bytes) : work->bytes;
    remote = there->range.cuda ? sim->options.gpu_reach(remote) : remote;
    memmove(work->verb == NIC_WRITE ? remote : local, work->verb == NIC_WRITE ? local : remote,
            work->size);
    if (work->verb == NIC_FETCH_ADD)
        *(uint64_t *)remote += work->operand;
    else if (work->verb == NIC_COMPARE_SWAP && *(uint64_t *)remote == work->compare)
        *(uint64_t *)remote = work->operand;
    sim->counts.nic_bytes[device_of(other->path.nic)->index] += work->size;
    return NULL;
}

static void arrive(struct timer *timer) {
    struct flight *flight = CONTAINER_OF(timer, struct flight, timer);
    struct sim *sim = device_of(flight->path->path.nic)->sim;
    flight->error = carry_out(sim, flight);
    flight->path->failed |= flight->error != NULL;
    sim->counts.nic_failures += flight->error != NULL;
    alert_all(sim);
}

static struct nic_work *post(struct nic_path *public, struct nic_work *list) {
    struct sim_path *path = (struct sim_path *)public;
    struct sim_nic *nic = (struct sim_nic *)public->nic;
    struct sim_device *device = device_of(public->nic);
    struct sim *sim = device->sim;
    uint64_t speed = sim->options.nic_bytes_per_us[device->index];
    assert_true(path->other);
    sim->counts.nic_posts++;
    for (; list && path->depth < QUEUE_DEPTH; list = list->next, path->depth++) {
        struct flight *flight = sim_alloc(sizeof *flight);
        *flight = (struct flight){
            .path = path, .work = list, .local_key = list->size ? list->memory->key : 0};
        list_append(&nic->flights, &flight->node);
        nic->busy_until = max_u64(nic->busy_until, sim->now) + 1 +
                          list->size * MICROSECOND / (speed ? speed : 10000);
        /* Slower than frames, so that a missing wait shows. */
        timer_start(&sim->timers, &flight->timer,
                    nic->busy_until + (device->cut ? MILLISECOND : 8 * sim->options.latency_ns),
                    arrive);
        sim->counts.nic_requests++;
    }
    return list;
}

static unsigned poll_nic(struct nic *nic, struct nic_event *events, unsigned most) {
    unsigned count = 0;
    LIST_EACH (node, &((struct sim_nic *)nic)->flights) {
        struct flight *flight = CONTAINER_OF(node, struct flight, node);
        if (count == most || timer_running(&flight->timer))
            continue;
        events[count++] = (struct nic_event){.work = flight->work, .error = flight->error};
        flight->path->depth--;
        list_remove(node);
        free(flight);
    }
    return count;
}

/* As on hardware, what has been completed already wakes nobody. */
static bool arm(struct nic *nic) {
    (void)nic;
    return true;
}

static weft_status nic_open(struct nic_device *device, struct nic **opened) {
    struct sim_nic *nic = sim_alloc(sizeof *nic);
    nic->nic = (struct nic){.device = device, .fd = -1};
    list_init(&nic->flights);
    list_init(&nic->paths);
    *opened = &nic->nic;
    return WEFT_OK;
}

static void nic_close(struct nic *public) {
    struct sim_nic *nic = (struct sim_nic *)public;
    struct sim *sim = device_of(public)->sim;
    assert_int_equal(nic->memories, 0);
    LIST_EACH (node, &nic->flights) {
        timer_stop(&sim->timers, &CONTAINER_OF(node, struct flight, node)->timer);
        free(CONTAINER_OF(node, struct flight, node));
    }
    LIST_EACH (node, &nic->paths) {
        map_remove(&sim->paths, CONTAINER_OF(node, struct sim_path, node)->name);
        free(CONTAINER_OF(node, struct sim_path, node));
    }
    free(nic);
}

/* The name is long, so that it takes several frames. */
static weft_status path_open(struct nic *nic, struct nic_path **opened) {
    struct sim *sim = device_of(nic)->sim;
    struct sim_path *path = sim_alloc(sizeof *path);
    *path = (struct sim_path){.path = {.nic = nic, .name_size = 100}, .name = ++sim->names};
    memcpy(path->path.name + 92, &path->name, 8);
    sim_put(&sim->paths, path->name, path);
    list_append(&((struct sim_nic *)nic)->paths, &path->node);
    *opened = &path->path;
    return WEFT_OK;
}

static weft_status connect_path(struct nic_path *path, const uint8_t *name, size_t size) {
    uint64_t *other = &((struct sim_path *)path)->other;
    assert_false(*other);
    if (size == 100)
        memcpy(other, name + 92, 8);
    return *other ? WEFT_OK : error_set(WEFT_ERR_INVALID, "that is not the name of a path");
}

static void path_close(struct nic_path *public) {
    struct sim *sim = device_of(public->nic)->sim;
    if (!public->nic->device->severs)
        return;
    map_remove(&sim->paths, ((struct sim_path *)public)->name);
    LIST_EACH (node, &((struct sim_nic *)public->nic)->flights) {
        struct flight *flight = CONTAINER_OF(node, struct flight, node);
        if (&flight->path->path == public && timer_running(&flight->timer)) {
            timer_stop(&sim->timers, &flight->timer);
            flight->error = "flushed";
        }
    }
}

void nics_open(struct sim *sim) {
    static const struct nic_driver driver = {.name = "sim",
                                             .register_mr = register_mr,
                                             .release = release,
                                             .nic_open = nic_open,
                                             .nic_close = nic_close,
                                             .path_open = path_open,
                                             .connect = connect_path,
                                             .path_close = path_close,
                                             .post = post,
                                             .poll = poll_nic,
                                             .arm = arm};
    sim->registered_max = UINT64_MAX;
    for (unsigned i = 0; i < sim->options.nics; i++) {
        struct sim_device *device = sim_alloc(sizeof *device);
        *device = (struct sim_device){{.driver = &driver,
                                       .max_access = 1 << 30,
                                       .atomics = true,
                                       .on_demand = sim->options.nics_on_demand,
                                       .severs = !sim->options.nics_shared},
                                      sim,
                                      i,
                                      false};
        snprintf(device->device.name, sizeof device->device.name, "sim%u", i);
        sim->devices[i] = &device->device;
    }
}

void nics_close(struct sim *sim) {
    for (unsigned i = 0; i < sim->options.nics; i++)
        free(sim->devices[i]);
    map_free(&sim->memories);
    map_free(&sim->paths);
}

void sim_cut_nic(struct sim *sim, unsigned index, bool cut) {
    ((struct sim_device *)sim->devices[index])->cut = cut;
}

void sim_limit_registered(struct sim *sim, uint64_t bytes) {
    sim->registered_max = bytes;
}
