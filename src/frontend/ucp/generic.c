/* Generic datatypes, as a layout of Weft's with callbacks, so that a client packs into the link and
 * unpacks from it. A client may handle whole elements only. Its pieces keep their edges on the way,
 * as in UCX. Where Weft or a contiguous sender makes a cut, the element that lies across it goes
 * through a small buffer, the spill. */
#include <dlfcn.h>

#include "frontend/ucp/request.h"

enum { ELEMENT_MAX = 32, SPILL_MIN = 256 }; /* MPI's longest element is a complex long double */

struct generic {
    ucp_generic_dt_ops_t ops;
    void *context;
    bool reentrant;
};

static struct generic *generic_of(ucp_datatype_t type) {
    return (struct generic *)(type & ~(ucp_datatype_t)UCP_DATATYPE_CLASS_MASK);
}

static size_t least(size_t a, size_t b) {
    return a < b ? a : b;
}

static bool grow_spill(struct convertor *convertor) {
    size_t capacity = convertor->capacity ? 2 * convertor->capacity : SPILL_MIN;
    char *spill = realloc(convertor->spill, capacity);
    if (!spill) {
        convertor->status = UCS_ERR_NO_MEMORY;
        return false;
    }
    convertor->spill = spill;
    convertor->capacity = capacity;
    return true;
}

/* ---- Packing. The spill has the `held` bytes before `edge`. ---- */

static size_t pack_elements(struct convertor *convertor, void *to, size_t room) {
    size_t packed = convertor->ops.pack(convertor->state, convertor->edge, to, room);
    if (packed > room) {
        convertor->status = UCS_ERR_IO_ERROR;
        return 0;
    }
    convertor->edge += packed;
    convertor->held = 0;
    return packed;
}

static void fill_spill(struct convertor *convertor) {
    size_t left = convertor->length - convertor->edge;
    for (bool roomy = convertor->spill || grow_spill(convertor); roomy;
         roomy = grow_spill(convertor)) {
        convertor->held =
            pack_elements(convertor, convertor->spill, least(left, convertor->capacity));
        if (!convertor->held && convertor->capacity >= left)
            convertor->status = UCS_ERR_IO_ERROR;
        if (convertor->held || convertor->status != UCS_OK)
            return;
    }
}

static void pack(void *base, uint64_t offset, void *packed, size_t length) {
    struct convertor *convertor = base;
    char *to = packed;
    /* A piece is asked for again, which is rare. Only the start is known to be an element's. */
    if (offset < convertor->edge - convertor->held)
        convertor->edge = convertor->held = 0;
    for (bool cut = false; length && convertor->status == UCS_OK;) {
        size_t part = 0;
        if (offset < convertor->edge) {
            part = least(length, convertor->edge - offset);
            memcpy(to, convertor->spill + convertor->held - (convertor->edge - offset), part);
        } else if (offset == convertor->edge && !cut) {
            part = pack_elements(convertor, to, length);
            cut = true;
        } else {
            fill_spill(convertor);
        }
        offset += part;
        to += part;
        length -= part;
    }
    memset(to, 0, length); /* after a failure, so that the link's old bytes do not go out */
}

/* Stops at an element's edge, once half the room is used. */
static size_t pack_some(void *base, uint64_t offset, void *to, size_t room) {
    struct convertor *convertor = base;
    size_t done = 0;
    for (size_t part = offset == convertor->edge; part && done <= room / 2 && done < room;
         done += part)
        part = convertor->status == UCS_OK
                   ? pack_elements(convertor, (char *)to + done, room - done)
                   : 0;
    if (done)
        return done;
    /* An element that is longer than the room goes in parts, of which the last ends at its edge. */
    if (offset == convertor->edge && convertor->status == UCS_OK)
        fill_spill(convertor);
    if (offset < convertor->edge)
        room = least(room, convertor->edge - offset);
    pack(base, offset, to, room);
    return room;
}

/* ---- Unpacking, in order. The spill has the `held` bytes after `edge`. ---- */

static ucs_status_t unpack_exactly(struct convertor *convertor, const void *from, size_t length) {
    ucs_status_t status =
        length ? convertor->ops.unpack(convertor->state, convertor->edge, from, length) : UCS_OK;
    if (status == UCS_OK)
        convertor->edge += length;
    return status;
}

/* Unpacks all but less than ELEMENT_MAX of the bytes, and returns how many. Given part of an
 * element, MPICH says "truncated", and not where the element began. So the last offsets are tried,
 * the most aligned first. */
static size_t unpack_elements(struct convertor *convertor, const char *from, size_t length) {
    size_t start = convertor->edge, end = start + length;
    ucs_status_t status = UCS_ERR_MESSAGE_TRUNCATED;
    if (!convertor->whole_elements)
        status = unpack_exactly(convertor, from, length);
    convertor->whole_elements = status != UCS_OK;
    for (size_t alignment = ELEMENT_MAX; alignment && status != UCS_OK; alignment /= 2) {
        size_t step = least(2 * alignment, ELEMENT_MAX);
        for (size_t cut = (end - alignment) % step;
             status != UCS_OK && cut < least(length, ELEMENT_MAX); cut += step)
            status = unpack_exactly(convertor, from, length - cut);
    }
    if (length >= ELEMENT_MAX)
        convertor->status = status;
    return convertor->edge - start;
}

static void unpack(void *base, uint64_t offset, const void *packed, size_t length) {
    struct convertor *convertor = base;
    const char *from = packed;
    if (convertor->status == UCS_OK && offset != convertor->edge + convertor->held)
        convertor->status = UCS_ERR_OUT_OF_RANGE;
    if (convertor->status == UCS_OK && convertor->held) {
        size_t added = least(length, ELEMENT_MAX), all = convertor->held + added;
        memcpy(convertor->spill + convertor->held, from, added);
        size_t rest = all - unpack_elements(convertor, convertor->spill, all);
        if (added == length) {
            memmove(convertor->spill, convertor->spill + all - rest, convertor->held = rest);
            return;
        }
        from += added - rest;
        length -= added - rest;
    }
    if (convertor->status != UCS_OK)
        return;
    size_t done = unpack_elements(convertor, from, length);
    convertor->held = length - done;
    if (convertor->held && convertor->status == UCS_OK &&
        (convertor->spill || grow_spill(convertor)))
        memcpy(convertor->spill, from + done, convertor->held);
}

/* ---- Requests ---- */

/* The datatype may be destroyed before the request ends, so its table is copied. */
void generic_describe(struct request *request, ucp_datatype_t type, const void *buffer,
                      size_t count, bool sending) {
    const struct generic *generic = generic_of(type);
    struct convertor *convertor = &data_stage(request)->convertor;
    convertor->ops = generic->ops;
    convertor->state = sending ? generic->ops.start_pack(generic->context, buffer, count)
                               : generic->ops.start_unpack(generic->context, (void *)buffer, count);
    convertor->length = generic->ops.packed_size(convertor->state);
    /* On a device, a convertor needs its own thread's context. */
    request->layout = (weft_layout){
        .size = sizeof(weft_layout),
        .kind = WEFT_LAYOUT_CALLBACKS,
        .pack = pack,
        .unpack = unpack,
        .pack_some = pack_some,
        .flags = generic->reentrant && !request->worker->context.gpu ? WEFT_ANY_THREAD : 0};
    request->buffer =
        (weft_buffer){convertor, convertor->length, &request->layout, .memory = WEFT_MEMORY_HOST};
}

ucs_status_t generic_finish(struct request *request) {
    struct convertor *convertor = &request->staging.convertor;
    /* Open MPI has freed its convertors by the time that it destroys the worker. */
    if (!request->worker->closing) {
        if (request->kind != REQUEST_SEND && convertor->status == UCS_OK)
            convertor->status = unpack_exactly(convertor, convertor->spill, convertor->held);
        convertor->ops.finish(convertor->state);
    }
    convertor->ops.finish = NULL;
    free(convertor->spill);
    return convertor->status;
}

size_t generic_packed_size(ucp_datatype_t type, const void *buffer, size_t count) {
    const struct generic *generic = generic_of(type);
    void *state = generic->ops.start_pack(generic->context, buffer, count);
    size_t size = generic->ops.packed_size(state);
    generic->ops.finish(state);
    return size;
}

/* ---- UCP's calls ---- */

/* UCP promises to run a datatype's functions inside the client's calls only. Those of Open MPI and
 * MPICH change nothing but their own state as they pack and unpack, so the background thread may
 * run them too. It has to, for a send that was freed before MPICH's last barrier. */
static bool is_reentrant(const ucp_generic_dt_ops_t *ops) {
    static void *_Atomic last_asked[2]; /* by the answer, since dladdr() is slow */
    void *code = (void *)ops->pack;
    if (code == last_asked[true] || code == last_asked[false])
        return code == last_asked[true];
    Dl_info library;
    const char *name = dladdr(code, &library) ? basename(library.dli_fname) : "";
    bool of_mpi = !strncmp(name, "libmpi.so", 9) || !strncmp(name, "libmpich.so", 11) ||
                  !strncmp(name, "libmpi_abi.so", 13) || !strcmp(name, "mca_pml_ucx.so");
    last_asked[of_mpi] = code;
    return of_mpi;
}

ucs_status_t ucp_dt_create_generic(const ucp_generic_dt_ops_t *ops, void *context,
                                   ucp_datatype_t *datatype_p) {
    struct generic *generic = malloc(sizeof *generic);
    if (!generic)
        return UCS_ERR_NO_MEMORY;
    *generic = (struct generic){*ops, context, is_reentrant(ops)};
    *datatype_p = (uintptr_t)generic | UCP_DATATYPE_GENERIC;
    return UCS_OK; /* NOLINT(clang-analyzer-unix.Malloc): the number holds the pointer */
}

void ucp_dt_destroy(ucp_datatype_t datatype) {
    if ((datatype & UCP_DATATYPE_CLASS_MASK) == UCP_DATATYPE_GENERIC)
        free(generic_of(datatype));
}
