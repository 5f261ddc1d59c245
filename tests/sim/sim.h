/* A simulated transport: many workers in one thread, on a virtual clock, the same for each seed.
 *
 * Time passes only inside sim_run(), sim_step() and a worker's sleep, which is to say in any call
 * that blocks. Meanwhile every other worker makes progress whenever it has work. A sleep that
 * nothing could ever end fails the test. A worker with nothing to do costs nothing. */
#pragma once

#include "base/clock.h"
#include "transport/link.h"

struct sim;

/* A model of a network: when `size` bytes arrive that are sent `now`. */
typedef uint64_t (*sim_travel)(const struct transport_set *from, const struct transport_set *to,
                               size_t size, uint64_t now);

/* Zero is the default of every field. */
struct sim_options {
    uint64_t seed;
    uint64_t latency_ns;      /* one way; 1 us */
    uint64_t jitter_ns;       /* up to so much more, at random, keeping each link's order; none */
    uint64_t bytes_per_us;    /* leaving one worker, over all its links; 10,000 */
    uint64_t capacity;        /* bytes that a link holds until they are polled; 256 KiB */
    uint64_t piece;           /* bodies arrive in pieces of 1 to so many bytes; as they were sent */
    uint32_t max_frame;       /* LINK_MIN_FRAME */
    bool cma_controls;        /* links within one host have direct access */
    unsigned refused_percent; /* of direct reads and writes fail */
    unsigned packets_per_poll; /* from one link; 64 */
    uint64_t copy_ns;          /* a direct copy keeps its worker from running for up to so long */
    /* Runs when a worker is about to read or write this one's memory, as another process could. */
    void (*before_copy)(weft_worker *worker, const void *bytes);
    /* Lets their NICs register a GPU's memory, in that way, and says where its bytes are. */
    enum { GPU_DIRECT_NONE, GPU_DIRECT_DMABUF, GPU_DIRECT_PEERMEM } gpu_direct;
    void *(*gpu_reach)(const void *address);
    unsigned nics;                /* NICs for zero copy between any two workers; none */
    uint64_t nic_bytes_per_us[4]; /* of each; 10,000 */
    bool nics_shared;             /* their paths cannot be stopped singly, as on libfabric */
    bool nics_on_demand;          /* they page on demand */
    bool forgeries;               /* frames may name memory that was never offered */
    bool firewalls;               /* a dial to a dead worker on another host proves nothing */
    sim_travel travel;            /* in place of the latency, the jitter and the bandwidth */
    const char *const *settings;  /* as in weft_context_args */
};

/* Above 0 while the simulation allocates for itself. A test that fails allocations spares those.
 * It is volatile, since compilers take it that malloc() reads no variable of ours. */
extern volatile unsigned sim_spared;

/* `options` may be NULL. */
struct sim *sim_open(const struct sim_options *options);
/* Closes the workers that are still open. Bare nets must have been closed. */
void sim_close(struct sim *sim);

/* A new worker on that host. Its address comes from weft_worker_address(). */
weft_worker *sim_worker(struct sim *sim, uint32_t host);
/* A net with no worker. Once it has a sink, it is polled whenever it has work. */
struct transport_set *sim_net(struct sim *sim, uint32_t host);
struct transport_set *sim_net_of(struct sim *sim, const weft_worker *worker);

/* What work costs on a host with two sockets. A rate of 0 is without limit. */
struct sim_machine {
    struct sim_distance {
        uint64_t ns;           /* until a store is seen */
        uint64_t bytes_per_us; /* at which one core reads what another wrote */
    } near, far;               /* within a socket, and between the two */
    uint64_t copy_bytes_per_us, reduce_bytes_per_us;
};

/* Puts a worker on socket 0 or 1, before its first collective. From then on it has the
 * shared-memory engine, and pays for what collectives copy and reduce. With NULL for `machine` all
 * that is free. */
void sim_place(struct transport_set *transports, const struct sim_machine *machine, int socket);
/* That worker cannot map the memory of others. */
void sim_refuse_mappings(struct transport_set *transports);
/* A worker's own time, which is ahead of sim_now() while it works. */
uint64_t sim_clock(const struct transport_set *transports);

/* The one context of all its workers. */
weft_context *sim_context(const struct sim *sim);
uint64_t sim_now(const struct sim *sim);
/* Lets `duration` pass. With NEVER, it returns once nothing more can happen. */
void sim_run(struct sim *sim, uint64_t duration);
/* Lets the next thing happen. False if nothing more can. */
bool sim_step(struct sim *sim);

/* A paused worker makes no progress, as if it were computing, unless the test calls it. */
void sim_pause(struct transport_set *transports, bool paused);
/* One weft_progress(), during which time may pass without this worker being run again. */
void sim_progress(struct transport_set *transports);
/* The worker is paused for good and cut off. What it had sent still arrives, and its peers notice
 * the loss `notice_ns` later. Its own links end too. It is closed like any other. */
void sim_kill(struct transport_set *transports, uint64_t notice_ns);

/* The link between the two, if any, falls silent. Each finds that within `notice_ns`. */
void sim_sever(struct transport_set *a, struct transport_set *b, uint64_t notice_ns);
/* Moves a worker to a side of a partition; all begin on side 0. Its links to other sides are
 * severed, and dials between sides fail within `notice_ns`. */
void sim_partition(struct transport_set *transports, unsigned side, uint64_t notice_ns);

/* Before a kill: some of its links lose what is still on its way, as a socket's last batch is lost.
 */
void sim_lose_last_words(struct transport_set *transports);

struct sim_counts {
    uint64_t links, frames, frame_bytes, body_bytes, direct_bytes;
    uint64_t flags_read; /* by the shared-memory engine */
    uint64_t refusals;   /* by full links */
    uint64_t nic_bytes[4], nic_requests, nic_posts, nic_failures;
    uint64_t gpu_refusals;
    uint64_t registrations, registered_bytes; /* so far, and now */
};

struct sim_counts sim_counts(const struct sim *sim);

/* While a NIC is cut, its work fails after a millisecond. */
void sim_cut_nic(struct sim *sim, unsigned index, bool cut);
/* Registrations fail that would bring the total above this. */
void sim_limit_registered(struct sim *sim, uint64_t bytes);
