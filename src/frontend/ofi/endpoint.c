/* The life of an endpoint: opening, binding, options, enabling and closing. */
#include "endpoint.h"

#include "frontend/mpi_tags.h"
#include "frontend/used.h"

enum { MIN_MULTI_RECV = 64 };

/* The options that version 1.21 has beyond our headers'. */
enum {
    OPT_CUDA_API_PERMITTED = FI_OPT_XPU_TRIGGER + 1,
    OPT_SHARED_MEMORY_PERMITTED,
    OPT_FIRST_MAX_SIZE,
    OPT_FIRST_INJECT_SIZE = OPT_FIRST_MAX_SIZE + 4,
    OPT_END = OPT_FIRST_INJECT_SIZE + 4
};

/* Endpoints share nothing when they transmit, so it only has to exist. */
struct shared_tx {
    struct fid_stx fid;
    struct domain *domain;
    _Atomic unsigned users;
};

/* ---- Enabling ---- */

int endpoint_start(struct endpoint *ep) {
    weft_context *context = ep->domain ? ep->domain->context : NULL;
    int error = context ? 0 : fabric_context(ep->fabric, &context);
    if (error || ep->worker)
        return error;
    /* Another thread may read the event queue, whatever the domain's threading. */
    if ((ep->eq || ep->connection_oriented) && !ep->guard->on)
        ep->guard->on = true;
    guard_enter(ep->guard);
    /* A locked worker wakes the thread that sleeps on it when another has done its work. */
    weft_status status = weft_worker_open(
        context, WEFT_ARGS(weft_worker_args, .flags = ep->guard->on ? WEFT_LOCKED : 0),
        &ep->worker);
    if (status == WEFT_OK && ep->mpi_layout)
        weft_worker_set_tag_reader(ep->worker, mpi_read_tag, (void *)ep->mpi_layout);
    error = status != WEFT_OK ? refuse_as_weft(status) : ep->domain ? access_listen(ep) : 0;
    if (!error && (!ep->domain ||
                   (!ep->connection_oriented && (name_port(&ep->local) || ep->domain->format))))
        error = connection_listen(ep);
    if (error) {
        weft_worker_close(ep->worker);
        ep->worker = NULL;
    }
    guard_leave(ep->guard);
    return error;
}

enum { WAITERS_MAX = 4 + DIRECTIONS };

/* Everything that makes progress on the endpoint. One may be listed twice. */
static size_t list_waiters(struct endpoint *ep, struct waiter *waiters[static WAITERS_MAX]) {
    size_t count = 0;
    if (ep->eq)
        waiters[count++] = &ep->eq->waiter;
    if (ep->tx_cq)
        waiters[count++] = &ep->tx_cq->waiter;
    if (ep->rx_cq)
        waiters[count++] = &ep->rx_cq->waiter;
    for (int direction = 0; direction < DIRECTIONS; direction++)
        if (ep->counters[direction])
            waiters[count++] = &ep->counters[direction]->waiter;
    if (ep->domain && ep->domain->has_thread)
        waiters[count++] = &ep->domain->everything;
    return count;
}

static void detach(struct endpoint *ep) {
    struct waiter *waiters[WAITERS_MAX];
    for (size_t i = 0, count = list_waiters(ep, waiters); i < count; i++)
        waiter_remove(waiters[i], ep);
}

int endpoint_enable(struct endpoint *ep) {
    if (ep->enabled)
        return 0;
    if (!ep->eq && ep->domain && ep->domain->eq) {
        ep->eq = ep->domain->eq;
        ep->eq->waiter.users++;
    }
    if (ep->connection_oriented && !ep->eq)
        return refuse(FI_ENOEQ, "bind an event queue to the endpoint first");
    if (!ep->connection_oriented && !ep->av)
        return refuse(FI_ENOAV, "bind an address vector to the endpoint first");
    struct waiter *waiters[WAITERS_MAX];
    int error = endpoint_start(ep);
    if (ep->eq && !ep->guard->on)
        ep->guard->on = true;
    for (size_t i = 0, count = list_waiters(ep, waiters); i < count && !error; i++)
        error = waiter_add(waiters[i], ep);
    guard_enter(ep->guard);
    if (!error && ep->inbox != ep && !bag_add(&ep->inbox->sharers, ep))
        error = -FI_ENOMEM;
    ep->enabled = !error;
    guard_leave(ep->guard);
    if (error)
        detach(ep);
    else
        used_report("ofi");
    return error;
}

/* ---- Binding ---- */

static int bind_cq(struct endpoint *ep, struct cq *cq, uint64_t flags) {
    uint64_t forced = flags & FI_SELECTIVE_COMPLETION ? 0 : FI_COMPLETION;
    if (cq->domain != ep->domain || !(flags & (FI_TRANSMIT | FI_RECV)) ||
        ((flags & FI_TRANSMIT) && ep->tx_cq) || ((flags & FI_RECV) && ep->rx_cq))
        return refuse(FI_EINVAL, "an endpoint takes one completion queue of its own domain for "
                                 "FI_TRANSMIT, and one for FI_RECV");
    if (flags & FI_TRANSMIT) {
        ep->tx_cq = cq;
        ep->tx_forced = forced;
        cq->waiter.users++;
    }
    if (flags & FI_RECV) {
        ep->rx_cq = cq;
        ep->rx_forced = forced;
        cq->waiter.users++;
    }
    return 0;
}

static int bind_counter(struct endpoint *ep, struct counter *counter, uint64_t flags) {
    static const uint64_t bits[DIRECTIONS] = {FI_SEND, FI_RECV, FI_WRITE, FI_READ};
    /* Remote accesses may be named, but they are counted only with FI_RMA_EVENT. */
    if (flags & ~(FI_SEND | FI_RECV | FI_WRITE | FI_READ | FI_REMOTE_READ | FI_REMOTE_WRITE))
        return refuse(FI_EBADFLAGS, "a counter counts FI_SEND, FI_RECV, FI_WRITE and FI_READ");
    for (int direction = 0; direction < DIRECTIONS; direction++)
        if (counter->domain != ep->domain || ((flags & bits[direction]) && ep->counters[direction]))
            return refuse(FI_EINVAL,
                          "an endpoint takes one counter of its own domain for each flag");
    for (int direction = 0; direction < DIRECTIONS; direction++) {
        if (flags & bits[direction]) {
            ep->counters[direction] = counter;
            counter->waiter.users++;
        }
    }
    return 0;
}

static int endpoint_bind(struct fid *fid, struct fid *other, uint64_t flags) {
    struct endpoint *ep = endpoint_of(fid);
    size_t class = other->fclass;
    if (ep->enabled && fid->fclass != FI_CLASS_SRX_CTX)
        return refuse(FI_EOPBADSTATE, "nothing can be bound to an endpoint that is enabled");
    if (class == FI_CLASS_CQ)
        return bind_cq(ep, (struct cq *)other, flags);
    if (class == FI_CLASS_CNTR)
        return bind_counter(ep, (struct counter *)other, flags);
    if (class == FI_CLASS_AV && !ep->av && ((struct av *)other)->domain == ep->domain) {
        ep->av = (struct av *)other;
        ep->av->users++;
    } else if (class == FI_CLASS_EQ && !ep->eq) {
        ep->eq = (struct eq *)other;
        ep->eq->waiter.users++;
    } else if (class == FI_CLASS_STX_CTX && !ep->shared_tx) {
        ep->shared_tx = (struct shared_tx *)other;
        ep->shared_tx->users++;
    } else if (class == FI_CLASS_SRX_CTX && ep->inbox == ep &&
               endpoint_of(other)->domain == ep->domain) {
        ep->inbox = endpoint_of(other);
        ep->inbox->users++;
    } else {
        return refuse(FI_EINVAL, "the object is of another domain, or the endpoint has one of its "
                                 "kind already, or takes none");
    }
    return 0;
}

/* ---- Closing ---- */

static void unbind(struct endpoint *ep) {
    struct waiter *waiters[WAITERS_MAX];
    for (size_t i = 0, count = list_waiters(ep, waiters); i < count; i++)
        waiters[i]->users--;
    if (ep->av)
        ep->av->users--;
    if (ep->shared_tx)
        ep->shared_tx->users--;
    if (ep->inbox != ep)
        ep->inbox->users--;
    --*(ep->domain ? &ep->domain->users : &ep->fabric->users);
}

static int endpoint_close(struct fid *fid) {
    struct endpoint *ep = endpoint_of(fid);
    if (fid != &ep->handle.fid.fid) {
        ep->users--;
        free(fid);
        return 0;
    }
    if (ep->users)
        return refuse(FI_EBUSY, "the endpoint still has an alias, or endpoints that share it");
    detach(ep);
    guard_enter(ep->guard);
    ep->closing = true;
    bag_remove(&ep->inbox->sharers, ep);
    requests_cancel_receives(ep);
    endpoint_linger(ep);
    groups_close(ep);
    copier_close(&ep->copier);
    weft_worker_close(ep->worker);
    connection_close(ep);
    routes_close(ep);
    requests_close(ep);
    guard_leave(ep->guard);
    if (ep->eq)
        eq_forget(ep->eq, fid);
    unbind(ep);
    if (!ep->domain)
        free(ep->guard);
    fi_freeinfo(ep->info);
    free(ep->sharers.items);
    free(ep);
    return 0;
}

/* ---- Control ---- */

static int set_flags(struct handle *handle, uint64_t flags) {
    if (!(flags & FI_TRANSMIT) == !(flags & FI_RECV))
        return refuse(FI_EINVAL, "default flags are for either FI_TRANSMIT or FI_RECV");
    *(flags & FI_TRANSMIT ? &handle->tx_flags : &handle->rx_flags) =
        flags & ~(FI_TRANSMIT | FI_RECV);
    return 0;
}

static int open_alias(const struct handle *handle, const struct fi_alias *request) {
    struct handle *alias = malloc(sizeof *alias);
    if (!alias)
        return -FI_ENOMEM;
    *alias = *handle;
    int error = set_flags(alias, request->flags);
    if (error) {
        free(alias);
        return error;
    }
    alias->ep->users++;
    *request->fid = &alias->fid.fid;
    return 0;
}

static int endpoint_control(struct fid *fid, int command, void *argument) {
    struct handle *handle = (struct handle *)fid;
    uint64_t *flags = argument;
    switch (command) {
    case FI_ENABLE:
        return endpoint_enable(handle->ep);
    case FI_BACKLOG: /* a listener has room for a flood of clients, whatever is asked */
        return handle->ep->domain ? -FI_ENOSYS : 0;
    case FI_ALIAS:
        return open_alias(handle, argument);
    case FI_SETOPSFLAG:
        return set_flags(handle, *flags);
    case FI_GETOPSFLAG:
        if (!(*flags & FI_TRANSMIT) == !(*flags & FI_RECV))
            return refuse(FI_EINVAL, "default flags are for either FI_TRANSMIT or FI_RECV");
        *flags = *flags & FI_TRANSMIT ? handle->tx_flags : handle->rx_flags;
        return 0;
    default:
        return -FI_ENOSYS;
    }
}

static ssize_t endpoint_cancel(struct fid *fid, void *context) {
    struct endpoint *ep = endpoint_of(fid);
    guard_enter(ep->guard);
    if (context)
        requests_cancel(ep, context);
    guard_leave(ep->guard);
    return 0; /* an operation that is not pending has ended, and has its own completion */
}

/* The value of an option that is a size, or 0. */
static size_t size_option(int option) {
    return option == FI_OPT_CM_DATA_SIZE                      ? WEFT_MAX_PRIVATE
           : option < OPT_FIRST_MAX_SIZE || option >= OPT_END ? 0
           : option < OPT_FIRST_INJECT_SIZE                   ? LENGTH_MAX
                                                              : INJECT_MAX;
}

static int endpoint_get_option(struct fid *fid, int level, int option, void *value, size_t *size) {
    const struct endpoint *ep = endpoint_of(fid);
    size_t answer = option == FI_OPT_MIN_MULTI_RECV ? ep->min_multi_recv : size_option(option);
    if (level != FI_OPT_ENDPOINT || (!answer && option != FI_OPT_MIN_MULTI_RECV))
        return -FI_ENOPROTOOPT;
    bool fits = *size >= sizeof answer;
    if (fits)
        memcpy(value, &answer, sizeof answer);
    *size = sizeof answer;
    return fits ? 0 : -FI_ETOOSMALL;
}

static int endpoint_set_option(struct fid *fid, int level, int option, const void *value,
                               size_t size) {
    struct endpoint *ep = endpoint_of(fid);
    size_t asked;
    if (level != FI_OPT_ENDPOINT)
        return -FI_ENOPROTOOPT;
    if (option == OPT_CUDA_API_PERMITTED && size != sizeof(bool))
        return -FI_EINVAL;
    if (option == OPT_CUDA_API_PERMITTED)
        return *(const bool *)value || !(ep->caps & FI_HMEM)
                   ? 0
                   : refuse(FI_EOPNOTSUPP, "FI_HMEM needs calls to the CUDA driver");
    if (option != FI_OPT_MIN_MULTI_RECV && (option == FI_OPT_CM_DATA_SIZE || !size_option(option)))
        return -FI_ENOPROTOOPT;
    if (size != sizeof asked)
        return refuse(FI_EINVAL, "the option's value is a size_t");
    memcpy(&asked, value, sizeof asked);
    if (option == FI_OPT_MIN_MULTI_RECV)
        ep->min_multi_recv = asked;
    else if (asked > size_option(option))
        return refuse(FI_EINVAL, "the size can be at most %zu", size_option(option));
    return 0;
}

static int no_tx_context(struct fid_ep *fid, int index, struct fi_tx_attr *attr,
                         struct fid_ep **opened, void *context) {
    return -FI_ENOSYS;
}

static int no_rx_context(struct fid_ep *fid, int index, struct fi_rx_attr *attr,
                         struct fid_ep **opened, void *context) {
    return -FI_ENOSYS;
}

static ssize_t no_size_left(struct fid_ep *fid) {
    return -FI_ENOSYS;
}

static struct fi_ops_ep endpoint_ops = {sizeof endpoint_ops, endpoint_cancel, endpoint_get_option,
                                        endpoint_set_option, no_tx_context,   no_rx_context,
                                        no_size_left,        no_size_left};

/* ---- Opening ---- */

static struct endpoint *endpoint_new(struct fabric *fabric, struct domain *domain, size_t class,
                                     void *context) {
    static struct fi_ops fid_ops = FID_OPS(endpoint_close, endpoint_bind, endpoint_control);
    struct endpoint *ep = calloc(1, sizeof *ep);
    if (!ep || !(ep->guard = domain ? &domain->guard : malloc(sizeof *ep->guard))) {
        free(ep);
        return NULL;
    }
    if (!domain)
        *ep->guard = (struct guard){true, PTHREAD_MUTEX_INITIALIZER};
    ep->handle.fid = (struct fid_ep){{class, context, &fid_ops},
                                     &endpoint_ops,
                                     &connection_ops,
                                     &message_ops,
                                     &rma_ops,
                                     &tagged_ops,
                                     &atomic_ops,
                                     &collective_ops};
    ep->handle.ep = ep->inbox = ep;
    ep->fabric = fabric;
    ep->domain = domain;
    ep->min_multi_recv = MIN_MULTI_RECV;
    ep->receive_args.size = sizeof ep->receive_args;
    struct chain *chains[] = {&ep->transmits, &ep->receives,      &ep->claims,
                              &ep->buffers,   &ep->conn_requests, &ep->groups};
    for (size_t i = 0; i < count_of(chains); i++)
        chain_init(chains[i]);
    ++*(domain ? &domain->users : &fabric->users);
    return ep;
}

static int configure(struct endpoint *ep, const struct fi_info *info) {
    enum fi_ep_type type = info && info->ep_attr ? info->ep_attr->type : FI_EP_UNSPEC;
    if (type != FI_EP_MSG && (type != FI_EP_RDM || !ep->domain))
        return refuse(FI_EINVAL,
                      "an endpoint is FI_EP_RDM or FI_EP_MSG, and a passive one the latter");
    ep->connection_oriented = type == FI_EP_MSG;
    ep->caps = info->caps | (info->rx_attr ? info->rx_attr->caps : 0);
    if (ep->fabric->fid.api_version >= FI_VERSION(2, 0) && (ep->caps & DIRECTED_IN_VERSION_2))
        ep->caps |= FI_DIRECTED_RECV;
    if (ep->connection_oriented)
        ep->caps &= ~FI_DIRECTED_RECV;
    ep->order = info->tx_attr ? info->tx_attr->msg_order : 0;
    ep->handle.tx_flags = info->tx_attr ? info->tx_attr->op_flags : 0;
    ep->handle.rx_flags = info->rx_attr ? info->rx_attr->op_flags : 0;
    ep->local.any.sa_family = info->addr_format == FI_SOCKADDR_IN6 ? AF_INET6 : AF_INET;
    if (info->src_addr &&
        !(name_read(&ep->local, info->addr_format, info->src_addr, info->src_addrlen) &&
          name_is_socket(&ep->local)))
        return refuse(FI_EINVAL, "the endpoint's src_addr is no socket address");
    if (info->dest_addr)
        (void)name_read(&ep->remote, info->addr_format, info->dest_addr, info->dest_addrlen);
    if (!ep->domain && !(ep->info = fi_dupinfo(info)))
        return -FI_ENOMEM;
    return info->handle && ep->domain ? connection_adopt(ep, info->handle) : 0;
}

static int open_configured(struct endpoint *ep, const struct fi_info *info,
                           struct fid_ep **opened) {
    int error = ep ? configure(ep, info) : -FI_ENOMEM;
    if (!error)
        *opened = &ep->handle.fid;
    else if (ep)
        endpoint_close(&ep->handle.fid.fid);
    return error;
}

int endpoint_open_active(struct fid_domain *fid, struct fi_info *info, struct fid_ep **opened,
                         void *context) {
    struct domain *domain = (struct domain *)fid;
    struct endpoint *ep = endpoint_new(domain->fabric, domain, FI_CLASS_EP, context);
    if (ep) /* fi_endpoint() is inline, so it is the client that calls */
        ep->mpi_layout = mpi_layout_on_ofi(mpi_family_of(__builtin_return_address(0)));
    return open_configured(ep, info, opened);
}

/* struct fid_pep is the start of struct fid_ep. */
int endpoint_open_passive(struct fid_fabric *fabric, struct fi_info *info, struct fid_pep **opened,
                          void *context) {
    return open_configured(endpoint_new((struct fabric *)fabric, NULL, FI_CLASS_PEP, context), info,
                           (struct fid_ep **)opened);
}

int endpoint_open_shared_rx(struct fid_domain *fid, struct fi_rx_attr *attr, struct fid_ep **opened,
                            void *context) {
    struct domain *domain = (struct domain *)fid;
    struct endpoint *ep = endpoint_new(domain->fabric, domain, FI_CLASS_SRX_CTX, context);
    if (!ep)
        return -FI_ENOMEM;
    ep->enabled = true;
    ep->caps = attr ? attr->caps : 0;
    ep->handle.rx_flags = attr ? attr->op_flags : 0;
    *opened = &ep->handle.fid;
    return 0;
}

static int shared_tx_close(struct fid *fid) {
    struct shared_tx *shared = (struct shared_tx *)fid;
    if (shared->users)
        return refuse(FI_EBUSY, "the shared context is still bound to an endpoint");
    shared->domain->users--;
    free(shared);
    return 0;
}

int endpoint_open_shared_tx(struct fid_domain *domain, struct fi_tx_attr *attr,
                            struct fid_stx **opened, void *context) {
    static struct fi_ops fid_ops = FID_OPS(shared_tx_close, no_bind, no_control);
    struct shared_tx *shared = malloc(sizeof *shared);
    if (!shared)
        return -FI_ENOMEM;
    *shared = (struct shared_tx){.fid.fid = {FI_CLASS_STX_CTX, context, &fid_ops},
                                 .domain = (struct domain *)domain};
    shared->domain->users++;
    *opened = &shared->fid;
    return 0;
}
