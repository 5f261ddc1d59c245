/* The provider's entry point, and what all its objects share. */
#include "provider.h"

#include <stdarg.h>
#include <stdio.h>

struct fi_provider provider = {.version = FI_VERSION(WEFT_VERSION_MAJOR, WEFT_VERSION_MINOR),
                               .name = "weft",
                               .getinfo = info_get,
                               .fabric = fabric_open};

FI_EXT_INI {
    /* libfabric passes over a provider that is older than the program asks for. Its structures and
     * tables only grow at the end, and we touch nothing that our headers lack. */
    provider.fi_version = fi_version();
    return &provider;
}

int error_of(weft_status status) {
    switch (status) {
    case WEFT_AGAIN:
        return FI_EAGAIN;
    case WEFT_ERR_INVALID:
    case WEFT_ERR_MISMATCH:
    case WEFT_ERR_VERSION:
        return FI_EINVAL;
    case WEFT_ERR_NO_MEMORY:
        return FI_ENOMEM;
    case WEFT_ERR_UNSUPPORTED:
        return FI_EOPNOTSUPP;
    case WEFT_ERR_TRUNCATED:
        return FI_ETRUNC;
    case WEFT_ERR_CANCELLED:
    case WEFT_ERR_CLOSED:
        return FI_ECANCELED;
    case WEFT_ERR_TIMEOUT:
        return FI_ETIMEDOUT;
    case WEFT_ERR_PEER_CLOSED:
        return FI_ESHUTDOWN;
    case WEFT_ERR_PEER_LOST:
        return FI_ECONNRESET;
    case WEFT_ERR_UNREACHABLE:
        return FI_EHOSTUNREACH;
    case WEFT_ERR_DENIED:
        return FI_EACCES;
    case WEFT_ERR_REJECTED:
        return FI_ECONNREFUSED;
    case WEFT_ERR_LIMIT:
        return FI_ENOBUFS;
    default:
        return FI_EIO;
    }
}

int refuse(int error, const char *format, ...) {
    char error_string[512];
    va_list args;
    va_start(args, format);
    (void)vsnprintf(error_string, sizeof error_string, format, args);
    va_end(args);
    FI_WARN(&provider, FI_LOG_CORE, "%s\n", error_string);
    return -error;
}

int refuse_as_weft(weft_status status) {
    return refuse(error_of(status), "%s", weft_last_error());
}

void error_data_give(uint32_t version, char *error_string, void **data, size_t *size) {
    size_t needed = *error_string ? strlen(error_string) + 1 : 0;
    if (version >= FI_VERSION(1, 5) && *size && *data && needed) {
        (void)snprintf(*data, *size, "%s", error_string);
        *size = needed < *size ? needed : *size;
        return;
    }
    if (needed || version < FI_VERSION(1, 5) || !*size) /* a caller's buffer stays the caller's */
        *data = needed ? error_string : NULL;
    if (version >= FI_VERSION(1, 5))
        *size = needed;
}

const char *error_text(int status, const void *error_string, char *buffer, size_t size) {
    const char *text =
        error_string && *(const char *)error_string ? error_string : weft_status_name(status);
    if (!buffer || !size)
        return text;
    if (buffer != text)
        (void)snprintf(buffer, size, "%s", text);
    return buffer;
}

int no_bind(struct fid *fid, struct fid *other, uint64_t flags) {
    return refuse(FI_ENOSYS, "nothing can be bound to this kind of object");
}

int no_control(struct fid *fid, int command, void *argument) {
    return -FI_ENOSYS;
}

int no_ops_open(struct fid *fid, const char *name, uint64_t flags, void **ops, void *context) {
    return -FI_ENOSYS;
}

size_t bag_find(const struct bag *bag, const void *item) {
    size_t at = 0;
    while (at < bag->count && bag->items[at] != item)
        at++;
    return at;
}

bool bag_add(struct bag *bag, void *item) {
    if (!(bag->count & (bag->count - 1))) {
        void **items = reallocarray(bag->items, 2 * bag->count + 1, sizeof *items);
        if (!items)
            return false;
        bag->items = items;
    }
    bag->items[bag->count++] = item;
    return true;
}

bool bag_remove(struct bag *bag, const void *item) {
    size_t at = bag_find(bag, item);
    if (at == bag->count)
        return false;
    memmove(bag->items + at, bag->items + at + 1, (--bag->count - at) * sizeof *bag->items);
    return true;
}
