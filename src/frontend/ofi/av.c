/* Address vectors. Both kinds are a table of names, which costs a peer nothing until it is used. */
#include <arpa/inet.h>
#include <stdio.h>

#include "endpoint.h"

struct av_entry av_get(struct av *av, fi_addr_t address) {
    pthread_mutex_lock(&av->lock);
    struct av_entry entry = address < av->count ? av->entries[address] : (struct av_entry){0};
    pthread_mutex_unlock(&av->lock);
    return entry;
}

size_t av_count(struct av *av) {
    pthread_mutex_lock(&av->lock);
    size_t count = av->count;
    pthread_mutex_unlock(&av->lock);
    return count;
}

/* Takes the lowest free index, as a table must. */
static int add(struct av *av, const union name *name, fi_addr_t *address) {
    char text[INET6_ADDRSTRLEN];
    if (name_is_socket(name) && !name_host(name, text))
        return refuse(FI_EADDRNOTAVAIL, "the wildcard address names no peer");
    if (!name_is_socket(name) && weft_address_check(name, sizeof name->worker) != WEFT_OK)
        return refuse(FI_EADDRNOTAVAIL, "%s", weft_last_error());
    while (av->first_free < av->count && av->entries[av->first_free].serial)
        av->first_free++;
    if (av->first_free == av->capacity) {
        struct av_entry *entries =
            reallocarray(av->entries, 2 * av->capacity + 16, sizeof *entries);
        if (!entries)
            return -FI_ENOMEM;
        av->entries = entries;
        av->capacity = 2 * av->capacity + 16;
    }
    av->count += av->first_free == av->count;
    av->entries[av->first_free] = (struct av_entry){*name, ++av->version};
    *address = av->first_free;
    return 0;
}

/* One call that inserts several names, each with its own result. */
struct insertion {
    struct av *av;
    fi_addr_t *addresses;
    uint64_t flags;
    void *context;
    size_t tried, inserted;
};

static int insertion_check(const struct insertion *insertion) {
    if (insertion->flags & ~(FI_MORE | FI_SYNC_ERR))
        return refuse(FI_EBADFLAGS, "an insertion takes no flags but FI_MORE and FI_SYNC_ERR");
    if ((insertion->flags & FI_SYNC_ERR) && (!insertion->context || insertion->av->asynchronous))
        return refuse(FI_EINVAL, "FI_SYNC_ERR needs an array as the context, and no FI_EVENT");
    if (insertion->av->asynchronous && !insertion->av->eq)
        return refuse(FI_ENOEQ, "an address vector with FI_EVENT needs an event queue");
    return 0;
}

/* `error` says that there is no name to insert. */
static void insertion_next(struct insertion *insertion, const union name *name, int error) {
    struct av *av = insertion->av;
    fi_addr_t address = FI_ADDR_NOTAVAIL;
    pthread_mutex_lock(&av->lock);
    error = error ? error : add(av, name, &address);
    pthread_mutex_unlock(&av->lock);
    if (insertion->addresses)
        insertion->addresses[insertion->tried] = address;
    if (insertion->flags & FI_SYNC_ERR)
        ((int *)insertion->context)[insertion->tried] = -error;
    if (error && av->asynchronous)
        eq_add_error(av->eq,
                     (struct fi_eq_entry){&av->fid.fid, insertion->context, insertion->tried},
                     -error, WEFT_ERR_INVALID, NULL, 0);
    insertion->tried++;
    insertion->inserted += !error;
}

static int insertion_end(const struct insertion *insertion) {
    struct av *av = insertion->av;
    if (!av->asynchronous)
        return (int)insertion->inserted;
    eq_add(av->eq, FI_AV_COMPLETE,
           (struct fi_eq_entry){&av->fid.fid, insertion->context, insertion->inserted});
    return 0;
}

static int av_insert(struct fid_av *fid, const void *names, size_t count, fi_addr_t *addresses,
                     uint64_t flags, void *context) {
    struct insertion insertion = {(struct av *)fid, addresses, flags, context, 0, 0};
    uint32_t format = insertion.av->domain->format;
    int error = count && !names ? refuse(FI_EINVAL, "the names to insert are NULL")
                                : insertion_check(&insertion);
    if (error)
        return error;
    for (const char *next = names; next && insertion.tried < count;) {
        union name name;
        size_t size = name_size(format, next);
        insertion_next(&insertion, &name,
                       name_read(&name, format, next, size)
                           ? 0
                           : refuse(FI_EADDRNOTAVAIL, "a name is not in the domain's addr_format"));
        next += size;
    }
    return insertion_end(&insertion);
}

/* The node `step` places on: an IP address counts up, and so does the number that ends a name. */
static bool step_node(const char *node, size_t step, char *text, size_t size) {
    uint8_t ip[16];
    int family = strchr(node, ':') ? AF_INET6 : AF_INET;
    if (inet_pton(family, node, ip) == 1) {
        for (int at = family == AF_INET ? 3 : 15; at >= 0; at--, step >>= 8)
            ip[at] = (uint8_t)(step += ip[at]);
        return inet_ntop(family, ip, text, size);
    }
    size_t stem = strlen(node);
    while (stem && node[stem - 1] >= '0' && node[stem - 1] <= '9')
        stem--;
    int length = step ? snprintf(text, size, "%.*s%0*llu", (int)stem, node,
                                 (int)strlen(node + stem), strtoull(node + stem, NULL, 10) + step)
                      : snprintf(text, size, "%s", node);
    return (!step || node[stem]) && (size_t)length < size;
}

static int av_insert_range(struct fid_av *fid, const char *node, size_t nodes, const char *service,
                           size_t services, fi_addr_t *addresses, uint64_t flags, void *context) {
    struct insertion insertion = {(struct av *)fid, addresses, flags, context, 0, 0};
    int error = node && service ? insertion_check(&insertion)
                                : refuse(FI_EINVAL, "an insertion needs a node and a service");
    if (error || !node)
        return error;
    for (size_t i = 0; i < nodes; i++) {
        char host[256];
        union name name = {0};
        error = step_node(node, i, host, sizeof host)
                    ? name_resolve(&name, insertion.av->domain->format, host, service, 0)
                    : refuse(FI_EINVAL, "\"%s\" is too long, or does not end in a number", node);
        for (size_t j = 0; j < services; j++) {
            insertion_next(&insertion, &name, error);
            name.in.sin_port = htons(name_port(&name) + 1);
        }
    }
    return insertion_end(&insertion);
}

static int av_insert_service(struct fid_av *fid, const char *node, const char *service,
                             fi_addr_t *address, uint64_t flags, void *context) {
    return av_insert_range(fid, node, 1, service, 1, address, flags, context);
}

static int av_remove(struct fid_av *fid, fi_addr_t *addresses, size_t count, uint64_t flags) {
    struct av *av = (struct av *)fid;
    int error = 0;
    pthread_mutex_lock(&av->lock);
    for (size_t i = 0; i < count; i++) {
        if (addresses[i] >= av->count || !av->entries[addresses[i]].serial) {
            error = refuse(FI_EINVAL, "an address to remove is not in the address vector");
            continue;
        }
        av->entries[addresses[i]].serial = 0;
        av->first_free = addresses[i] < av->first_free ? addresses[i] : av->first_free;
        av->removals++;
        av->version++;
    }
    pthread_mutex_unlock(&av->lock);
    return error;
}

static int av_look_up(struct fid_av *fid, fi_addr_t address, void *name, size_t *size) {
    struct av *av = (struct av *)fid;
    struct av_entry entry = av_get(av, address);
    if (!entry.serial)
        return refuse(FI_EINVAL, "the address to look up is not in the address vector");
    (void)name_write(&entry.name, av->domain->format, name, size); /* it may be cut short */
    return 0;
}

/* Of a worker's address it shows a hash, since that holds a secret. */
static const char *av_show(struct fid_av *fid, const void *bytes, char *text, size_t *size) {
    union name name = {0};
    char host[INET6_ADDRSTRLEN];
    uint32_t hash = 0;
    (void)name_read(&name, ((struct av *)fid)->domain->format, bytes, sizeof name);
    for (size_t i = 0; i < sizeof name.worker; i++)
        hash = (hash ^ name.worker.bytes[i]) * 16777619;
    const char *ip = name_is_socket(&name) ? name_host(&name, host) : NULL;
    int length =
        !name_is_socket(&name) ? snprintf(text, *size, "weft://%08x", hash)
        : name.any.sa_family == AF_INET
            ? snprintf(text, *size, "fi_sockaddr_in://%s:%u", ip ? ip : "0.0.0.0", name_port(&name))
            : snprintf(text, *size, "fi_sockaddr_in6://[%s]:%u", ip ? ip : "::", name_port(&name));
    *size = (size_t)length + 1;
    return text;
}

static int av_bind(struct fid *fid, struct fid *other, uint64_t flags) {
    struct av *av = (struct av *)fid;
    if (other->fclass != FI_CLASS_EQ || av->eq || flags)
        return refuse(FI_EINVAL, "an address vector takes one event queue, with no flags");
    av->eq = (struct eq *)other;
    av->eq->waiter.users++;
    return 0;
}

void av_release(struct av *av) {
    if (--av->references)
        return;
    free(av->entries);
    free(av);
}

static int av_close(struct fid *fid) {
    struct av *av = (struct av *)fid;
    if (av->users)
        return refuse(FI_EBUSY, "the address vector is still bound to an endpoint");
    if (av->eq) {
        eq_forget(av->eq, fid);
        av->eq->waiter.users--;
    }
    av->domain->users--;
    av_release(av);
    return 0;
}

int av_open(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **opened,
            void *context) {
    static struct fi_ops fid_ops = FID_OPS(av_close, av_bind, no_control);
    static struct fi_ops_av ops = {sizeof ops, av_insert,  av_insert_service, av_insert_range,
                                   av_remove,  av_look_up, av_show,           group_set_open};
    if (!attr || attr->type > FI_AV_TABLE || (attr->flags & ~(FI_EVENT | FI_SYMMETRIC | FI_READ)))
        return refuse(FI_EINVAL, "the address vector's type or flags are unknown");
    if (attr->name)
        return refuse(FI_ENOSYS, "an address vector cannot be shared by name");
    struct av *av = malloc(sizeof *av);
    if (!av)
        return -FI_ENOMEM;
    *av = (struct av){.fid = {{FI_CLASS_AV, context, &fid_ops}, &ops},
                      .domain = (struct domain *)domain,
                      .lock = PTHREAD_MUTEX_INITIALIZER,
                      .references = 1,
                      .asynchronous = attr->flags & FI_EVENT};
    if (attr->type == FI_AV_UNSPEC)
        attr->type = FI_AV_TABLE;
    av->domain->users++;
    *opened = &av->fid;
    return 0;
}
