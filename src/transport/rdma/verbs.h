/* What the two files of the verbs driver share. It uses only verbs that every provider of reliable
 * connections has, through a libibverbs that is loaded when a device shows in sysfs. */
#pragma once

#include "transport/rdma/nic.h"

#if __has_include(<infiniband/verbs.h>)
#define HAVE_VERBS 1
#include <infiniband/verbs.h>

/* The library's functions, each without its "ibv_". */
// clang-format off
#define VERBS_CALLS(X) \
    X(get_device_list) X(free_device_list) X(open_device) X(close_device) X(query_device) \
    X(query_port) X(query_gid) X(query_pkey) X(alloc_pd) X(dealloc_pd) X(reg_mr) X(dereg_mr) \
    X(create_comp_channel) X(destroy_comp_channel) X(get_cq_event) X(ack_cq_events) \
    X(create_cq) X(destroy_cq) X(create_srq) X(destroy_srq) X(create_qp) X(modify_qp) \
    X(destroy_qp) X(wc_status_str)
// clang-format on

extern struct verbs_library {
#define X(name) __typeof__(ibv_##name) *name; /* NOLINT(bugprone-macro-parentheses) */
    VERBS_CALLS(X)
#undef X
    /* Or NULL, before rdma-core 34. */
    struct ibv_mr *(*reg_dmabuf_mr)(struct ibv_pd *pd, uint64_t offset, size_t length,
                                    uint64_t address, int fd, int access);
} ibv;

/* One port of an adapter. */
struct verbs_device {
    struct nic_device device;
    const struct settings *settings;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_device_attr limits;
    struct ibv_port_attr port;
    union ibv_gid gid;
    uint8_t port_number, gid_index;
    uint16_t pkey_index;
    uint64_t speed; /* in Gb/s, or 0 */
    bool near;      /* on the NUMA node where the context was opened */
};

struct verbs_memory {
    struct nic_memory memory;
    struct ibv_mr *mr;
};

static inline struct verbs_device *verbs_device_of(struct nic_device *device) {
    return CONTAINER_OF(device, struct verbs_device, device);
}

/* "cannot DO on DEVICE: cause", from errno, with the limit on locked memory if that may be it. */
COLD weft_status verbs_error(const struct verbs_device *device, const char *doing);
weft_status verbs_open(const struct settings *settings, struct nic_device *devices[NIC_DEVICES_MAX],
                       unsigned *count);
void verbs_close(struct nic_device *base);
weft_status verbs_register(struct nic_device *base, const struct nic_range *range,
                           struct nic_memory **registered);
void verbs_release(struct nic_memory *base);
#endif
