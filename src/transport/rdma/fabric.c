/* The driver on libfabric. A nic is a domain with one reliable datagram endpoint, and a path is an
 * entry of its address vector. The nic's lock serialises all calls on the domain, which is the one
 * threading model that every provider has. */
#include "transport/rdma/nic.h"

#ifdef WITH_LIBFABRIC
#include <pthread.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/timerfd.h>

#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/fd.h"
#include "base/map.h"
#include "transport/rdma/fabric.h"

#define NAP_MIN (50 * MICROSECOND)
#define NAP_MAX (4 * MILLISECOND)
#define SILENCE (100 * MILLISECOND)
#define SILENCE_WAIT_MAX SECOND

enum { EVENTS_MAX = 32, NONCE_SIZE = 8 };

struct fabric_nic {
    struct nic nic;
    const struct fi_info *info;
    pthread_mutex_t lock;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
    struct map entries;      /* by a hash of the address */
    struct nic_work *failed; /* as it was posted, and yet to be reported */
    uint64_t nonce;
    uint64_t nap;
    int timer_fd;
    bool waitable;  /* the completion queue has a descriptor */
    bool receives;  /* it carries packets, and not only reads and writes */
    bool refused;   /* a post found no room since the last sleep */
    unsigned posts; /* under way */
    char error[160];
};

/* It stays when its path closes: providers keep their sequence numbers in it, and may not lose it
 * while work is under way. The nonce tells a new endpoint from an old one with the same address. */
struct entry {
    fi_addr_t address;
    uint64_t nonce;
};

struct fabric_path {
    struct nic_path path;
    fi_addr_t address;
};

struct fabric_memory {
    struct nic_memory memory;
    struct fabric_nic *nic;
    struct fid_mr *mr;
    void *descriptor;
};

_Static_assert(sizeof(struct fi_context2) <= offsetof(struct nic_work, next), "a context fits");

static struct fabric_nic *nic_of(struct nic *nic) {
    return CONTAINER_OF(nic, struct fabric_nic, nic);
}

static weft_status failure(const struct fabric_nic *own, const char *what, int error) {
    return error_set(WEFT_ERR_SYSTEM, "%s cannot %s: %s", own->nic.device->name, what,
                     libfabric.strerror(-error));
}

/* ---- Memory ---- */

static uint64_t rights_for(const struct fabric_nic *own, unsigned access) {
    uint64_t rma = (access & NIC_LOCAL_WRITE ? FI_READ : 0) | FI_WRITE |
                   (access & NIC_REMOTE_READ ? FI_REMOTE_READ : 0) |
                   (access & NIC_REMOTE_WRITE ? FI_REMOTE_WRITE : 0);
    return FI_SEND | (access & NIC_LOCAL_WRITE ? FI_RECV : 0) |
           (own->info->caps & FI_RMA ? rma : 0);
}

static int register_range(struct fabric_nic *own, const struct nic_range *range,
                          struct fid_mr **mr) {
    struct iovec bytes = {range->start, range->size};
    size_t key_size = own->info->domain_attr->mr_key_size;
    uint64_t mask = key_size && key_size < 8 ? ((uint64_t)1 << 8 * key_size) - 1 : UINT64_MAX;
    uint64_t flags = 0;
    struct fi_mr_attr attributes = {.mr_iov = &bytes,
                                    .iov_count = 1,
                                    .access = rights_for(own, range->access),
                                    .iface = range->cuda ? FI_HMEM_CUDA : FI_HMEM_SYSTEM,
                                    .device.cuda = range->ordinal};
#ifdef FI_MR_DMABUF
    struct fi_mr_dmabuf dmabuf = {range->fd, range->offset, range->size,
                                  (char *)range->start - range->offset};
    if (range->dmabuf && libfabric.version() >= FI_VERSION(1, 20)) {
        attributes.dmabuf = &dmabuf;
        flags = FI_MR_DMABUF;
    }
#endif
    if (range->cuda && !(own->info->caps & FI_HMEM))
        return -FI_ENOSYS;
    /* The provider's port is open to all, so a key that we choose must not be guessed. */
    randombytes_buf(&attributes.requested_key, sizeof attributes.requested_key);
    attributes.requested_key &= mask;
    int error = fi_mr_regattr(own->domain, &attributes, flags, mr);
    if (error || !(own->info->domain_attr->mr_mode & FI_MR_ENDPOINT))
        return error;
    if ((error = fi_mr_bind(*mr, &own->ep->fid, 0)) || (error = fi_mr_enable(*mr)))
        fi_close(&(*mr)->fid);
    return error;
}

static weft_status register_mr(struct nic_device *device, const struct nic_range *range,
                               struct nic_memory **registered) {
    struct fabric_nic *own = nic_of(range->nic);
    struct fabric_memory *memory = malloc(sizeof *memory);
    if (!memory)
        return error_no_memory("a registration");
    struct fid_mr *mr = NULL;
    bool by_address = own->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
    pthread_mutex_lock(&own->lock);
    int error = register_range(own, range, &mr);
    if (!error)
        *memory = (struct fabric_memory){
            {device, fi_mr_key(mr), by_address ? (uintptr_t)range->start : 0},
            own,
            mr,
            fi_mr_desc(mr)};
    pthread_mutex_unlock(&own->lock);
    if (!error) {
        *registered = &memory->memory;
        return WEFT_OK;
    }
    free(memory);
    struct rlimit limit;
    if (error != -FI_ENOMEM || getrlimit(RLIMIT_MEMLOCK, &limit) || limit.rlim_cur == RLIM_INFINITY)
        return failure(own, "register memory", error);
    return error_set(WEFT_ERR_NO_MEMORY,
                     "%s cannot register %zu bytes under a locked-memory limit of %llu KiB; raise "
                     "`ulimit -l`",
                     device->name, range->size, (unsigned long long)(limit.rlim_cur / KIB));
}

static void release(struct nic_memory *registered) {
    struct fabric_memory *memory = CONTAINER_OF(registered, struct fabric_memory, memory);
    pthread_mutex_lock(&memory->nic->lock);
    fi_close(&memory->mr->fid);
    pthread_mutex_unlock(&memory->nic->lock);
    free(memory);
}

/* ---- Nics and paths ---- */

static void nic_close(struct nic *nic) {
    struct fabric_nic *own = nic_of(nic);
    fd_close(&own->timer_fd);
    fd_close(&nic->fd);
    /* Each begins with its fid. */
    void *objects[] = {own->ep, own->av, own->cq, own->domain};
    for (size_t i = 0; i < COUNT_OF(objects); i++)
        if (objects[i])
            fi_close(objects[i]);
    for (size_t i = 0; i < own->entries.capacity; i++)
        free(own->entries.slots[i].value);
    map_free(&own->entries);
    pthread_mutex_destroy(&own->lock);
    free(own);
}

/* Says whether there was anything. */
static bool drop_completions(struct fabric_nic *own) {
    struct fi_cq_msg_entry dropped[EVENTS_MAX];
    bool any = false;
    while (fi_cq_read(own->cq, dropped, EVENTS_MAX) > 0 ||
           fi_cq_readerr(own->cq, &(struct fi_cq_err_entry){0}, 0) > 0)
        any = true;
    return any;
}

/* As it closes, rxm handles the packets that are unread, its own among them, with the receives'
 * registrations. So the registrations go last, unless they are bound to the endpoint. It can also
 * crash on a packet that is arriving, so the peers must fall silent first, which they do on reading
 * our goodbye. */
static void halt(struct nic *nic) {
    struct fabric_nic *own = nic_of(nic);
    if (own->info->domain_attr->mr_mode & FI_MR_ENDPOINT)
        return;
    bool fragile =
        own->receives && own->entries.count && strstr(own->info->fabric_attr->prov_name, "ofi_rxm");
    uint64_t start = clock_now();
    pthread_mutex_lock(&own->lock);
    for (uint64_t heard = start;; nanosleep(&(struct timespec){.tv_nsec = MILLISECOND}, NULL)) {
        uint64_t now = clock_now();
        heard = drop_completions(own) ? now : heard;
        if (!fragile || now - heard >= SILENCE || now - start >= SILENCE_WAIT_MAX)
            break;
    }
    fi_close(&own->ep->fid);
    own->ep = NULL;
    pthread_mutex_unlock(&own->lock);
}

static bool watch(struct fabric_nic *own, int fd) {
    return !epoll_ctl(own->nic.fd, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN});
}

static int open_queue(struct fabric_nic *own) {
    struct fi_cq_attr attributes = {.size = own->info->tx_attr->size + own->info->rx_attr->size,
                                    .format = FI_CQ_FORMAT_MSG,
                                    .wait_obj = FI_WAIT_FD};
    int fd;
    /* rxd has a descriptor, which does not tell when to repeat a packet. */
    if (!strstr(own->info->fabric_attr->prov_name, "ofi_rxd") &&
        !fi_cq_open(own->domain, &attributes, &own->cq, NULL)) {
        own->waitable = !fi_control(&own->cq->fid, FI_GETWAIT, &fd) && watch(own, fd);
        return 0;
    }
    own->cq = NULL;
    attributes.wait_obj = FI_WAIT_NONE;
    return fi_cq_open(own->domain, &attributes, &own->cq, NULL);
}

static int open_endpoint(struct fabric_nic *own, struct fabric_device *device) {
    struct fi_av_attr av = {.type = device->info->domain_attr->av_type};
    int error;
    if ((error = fi_domain(device->fabric, device->info, &own->domain, NULL)) ||
        (error = open_queue(own)) || (error = fi_av_open(own->domain, &av, &own->av, NULL)) ||
        (error = fi_endpoint(own->domain, device->info, &own->ep, NULL)) ||
        (error = fi_ep_bind(own->ep, &own->av->fid, 0)) ||
        (error = fi_ep_bind(own->ep, &own->cq->fid, FI_TRANSMIT | FI_RECV)))
        return error;
    return fi_enable(own->ep);
}

/* Nothing is injected: the failure of such a packet could not be traced to its path. */
static weft_status nic_open(struct nic_device *device, struct nic **opened) {
    struct fabric_nic *own = calloc(1, sizeof *own);
    if (!own)
        return error_no_memory("an endpoint");
    own->info = fabric_device_of(device)->info;
    own->nic = (struct nic){.device = device,
                            .receive_max = (uint32_t)min_u64(own->info->rx_attr->size, UINT32_MAX)};
    pthread_mutex_init(&own->lock, NULL);
    randombytes_buf(&own->nonce, sizeof own->nonce);
    fd_begin();
    own->nic.fd = fd_end(epoll_create1(EPOLL_CLOEXEC));
    fd_begin();
    own->timer_fd = fd_end(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
    weft_status status = WEFT_OK;
    if (own->nic.fd < 0 || own->timer_fd < 0 || !watch(own, own->timer_fd)) {
        status = error_errno("cannot make an endpoint's descriptors");
    } else {
        fabric_guard_begin();
        int error = open_endpoint(own, fabric_device_of(device));
        fabric_guard_end();
        status = error ? failure(own, "open an endpoint", error) : WEFT_OK;
    }
    if (status == WEFT_OK)
        *opened = &own->nic;
    else
        nic_close(&own->nic);
    return status;
}

static weft_status path_open(struct nic *nic, struct nic_path **opened) {
    struct fabric_nic *own = nic_of(nic);
    struct fabric_path *path = calloc(1, sizeof *path);
    if (!path)
        return error_no_memory("a path");
    size_t size = NIC_NAME_MAX - NONCE_SIZE;
    pthread_mutex_lock(&own->lock);
    int error = fi_getname(&own->ep->fid, path->path.name + NONCE_SIZE, &size);
    pthread_mutex_unlock(&own->lock);
    if (error) {
        free(path);
        return failure(own, "name its endpoint", error);
    }
    memcpy(path->path.name, &own->nonce, NONCE_SIZE);
    path->path.name_size = (uint32_t)(NONCE_SIZE + size);
    path->path.nic = nic;
    *opened = &path->path;
    return WEFT_OK;
}

static int insert(struct fabric_nic *own, const char *name, struct entry *entry, uint64_t nonce) {
    /* Addresses that are strings go in as a list of pointers. */
    bool listed = own->info->addr_format == FI_ADDR_STR;
    if (entry->nonce)
        fi_av_remove(own->av, &entry->address, 1, 0);
    int count =
        fi_av_insert(own->av, listed ? (const void *)&name : name, 1, &entry->address, 0, NULL);
    entry->nonce = count == 1 ? nonce : 0;
    return count == 1 ? 0 : count < 0 ? count : -FI_EADDRNOTAVAIL;
}

static weft_status connect_path(struct nic_path *path, const uint8_t *name, size_t size) {
    struct fabric_nic *own = nic_of(path->nic);
    _Alignas(8) char address[NIC_NAME_MAX] = {0}; /* so that a string ends */
    uint64_t nonce;
    uint64_t hash = 0;
    if (size <= NONCE_SIZE || size > NIC_NAME_MAX)
        return failure(own, "read the peer's address", -FI_EINVAL);
    memcpy(&nonce, name, NONCE_SIZE);
    memcpy(address, name + NONCE_SIZE, size - NONCE_SIZE);
    for (size_t i = NONCE_SIZE; i < size; i++)
        hash = hash_u64(hash ^ name[i] ^ i << 8);
    struct entry *entry = map_get(&own->entries, hash);
    if (!entry && (!(entry = calloc(1, sizeof *entry)) || !map_put(&own->entries, hash, entry))) {
        free(entry);
        return error_no_memory("a path");
    }
    pthread_mutex_lock(&own->lock);
    int error = entry->nonce == (nonce | 1) ? 0 : insert(own, address, entry, nonce | 1);
    pthread_mutex_unlock(&own->lock);
    CONTAINER_OF(path, struct fabric_path, path)->address = entry->address;
    return error ? failure(own, "take the peer's address", error) : WEFT_OK;
}

static void path_close(struct nic_path *path) {
    free(CONTAINER_OF(path, struct fabric_path, path));
}

/* ---- Work ---- */

static ssize_t post_one(struct fabric_nic *own, fi_addr_t peer, struct nic_work *work) {
    void *descriptor = CONTAINER_OF(work->memory, struct fabric_memory, memory)->descriptor;
    switch (work->verb) {
    case NIC_RECEIVE:
        return fi_recv(own->ep, work->bytes, work->size, descriptor, peer, work);
    case NIC_SEND:
        return fi_send(own->ep, work->bytes, work->size, descriptor, peer, work);
    case NIC_READ:
        return fi_read(own->ep, work->bytes, work->size, descriptor, peer, work->address, work->key,
                       work);
    case NIC_WRITE: {
        struct iovec here = {work->bytes, work->size};
        struct fi_rma_iov there = {work->address, work->size, work->key};
        return fi_writemsg(own->ep,
                           &(struct fi_msg_rma){&here, &descriptor, 1, peer, &there, 1, work, 0},
                           FI_COMPLETION | FI_DELIVERY_COMPLETE);
    }
    default:
        return -FI_ENOSYS;
    }
}

/* rxd of libfabric 1.17 loses a send when its queue is full, so the queue is never quite filled. */
static bool has_room(const struct fabric_nic *own, const struct nic_work *work) {
    size_t size = own->info->tx_attr->size;
    return work->verb == NIC_RECEIVE || !size || own->posts < size - size / 16;
}

static struct nic_work *post_to(struct fabric_nic *own, fi_addr_t peer, struct nic_work *list) {
    pthread_mutex_lock(&own->lock);
    while (list) {
        struct nic_work *work = list;
        ssize_t error = has_room(own, work) ? post_one(own, peer, work) : -FI_EAGAIN;
        if (error == -FI_EAGAIN) {
            own->refused = true;
            break;
        }
        list = work->next;
        own->posts += work->verb != NIC_RECEIVE;
        own->receives |= work->verb == NIC_RECEIVE;
        if (error) {
            (void)snprintf(own->error, sizeof own->error, "%s", libfabric.strerror((int)-error));
            work->next = own->failed;
            own->failed = work;
        }
    }
    own->nap = 0;
    pthread_mutex_unlock(&own->lock);
    return list;
}

static struct nic_work *receive(struct nic *nic, struct nic_work *list) {
    return post_to(nic_of(nic), FI_ADDR_UNSPEC, list);
}

static struct nic_work *post(struct nic_path *path, struct nic_work *list) {
    return post_to(nic_of(path->nic), CONTAINER_OF(path, struct fabric_path, path)->address, list);
}

static bool inject(struct nic_path *path, const void *bytes, size_t size) {
    (void)path, (void)bytes, (void)size;
    return false;
}

static COLD unsigned take_error(struct fabric_nic *own, struct nic_event *event) {
    struct fi_cq_err_entry entry = {0};
    if (own->failed) {
        entry.op_context = own->failed;
        own->failed = own->failed->next;
    } else if (fi_cq_readerr(own->cq, &entry, 0) == 1) {
        (void)snprintf(own->error, sizeof own->error, "%s", libfabric.strerror(abs(entry.err)));
    }
    *event = (struct nic_event){.work = entry.op_context, .error = own->error};
    return event->work != NULL;
}

static unsigned poll_nic(struct nic *nic, struct nic_event *events, unsigned most) {
    struct fabric_nic *own = nic_of(nic);
    struct fi_cq_msg_entry entries[EVENTS_MAX];
    unsigned count = 0;
    pthread_mutex_lock(&own->lock);
    ssize_t got =
        own->failed ? -FI_EAVAIL : fi_cq_read(own->cq, entries, min_u64(most, EVENTS_MAX));
    if (got == -FI_EAVAIL)
        count = take_error(own, events);
    for (ssize_t i = 0; i < got; i++)
        if (entries[i].op_context)
            events[count++] =
                (struct nic_event){.work = entries[i].op_context, .size = entries[i].len};
    for (unsigned i = 0; i < count; i++)
        own->posts -= events[i].work->verb != NIC_RECEIVE;
    own->nap = count ? 0 : own->nap;
    pthread_mutex_unlock(&own->lock);
    return count;
}

/* A descriptor tells neither of room nor of a connection that has been made. So a timer ends the
 * sleep while work waits, or if there is none, and its naps grow while nothing happens. */
static bool arm(struct nic *nic) {
    struct fabric_nic *own = nic_of(nic);
    struct fid *queue = &own->cq->fid;
    pthread_mutex_lock(&own->lock);
    int error = own->waitable ? fi_trywait(fabric_device_of(nic->device)->fabric, &queue, 1) : 0;
    bool quiet = error != -FI_EAGAIN && !own->failed;
    if (quiet) {
        bool naps = error || !own->waitable || own->refused || own->posts;
        own->nap = min_u64(max_u64(own->nap + own->nap / 4, NAP_MIN), NAP_MAX);
        own->refused = false;
        timerfd_settime(own->timer_fd, 0,
                        &(struct itimerspec){.it_value.tv_nsec = naps ? (long)own->nap : 0}, NULL);
    }
    pthread_mutex_unlock(&own->lock);
    return quiet;
}

const struct nic_driver fabric_driver = {.name = "fabric",
                                         .bit = TRANSPORT_FABRIC,
                                         .open = fabric_devices_open,
                                         .close = fabric_device_close,
                                         .register_mr = register_mr,
                                         .release = release,
                                         .nic_open = nic_open,
                                         .halt = halt,
                                         .nic_close = nic_close,
                                         .path_open = path_open,
                                         .connect = connect_path,
                                         .path_close = path_close,
                                         .receive = receive,
                                         .post = post,
                                         .inject = inject,
                                         .poll = poll_nic,
                                         .arm = arm};

#endif
