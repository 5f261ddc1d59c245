/* The verbs driver's devices: loading the library, choosing ports and their addresses, and
 * registering memory. */
#include "transport/rdma/verbs.h"

#ifdef HAVE_VERBS
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <glob.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/error.h"
#include "cm/netif.h"
#include "topology/topology.h"

enum { PKEY_MASK = 0x7fff, PKEY_FULL = 0x8000, TEXT_MAX = 64 };

struct verbs_library ibv;
static char load_error[256];

static void load(void) {
    if (ibv.get_device_list) /* a model has taken its place */
        return;
    void *library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
    bool whole = library;
#define X(name) whole = whole && (ibv.name = dlsym(library, "ibv_" #name));
    VERBS_CALLS(X)
#undef X
    if (whole)
        ibv.reg_dmabuf_mr = dlsym(library, "ibv_reg_dmabuf_mr");
    else
        (void)snprintf(load_error, sizeof load_error, "%s", dlerror());
}

weft_status verbs_error(const struct verbs_device *device, const char *doing) {
    struct rlimit limit;
    int error = errno;
    if ((error != ENOMEM && error != EPERM) || getrlimit(RLIMIT_MEMLOCK, &limit) != 0 ||
        limit.rlim_cur == RLIM_INFINITY)
        return error_errno("cannot %s on %s", doing, device->device.name);
    return error_set(WEFT_ERR_NO_MEMORY,
                     "cannot %s: the limit on locked memory is %" PRIu64 " KiB; raise ulimit -l",
                     doing, (uint64_t)limit.rlim_cur / KIB);
}

/* ---- Choosing ---- */

/* The first line of a file of the adapter in sysfs, or "". */
static const char *read_fact(const struct verbs_device *device, const char *name,
                             char text[TEXT_MAX]) {
    char path[IBV_SYSFS_PATH_MAX + TEXT_MAX];
    (void)snprintf(path, sizeof path, "%s/%s", device->context->device->ibdev_path, name);
    FILE *file = fopen(path, "re");
    if (!file || !fgets(text, TEXT_MAX, file))
        text[0] = '\0';
    if (file)
        (void)fclose(file);
    return text;
}

static bool is_roce(const struct verbs_device *device) {
    return device->port.link_layer == IBV_LINK_LAYER_ETHERNET;
}

/* RoCE v2 can be routed, and so can any address but a link-local one. 0 is for an empty entry. */
static int rank_gid(const struct verbs_device *device, int index, union ibv_gid *gid) {
    char name[TEXT_MAX], type[TEXT_MAX];
    struct in6_addr ip;
    if (ibv.query_gid(device->context, device->port_number, index, gid) != 0 ||
        !gid->global.interface_id)
        return 0;
    memcpy(&ip, gid, sizeof ip);
    (void)snprintf(name, sizeof name, "ports/%u/gid_attrs/types/%d", device->port_number, index);
    bool v2 = strstr(read_fact(device, name, type), "v2");
    return 1 + 4 * v2 + (IN6_IS_ADDR_V4MAPPED(&ip) ? 2 : !IN6_IS_ADDR_LINKLOCAL(&ip));
}

static const char *choose_gid(struct verbs_device *device) {
    int named = device->settings->verbs_gid, best = 0;
    for (int i = 0; i < device->port.gid_tbl_len && i <= UINT8_MAX; i++) {
        union ibv_gid gid;
        int rank =
            (named < 0 ? is_roce(device) || i == 0 : i == named) ? rank_gid(device, i, &gid) : 0;
        if (rank > best) {
            best = rank;
            device->gid = gid;
            device->gid_index = (uint8_t)i;
        }
    }
    return best ? NULL : named < 0 ? "has no address" : "has no address at WEFT_VERBS_GID";
}

/* With none named, the first of which the port is a full member, since two limited ones cannot
 * talk. Returns the key, or 0. */
static unsigned choose_pkey(struct verbs_device *device) {
    int named = device->settings->verbs_pkey;
    unsigned best = 0;
    for (int i = 0; i < device->port.pkey_tbl_len && !(best & PKEY_FULL); i++) {
        uint16_t wire = 0;
        (void)ibv.query_pkey(device->context, device->port_number, i, &wire);
        unsigned key = ntohs(wire);
        if (key & PKEY_MASK && (named < 0 || !((key ^ (unsigned)named) & PKEY_MASK)) &&
            (!best || key & PKEY_FULL)) {
            best = key;
            device->pkey_index = (uint16_t)i;
        }
    }
    return best & PKEY_MASK;
}

static uint64_t speed_of(const struct verbs_device *device) {
    char name[TEXT_MAX], text[TEXT_MAX];
    (void)snprintf(name, sizeof name, "ports/%u/rate", device->port_number);
    return strtoull(read_fact(device, name, text), NULL, 10);
}

/* For all that registered memory is used for. The source of a write counts as that of a send. */
static bool has_on_demand_paging(struct ibv_context *context, bool atomics) {
    const uint32_t needed = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_WRITE |
                            (atomics ? IBV_ODP_SUPPORT_ATOMIC : 0);
    struct ibv_device_attr_ex limits = {0};
    /* The header's own wrapper would tie us to the library at link time. */
    struct verbs_context *extended = verbs_get_ctx_op(context, query_device_ex);
    return extended && extended->query_device_ex(context, NULL, &limits, sizeof limits) == 0 &&
           limits.odp_caps.general_caps & IBV_ODP_SUPPORT &&
           (limits.odp_caps.per_transport_caps.rc_odp_caps & needed) == needed;
}

/* Returns why the port cannot be used, or NULL. */
static const char *examine(struct verbs_device *device) {
    struct nic_device *base = &device->device;
    char text[TEXT_MAX];
    if (ibv.query_device(device->context, &device->limits) != 0 ||
        ibv.query_port(device->context, device->port_number, (void *)&device->port) != 0)
        return "does not answer";
    if (device->context->device->transport_type != IBV_TRANSPORT_IB || !device->limits.max_srq)
        return "has no reliable connections with a shared receive queue";
    if (device->port.state != IBV_PORT_ACTIVE)
        return "is not active";
    const char *why = choose_gid(device);
    unsigned pkey = choose_pkey(device);
    if (why || !pkey)
        return why ? why : "is not in the partition; check WEFT_VERBS_PKEY";
    device->near = read_fact(device, "device/numa_node", text)[0] &&
                   strtol(text, NULL, 10) == topology_current_node();

    struct in6_addr ip;
    memcpy(&ip, &device->gid, sizeof ip);
    bool v4 = IN6_IS_ADDR_V4MAPPED(&ip);
    base->network = (uint64_t)pkey << 2 | is_roce(device) << 1 | v4;
    /* A hint only: the usual sizes of a subnet. */
    base->subnet = v4 ? ntohl(ip.s6_addr32[3]) >> 8
                      : (uint32_t)hash_u64(device->gid.global.subnet_prefix ^ device->port.sm_lid);
    device->speed = speed_of(device);
    base->max_access =
        device->limits.max_qp_rd_atom ? min_u64(device->port.max_msg_sz, 1024 * MIB) : 0;
    base->atomics = device->limits.atomic_cap != IBV_ATOMIC_NONE;
    base->on_demand = has_on_demand_paging(device->context, base->atomics);
    base->severs = true;
    if (is_roce(device))
        inet_ntop(v4 ? AF_INET : AF_INET6, v4 ? (void *)&ip.s6_addr32[3] : &ip, text, sizeof text);
    else
        (void)snprintf(text, sizeof text, "LID %u", device->port.lid);
    (void)snprintf(base->detail, sizeof base->detail, "%s %s, GID %u, MTU %u, %" PRIu64 " Gb/s",
                   is_roce(device) ? "RoCE" : "InfiniBand", text, device->gid_index,
                   128U << device->port.active_mtu, device->speed);
    device->pd = ibv.alloc_pd(device->context);
    return device->pd ? NULL : "gives no protection domain";
}

/* Its place in WEFT_VERBS_DEVICES, by the adapter's name or by the port's; SIZE_MAX if none. */
static size_t place_of(const struct settings *settings, const char *name) {
    char adapter[TEXT_MAX];
    (void)snprintf(adapter, sizeof adapter, "%.*s", (int)strcspn(name, ":"), name);
    return settings->verbs_devices
               ? min_u64((size_t)pattern_position(settings->verbs_devices, name),
                         (size_t)pattern_position(settings->verbs_devices, adapter))
               : 0;
}

static bool better(const struct verbs_device *a, const struct verbs_device *b) {
    size_t first = place_of(a->settings, a->device.name);
    size_t second = place_of(b->settings, b->device.name);
    if (first != second)
        return first < second;
    return a->speed != b->speed ? a->speed > b->speed : a->near && !b->near;
}

void verbs_close(struct nic_device *base) {
    struct verbs_device *device = verbs_device_of(base);
    if (device->pd)
        ibv.dealloc_pd(device->pd);
    if (device->context)
        ibv.close_device(device->context);
    free(device);
}

static void keep_if_good(struct nic_device *device, struct nic_device **best, unsigned *count) {
    unsigned at = *count;
    for (; at && better(verbs_device_of(device), verbs_device_of(best[at - 1])); at--)
        best[at] = best[at - 1];
    best[at] = device;
    if (++*count > NIC_DEVICES_MAX)
        verbs_close(best[--*count]);
}

weft_status verbs_open(const struct settings *settings, struct nic_device *devices[NIC_DEVICES_MAX],
                       unsigned *count) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    glob_t found;
    char pattern[PATH_MAX];
    const char *sysfs = secure_getenv("SYSFS_PATH"); /* as libibverbs does */
    (void)snprintf(pattern, sizeof pattern, "%s/class/infiniband_verbs/uverbs*",
                   sysfs ? sysfs : "/sys");
    if (glob(pattern, GLOB_NOSORT, NULL, &found) != 0)
        return error_set(WEFT_ERR_UNSUPPORTED, "this host has no RDMA device");
    globfree(&found);
    pthread_once(&once, load);
    if (load_error[0])
        return error_set(WEFT_ERR_UNSUPPORTED, "%s; install rdma-core", load_error);

    struct nic_device *best[NIC_DEVICES_MAX + 1];
    char reasons[ERROR_MAX] = "";
    struct ibv_device **adapters = ibv.get_device_list(NULL);
    *count = 0;
    for (struct ibv_device **adapter = adapters; adapter && *adapter; adapter++) {
        for (unsigned port = 1, ports = 1; port <= ports; port++) {
            struct verbs_device *device = malloc(sizeof *device);
            if (!device)
                break;
            *device = (struct verbs_device){.device.driver = &verbs_driver,
                                            .settings = settings,
                                            .context = ibv.open_device(*adapter),
                                            .port_number = (uint8_t)port};
            char *name = device->device.name;
            (void)snprintf(name, TEXT_MAX, "%.56s:%u", (*adapter)->name, device->port_number);
            const char *why =
                device->context ? examine(device) : "does not open; check /dev/infiniband";
            if (place_of(settings, name) == SIZE_MAX)
                why = "is not in WEFT_VERBS_DEVICES";
            ports = device->limits.phys_port_cnt;
            size_t used = strlen(reasons);
            if (why) {
                (void)snprintf(reasons + used, sizeof reasons - used, "%s%s %s", used ? ", " : "",
                               name, why);
                verbs_close(&device->device);
            } else {
                keep_if_good(&device->device, best, count);
            }
        }
    }
    if (adapters)
        ibv.free_device_list(adapters);
    memcpy(devices, best, *count * sizeof(struct nic_device *));
    return *count
               ? WEFT_OK
               : error_set(
                     WEFT_ERR_UNSUPPORTED, "%s",
                     reasons[0]
                         ? reasons
                         : "libibverbs finds no device; check its providers and /dev/infiniband");
}

/* ---- Memory ---- */

weft_status verbs_register(struct nic_device *base, const struct nic_range *range,
                           struct nic_memory **registered) {
    struct verbs_device *device = verbs_device_of(base);
    unsigned wanted = range->access;
    int access =
        (wanted & (NIC_LOCAL_WRITE | NIC_REMOTE_WRITE | NIC_REMOTE_ATOMIC) ? IBV_ACCESS_LOCAL_WRITE
                                                                           : 0) |
        (wanted & NIC_REMOTE_READ ? IBV_ACCESS_REMOTE_READ : 0) |
        (wanted & NIC_REMOTE_WRITE ? IBV_ACCESS_REMOTE_WRITE : 0) |
        (wanted & NIC_REMOTE_ATOMIC && base->atomics ? IBV_ACCESS_REMOTE_ATOMIC : 0) |
        (wanted & NIC_ON_DEMAND ? IBV_ACCESS_ON_DEMAND : 0);
    if (range->dmabuf && !ibv.reg_dmabuf_mr)
        return error_set(WEFT_ERR_UNSUPPORTED, "this rdma-core cannot register a dma-buf");
    struct verbs_memory *memory = malloc(sizeof *memory);
    if (!memory)
        return error_no_memory("a registration");
    memory->mr = range->dmabuf ? ibv.reg_dmabuf_mr(device->pd, range->offset, range->size,
                                                   (uintptr_t)range->start, range->fd, access)
                               : ibv.reg_mr(device->pd, range->start, range->size, access);
    if (!memory->mr) {
        weft_status status = verbs_error(device, "register memory");
        free(memory);
        return status;
    }
    memory->memory = (struct nic_memory){base, memory->mr->rkey, (uintptr_t)range->start};
    *registered = &memory->memory;
    return WEFT_OK;
}

void verbs_release(struct nic_memory *base) {
    struct verbs_memory *memory = CONTAINER_OF(base, struct verbs_memory, memory);
    ibv.dereg_mr(memory->mr);
    free(memory);
}
#endif
