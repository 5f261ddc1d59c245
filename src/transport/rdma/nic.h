/* What the link over a NIC asks of a driver. A device belongs to a context and holds registered
 * memory. A nic is one worker's queues on a device. A path leads from a nic to one peer's nic: a
 * reliable connection, or an entry of an address vector.
 *
 * Any thread may make calls on a device. Calls on a nic and its paths are made one at a time, by
 * the worker's owner or by the async thread. None waits for a peer, and none calls back. */
#pragma once

#include <weft/core.h>

#include "base/settings.h"

enum { NIC_DEVICES_MAX = 4, NIC_NAME_MAX = 128 };

struct nic_device {
    const struct nic_driver *driver;
    char name[64];       /* "mlx5_0:1", or a provider and its domain */
    char detail[192];    /* for `weft info` */
    uint64_t network;    /* devices that differ in this cannot reach each other */
    uint32_t subnet;     /* devices that agree in this are paired first */
    uint64_t max_access; /* of one read or write; 0 if there are none */
    bool atomics;        /* on aligned 64-bit words, atomic among the users of this device */
    bool on_demand;      /* NIC_ON_DEMAND works */
    bool manual;         /* posted work advances, here or at its target, only in poll() */
    bool severs;         /* path_close() stops both sides' work; otherwise only nic_close() does */
    bool in_software;    /* release() does not stop a peer's access that has begun */
};

enum {
    NIC_REMOTE_READ = 1 << 0,
    NIC_REMOTE_WRITE = 1 << 1,
    NIC_REMOTE_ATOMIC = 1 << 2,
    NIC_LOCAL_WRITE = 1 << 3, /* receives, reads and the results of atomics may land there */
    NIC_ON_DEMAND = 1 << 4,   /* pins nothing, and follows the address space as it changes */
};

struct nic_range {
    struct nic *nic; /* the only one through which it will be used */
    void *start;
    size_t size;
    unsigned access;
    bool cuda; /* device memory, of the GPU with this ordinal */
    int ordinal;
    bool dmabuf; /* the bytes are those of `fd` from `offset` on */
    int fd;
    uint64_t offset;
};

/* Registered memory. A peer reaches its byte i at `address + i`, with `key`. */
struct nic_memory {
    struct nic_device *device;
    uint64_t key, address;
};

struct nic {
    struct nic_device *device;
    int fd;               /* see arm(); -1 if there is none, and then sleepers take naps */
    uint32_t inject_max;  /* bytes; may be 0 */
    uint32_t receive_max; /* receives that can be posted at once */
};

struct nic_path {
    struct nic *nic;
    void *owner; /* the caller's */
    /* For the other side's connect(). */
    uint32_t name_size;
    uint8_t name[NIC_NAME_MAX];
};

enum nic_verb { NIC_SEND, NIC_RECEIVE, NIC_READ, NIC_WRITE, NIC_FETCH_ADD, NIC_COMPARE_SWAP };

/* The driver's from when it is taken until poll() reports it, which happens exactly once. */
struct nic_work {
    void *scratch[8]; /* the driver's; first, and as large as a struct fi_context2 */
    struct nic_work *next;
    enum nic_verb verb;
    void *bytes; /* inside `memory`. An atomic leaves the old value there. */
    size_t size;
    struct nic_memory *memory; /* where paths sever, an empty write needs none, nor a key */
    uint64_t address, key;     /* the peer's */
    uint64_t operand, compare; /* of an atomic */
};

struct nic_event {
    struct nic_work *work; /* NULL if a path has failed with no work to report */
    struct nic_path *path; /* only if `work` is NULL */
    size_t size;           /* of what was received */
    const char *error;     /* NULL, or a cause that lasts until the next poll() */
};

struct nic_driver {
    const char *name;
    uint32_t bit; /* of that name in WEFT_TRANSPORTS */
    /* Opens the usable devices, best first: at least one, or it fails with the reason. */
    weft_status (*open)(const struct settings *settings,
                        struct nic_device *devices[NIC_DEVICES_MAX], unsigned *count);
    /* After its nics and its memory. */
    void (*close)(struct nic_device *device);
    weft_status (*register_mr)(struct nic_device *device, const struct nic_range *range,
                               struct nic_memory **memory);
    /* Once it returns, no peer reaches the memory. */
    void (*release)(struct nic_memory *memory);

    weft_status (*nic_open)(struct nic_device *device, struct nic **nic);
    /* May be NULL. After a nic's paths, and before its memory is released. Work may still advance
     * in it. Only release() and nic_close() follow. */
    void (*halt)(struct nic *nic);
    /* After its paths. Work that was not reported is dropped, and its memory left alone. */
    void (*nic_close)(struct nic *nic);
    weft_status (*path_open)(struct nic *nic, struct nic_path **path);
    /* Nothing is posted before both sides have connected. */
    weft_status (*connect)(struct nic_path *path, const uint8_t *name, size_t size);
    /* Frees the path, now or later. Its work is still reported: at once, where paths sever and the
     * nic has no receives. */
    void (*path_close)(struct nic_path *path);

    /* Takes a list of receives, which all paths share. Returns the rest, for which it has no room.
     * A packet that finds no receive waits for one, however long. */
    struct nic_work *(*receive)(struct nic *nic, struct nic_work *list);
    /* Takes a list of other work, and returns the rest. Room comes with a later poll(). Packets
     * arrive whole and once, in any order. A write is reported once it is visible at its target. */
    struct nic_work *(*post)(struct nic_path *path, struct nic_work *list);
    /* Sends a packet from any memory, which is free at once. False if there is no room. */
    bool (*inject)(struct nic_path *path, const void *bytes, size_t size);
    /* Returns how many events it has stored. */
    unsigned (*poll)(struct nic *nic, struct nic_event *events, unsigned most);
    /* False if poll() must come first. Otherwise `fd` is, or becomes, readable for any event that
     * the next poll() does not report. */
    bool (*arm)(struct nic *nic);
};

extern const struct nic_driver verbs_driver, fabric_driver;
/* Whether sysfs shows a NIC that only libfabric drives well. It loads nothing. */
bool fabric_hardware_present(void);
