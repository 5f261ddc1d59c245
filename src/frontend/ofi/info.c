/* fi_getinfo(): what the provider offers, held against the program's hints. It opens nothing. */
#include <stdio.h>

#include "provider.h"

#define PRIMARY (FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_COLLECTIVE)
#define MESSAGE_MODIFIERS (FI_SEND | FI_RECV)
#define ACCESS_MODIFIERS (FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE)
#define COMMUNICATION (FI_LOCAL_COMM | FI_REMOTE_COMM)
#define TX_CAPS (PRIMARY | FI_SEND | FI_READ | FI_WRITE | FI_FENCE | FI_HMEM)
#define RX_CAPS                                                                                    \
    (PRIMARY | FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE | FI_DIRECTED_RECV | FI_MULTI_RECV |     \
     FI_SOURCE | FI_HMEM)
#define CONNECTIONLESS_CAPS (FI_COLLECTIVE | FI_DIRECTED_RECV)
/* The other is FI_TAGGED_MULTI_RECV. */
#define VERSION_2_CAPS (DIRECTED_IN_VERSION_2 | 1ULL << 46)

/* The first cost nothing. The others put fences between accesses, so they must be asked for. */
#define FREE_ORDERS                                                                                \
    (FI_ORDER_SAS | FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR |              \
     FI_ORDER_ATOMIC_WAW)
#define ORDERS                                                                                     \
    (FREE_ORDERS | FI_ORDER_RAR | FI_ORDER_RAW | FI_ORDER_WAR | FI_ORDER_WAW | FI_ORDER_SAR |      \
     FI_ORDER_SAW | FI_ORDER_RAS | FI_ORDER_WAS | FI_ORDER_RMA_RAR | FI_ORDER_RMA_RAW |            \
     FI_ORDER_RMA_WAR | FI_ORDER_RMA_WAW)

#define PROTOCOL (FI_PROV_SPECIFIC | 0x574654) /* "WFT" */
#define ASKED_BY_UTILITY_PROVIDER (1ULL << 59)
#define OR(hint, otherwise) ((hint) ? (hint) : (otherwise))
#define AT_LEAST(hint, least) ((hint) > (least) ? (hint) : (least))

/* Programs are tried with the limit that other providers have. More is there for the asking. */
enum { USUAL_PIECES = 4 };
enum { QUEUE_SIZE = 1024, QUEUE_MAX = 1 << 20, OBJECTS_MAX = 1 << 16, ERROR_DATA_MAX = 1024 };

/* The hints, with zeroes for the parts that are missing. */
struct wishes {
    uint32_t version;
    struct fi_info info;
    struct fi_tx_attr tx;
    struct fi_rx_attr rx;
    struct fi_ep_attr ep;
    struct fi_domain_attr domain;
    struct fi_fabric_attr fabric;
};

static struct wishes read_hints(uint32_t version, const struct fi_info *hints) {
    struct wishes wishes = {.version = version};
    if (!hints)
        return wishes;
    wishes.info = *hints;
    wishes.tx = hints->tx_attr ? *hints->tx_attr : wishes.tx;
    wishes.rx = hints->rx_attr ? *hints->rx_attr : wishes.rx;
    wishes.ep = hints->ep_attr ? *hints->ep_attr : wishes.ep;
    wishes.domain = hints->domain_attr ? *hints->domain_attr : wishes.domain;
    wishes.fabric = hints->fabric_attr ? *hints->fabric_attr : wishes.fabric;
    return wishes;
}

/* ---- Each check logs why it refuses ---- */

static bool has_bits(const char *field, uint64_t asked, uint64_t offered, enum fi_type type) {
    uint64_t lacking = asked & ~offered;
    char names[512] = "";
    if (lacking && fi_log_enabled(&provider, FI_LOG_INFO, FI_LOG_CORE))
        FI_INFO(&provider, FI_LOG_CORE, "the hints' %s asks for %s (%#llx), which Weft lacks\n",
                field, fi_tostr_r(names, sizeof names, &lacking, type),
                (unsigned long long)lacking);
    return !lacking;
}

static bool holds(bool condition, const char *error_string) {
    if (!condition)
        FI_INFO(&provider, FI_LOG_CORE, "%s\n", error_string);
    return condition;
}

static bool within_limits(const struct wishes *w) {
#define LIMIT(field, most)                                                                         \
    { #field, w->field, most }
    const struct {
        const char *field;
        size_t asked, most;
    } limits[] = {
        LIMIT(tx.inject_size, INJECT_MAX),
        LIMIT(tx.size, QUEUE_MAX),
        LIMIT(tx.iov_limit, PIECES_MAX),
        LIMIT(tx.rma_iov_limit, 1),
        LIMIT(rx.size, QUEUE_MAX),
        LIMIT(rx.iov_limit, PIECES_MAX),
        LIMIT(ep.max_msg_size, LENGTH_MAX),
        LIMIT(ep.max_order_raw_size, LENGTH_MAX),
        LIMIT(ep.max_order_war_size, LENGTH_MAX),
        LIMIT(ep.max_order_waw_size, LENGTH_MAX),
        LIMIT(ep.auth_key_size, 0),
        LIMIT(domain.auth_key_size, 0),
        LIMIT(ep.protocol_version, 1),
        LIMIT(domain.mr_key_size, 8),
        LIMIT(domain.cq_data_size, 8),
        LIMIT(domain.mr_iov_limit, 1),
        LIMIT(domain.max_ep_tx_ctx, 1),
        LIMIT(domain.max_ep_rx_ctx, 1),
        LIMIT(domain.max_err_data, ERROR_DATA_MAX),
        {"ep.tx_ctx_cnt", w->ep.tx_ctx_cnt == FI_SHARED_CONTEXT ? 1 : w->ep.tx_ctx_cnt, 1},
        {"ep.rx_ctx_cnt", w->ep.rx_ctx_cnt == FI_SHARED_CONTEXT ? 1 : w->ep.rx_ctx_cnt, 1},
    };
    for (size_t i = 0; i < count_of(limits); i++) {
        if (limits[i].asked > limits[i].most) {
            FI_INFO(&provider, FI_LOG_CORE, "the hints' %s is %zu, and Weft's limit is %zu\n",
                    limits[i].field, limits[i].asked, limits[i].most);
            return false;
        }
    }
    return true;
}

static uint64_t rx_caps(const struct wishes *w) {
    return RX_CAPS | (w->version >= FI_VERSION(2, 0) ? VERSION_2_CAPS : 0);
}

static bool is_ours(const char *name) {
    return !name || !strcmp(name, provider.name);
}

static bool acceptable(const struct wishes *w, enum fi_ep_type type) {
    uint64_t caps = (TX_CAPS | rx_caps(w) | COMMUNICATION | FI_REMOTE_CQ_DATA) &
                    ~(type == FI_EP_MSG ? CONNECTIONLESS_CAPS : 0);
    uint64_t flags = FI_COMPLETION | FI_INJECT | FI_MULTI_RECV | FI_REMOTE_CQ_DATA | LEVELS;
    uint64_t asked = w->info.caps | w->tx.caps | w->rx.caps;
    if ((asked & FI_HMEM) && ((asked & FI_ATOMIC) || !gpu_possible()))
        caps &= ~FI_HMEM;
    return has_bits("caps", asked, caps, FI_TYPE_CAPS) &&
           has_bits("domain.caps", w->domain.caps, COMMUNICATION, FI_TYPE_CAPS) &&
           has_bits("op_flags", w->tx.op_flags | w->rx.op_flags, flags, FI_TYPE_OP_FLAGS) &&
           has_bits("msg_order", w->tx.msg_order | w->rx.msg_order, ORDERS, FI_TYPE_MSG_ORDER) &&
           has_bits("comp_order", w->tx.comp_order | w->rx.comp_order, 0, FI_TYPE_MSG_ORDER) &&
           within_limits(w) &&
           holds(w->info.addr_format <= FI_SOCKADDR_IN6,
                 "the hints' addr_format is neither unspecified nor a socket address") &&
           holds(!w->ep.protocol || w->ep.protocol == PROTOCOL,
                 "the hints name another protocol, and Weft speaks only its own") &&
           holds(is_ours(w->fabric.name) && is_ours(w->domain.name),
                 "the hints name another fabric or domain; Weft's are both called \"weft\"");
}

/* ---- The answer ---- */

static uint64_t choose_caps(const struct wishes *w, enum fi_ep_type type) {
    uint64_t caps = w->info.caps | w->tx.caps | w->rx.caps;
    if (!caps && type == FI_EP_RDM)
        caps = PRIMARY | FI_DIRECTED_RECV;
    if (!(caps & PRIMARY))
        caps |= PRIMARY & ~FI_COLLECTIVE & ~(caps & FI_HMEM ? FI_ATOMIC : 0);
    if ((caps & (FI_MSG | FI_TAGGED | FI_COLLECTIVE)) && !(caps & MESSAGE_MODIFIERS))
        caps |= MESSAGE_MODIFIERS;
    if ((caps & (FI_RMA | FI_ATOMIC)) && !(caps & ACCESS_MODIFIERS))
        caps |= ACCESS_MODIFIERS;
    return caps | COMMUNICATION | FI_FENCE | (caps & FI_MSG ? FI_MULTI_RECV : 0);
}

/* Weft needs no mode, but its own keys cannot be guessed. Intel MPI offers to take keys and
 * addresses, and crashes on the one without the other. It cannot have both, since Open MPI 5 makes
 * the same offer for a domain that it has opened with neither. So that offer is declined, unless
 * strangers may connect. */
static int choose_mr_mode(const struct wishes *w, enum fi_ep_type type) {
    if (w->domain.mr_mode == FI_MR_BASIC || w->domain.mr_mode == FI_MR_SCALABLE)
        return w->domain.mr_mode;
    if (w->version < FI_VERSION(1, 5))
        return FI_MR_SCALABLE;
    bool declined = type == FI_EP_RDM && (w->domain.mr_mode & FI_MR_VIRT_ADDR);
    return declined ? 0 : w->domain.mr_mode & FI_MR_PROV_KEY;
}

static void describe_endpoint(struct fi_info *info, const struct wishes *w, enum fi_ep_type type) {
    uint64_t order = FREE_ORDERS | w->tx.msg_order | w->rx.msg_order;
    info->caps = choose_caps(w, type);
    info->handle = w->info.handle;
    *info->tx_attr = (struct fi_tx_attr){.caps = info->caps & TX_CAPS,
                                         .op_flags = w->tx.op_flags,
                                         .msg_order = order,
                                         .inject_size = INJECT_MAX,
                                         .size = AT_LEAST(w->tx.size, QUEUE_SIZE),
                                         .iov_limit = AT_LEAST(w->tx.iov_limit, USUAL_PIECES),
                                         .rma_iov_limit = 1};
    *info->rx_attr = (struct fi_rx_attr){.caps = info->caps & rx_caps(w),
                                         .op_flags = w->rx.op_flags,
                                         .msg_order = order,
                                         .size = AT_LEAST(w->rx.size, QUEUE_SIZE),
                                         .iov_limit = AT_LEAST(w->rx.iov_limit, USUAL_PIECES)};
    *info->ep_attr =
        (struct fi_ep_attr){.type = type,
                            .protocol = PROTOCOL,
                            .protocol_version = 1,
                            .max_msg_size = LENGTH_MAX,
                            .max_order_raw_size = LENGTH_MAX,
                            .max_order_war_size = LENGTH_MAX,
                            .max_order_waw_size = LENGTH_MAX,
                            .mem_tag_format = OR(w->ep.mem_tag_format, 0xaaaaaaaaaaaaaaaa),
                            .tx_ctx_cnt = OR(w->ep.tx_ctx_cnt, 1),
                            .rx_ctx_cnt = OR(w->ep.rx_ctx_cnt, 1)};
}

static void describe_domain(struct fi_info *info, const struct wishes *w) {
    *info->domain_attr = (struct fi_domain_attr){
        .domain = w->domain.domain,
        .name = strdup(provider.name),
        .threading = OR(w->domain.threading, FI_THREAD_SAFE),
        .control_progress = OR(w->domain.control_progress, FI_PROGRESS_AUTO),
        .data_progress = OR(w->domain.data_progress, FI_PROGRESS_MANUAL),
        .resource_mgmt = OR(w->domain.resource_mgmt, FI_RM_ENABLED),
        .av_type = w->domain.av_type,
        .mr_mode = choose_mr_mode(w, info->ep_attr->type),
        .mr_key_size = 8,
        .cq_data_size = 8,
        .cq_cnt = OBJECTS_MAX,
        .ep_cnt = OBJECTS_MAX,
        .tx_ctx_cnt = OBJECTS_MAX,
        .rx_ctx_cnt = OBJECTS_MAX,
        .max_ep_tx_ctx = 1,
        .max_ep_rx_ctx = 1,
        .max_ep_stx_ctx = OBJECTS_MAX,
        .max_ep_srx_ctx = OBJECTS_MAX,
        .cntr_cnt = OBJECTS_MAX,
        .mr_iov_limit = 1,
        .caps = COMMUNICATION,
        .max_err_data = ERROR_DATA_MAX,
        .mr_cnt = INT32_MAX};
    info->fabric_attr->fabric = w->fabric.fabric;
    info->fabric_attr->name = strdup(provider.name);
}

struct ends {
    union name source, destination;
    bool has_destination;
};

static bool find_ends(struct ends *ends, const struct fi_info *hints, const char *node,
                      const char *service, uint64_t flags) {
    uint32_t format = hints->addr_format;
    bool named = node || service;
    ends->has_destination = hints->dest_addr || (named && !(flags & FI_SOURCE));
    if (named && !(flags & FI_SOURCE)) {
        if (name_resolve(&ends->destination, format, node, service, flags))
            return false;
    } else if (hints->dest_addr &&
               !holds(name_read(&ends->destination, format, hints->dest_addr, hints->dest_addrlen),
                      "the hints' dest_addr is too short, or not in their addr_format")) {
        return false;
    }
    if (named && (flags & FI_SOURCE))
        return !name_resolve(&ends->source, format, node, service, flags);
    if (hints->src_addr)
        return holds(name_read(&ends->source, format, hints->src_addr, hints->src_addrlen) &&
                         name_is_socket(&ends->source),
                     "the hints' src_addr is no socket address; a worker's cannot be chosen");
    bool six = format == FI_SOCKADDR_IN6 ||
               (ends->has_destination && ends->destination.any.sa_family == AF_INET6);
    ends->source.any.sa_family = six ? AF_INET6 : AF_INET;
    return true;
}

static void *copy_name(const union name *name, uint32_t format, size_t *size) {
    *size = name_size(format, name);
    void *copy = malloc(*size);
    return copy ? memcpy(copy, name, *size) : NULL;
}

static struct fi_info *describe(const struct wishes *w, enum fi_ep_type type,
                                const struct ends *ends) {
    struct fi_info *info = fi_allocinfo();
    if (!info)
        return NULL;
    describe_endpoint(info, w, type);
    describe_domain(info, w);
    info->addr_format = w->info.addr_format;
    if (type == FI_EP_MSG && !info->addr_format)
        info->addr_format =
            ends->source.any.sa_family == AF_INET6 ? FI_SOCKADDR_IN6 : FI_SOCKADDR_IN;
    info->src_addr = copy_name(&ends->source, info->addr_format, &info->src_addrlen);
    if (ends->has_destination)
        info->dest_addr = copy_name(&ends->destination, info->addr_format, &info->dest_addrlen);
    if (info->src_addr && (info->dest_addr || !ends->has_destination) && info->domain_attr->name &&
        info->fabric_attr->name)
        return info;
    fi_freeinfo(info);
    return NULL;
}

int info_get(uint32_t version, const char *node, const char *service, uint64_t flags,
             const struct fi_info *hints, struct fi_info **info) {
    static const enum fi_ep_type types[] = {FI_EP_RDM, FI_EP_MSG};
    struct wishes wishes = read_hints(version, hints);
    struct ends ends = {0};
    struct fi_info **last = info;
    *info = NULL;
    if (!holds(!(flags & ASKED_BY_UTILITY_PROVIDER), "Weft needs no utility provider above it") ||
        !holds(!wishes.ep.type || wishes.ep.type == FI_EP_RDM || wishes.ep.type == FI_EP_MSG,
               "the hints' endpoint type is neither FI_EP_RDM nor FI_EP_MSG"))
        return -FI_ENODATA;
    for (size_t i = 0; i < count_of(types); i++) {
        if ((wishes.ep.type && wishes.ep.type != types[i]) || !acceptable(&wishes, types[i]))
            continue;
        if (!*info && !find_ends(&ends, &wishes.info, node, service, flags))
            break;
        if (types[i] == FI_EP_MSG && ends.has_destination &&
            !holds(name_is_socket(&ends.destination), "a connection needs a host and a port"))
            continue;
        if (!(*last = describe(&wishes, types[i], &ends))) {
            fi_freeinfo(*info);
            return -FI_ENOMEM;
        }
        last = &(*last)->next;
    }
    return *info ? 0 : -FI_ENODATA;
}
