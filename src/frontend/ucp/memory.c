/* Mapped memory and its keys. A handle is a region, and a packed key names it and its bounds. */
#include <stdio.h>
#include <sys/mman.h>

#include "frontend/ucp/objects.h"

struct ucp_mem {
    weft_region *region;
    size_t length;
    bool allocated;
    ucs_memory_type_t type;
};

struct packed_key {
    uint64_t magic, key, base, length, allocated;
};

static const uint64_t KEY_MAGIC = 0x3179656b74666577; /* "weftkey1" */

/* ---- Handles ---- */

ucs_status_t ucp_mem_map(ucp_context_h context, const ucp_mem_map_params_t *params,
                         ucp_mem_h *memh_p) {
    unsigned flags = FIELD(params, UCP_MEM_MAP_PARAM_FIELD_FLAGS, flags, 0);
    unsigned rights = FIELD(params, UCP_MEM_MAP_PARAM_FIELD_PROT, prot, ~0U);
    ucs_memory_type_t memory = FIELD(params, UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE, memory_type, 0);
    void *address = FIELD(params, UCP_MEM_MAP_PARAM_FIELD_ADDRESS, address, NULL);
    bool allocate = flags & UCP_MEM_MAP_ALLOCATE;
    bool fixed = flags & UCP_MEM_MAP_FIXED;
    weft_memory kind;
    if (FIELD(params, UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER, exported_memh_buffer, NULL) ||
        !memory_for(memory, &kind) || (allocate && memory == UCS_MEMORY_TYPE_CUDA_MANAGED))
        return UCS_ERR_UNSUPPORTED;
    if (!(params->field_mask & UCP_MEM_MAP_PARAM_FIELD_LENGTH) ||
        (fixed && (!allocate || !address)))
        return UCS_ERR_INVALID_PARAM;
    /* Open MPI allocates nothing for a dynamic window, and adds the address to each offset. */
    if (!params->length) {
        allocate = fixed = false;
        address = NULL;
    }
    ucp_mem_h memh = malloc(sizeof *memh);
    if (!memh)
        return UCS_ERR_NO_MEMORY;
    *memh = (struct ucp_mem){.length = params->length, .allocated = allocate && !kind};
    /* As with MAP_FIXED, what is there gives way: OpenSHMEM reserves its heap's place first. */
    if (fixed)
        munmap(address, params->length);
    weft_region_args args = {.size = sizeof args,
                             .flags =
                                 (allocate ? WEFT_ALLOCATE : 0) |
                                 (rights & UCP_MEM_MAP_PROT_REMOTE_READ ? 0 : WEFT_DENY_READ) |
                                 (rights & UCP_MEM_MAP_PROT_REMOTE_WRITE ? 0 : WEFT_DENY_WRITE),
                             .base = allocate && !fixed ? NULL : address,
                             .length = params->length};
    /* Weft checks a kind that is stated, which tells us the kind where the client does not. */
    args.memory = WEFT_MEMORY_CUDA;
    bool found = !kind && !allocate && address && context->gpu &&
                 weft_region_open(context->weft, &args, &memh->region) == WEFT_OK;
    args.memory = kind;
    memh->type = kind ? memory : found ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
    ucs_status_t status =
        found ? UCS_OK : status_explained(weft_region_open(context->weft, &args, &memh->region));
    if (status == UCS_OK)
        *memh_p = memh;
    else
        free(memh);
    return status;
}

ucs_status_t ucp_mem_unmap(ucp_context_h context, ucp_mem_h memh) {
    (void)context;
    if (!memh)
        return UCS_ERR_INVALID_PARAM;
    weft_region_close(memh->region);
    free(memh);
    return UCS_OK;
}

ucs_status_t ucp_mem_query(ucp_mem_h memh, ucp_mem_attr_t *attr) {
    if (attr->field_mask & UCP_MEM_ATTR_FIELD_ADDRESS)
        attr->address = weft_region_base(memh->region);
    if (attr->field_mask & UCP_MEM_ATTR_FIELD_LENGTH)
        attr->length = memh->length;
    if (attr->field_mask & UCP_MEM_ATTR_FIELD_MEM_TYPE)
        attr->mem_type = memh->type;
    return UCS_OK;
}

/* The advice is about pinning, and Weft pins nothing. */
ucs_status_t ucp_mem_advise(ucp_context_h context, ucp_mem_h memh,
                            ucp_mem_advise_params_t *params) {
    const uint64_t needed = UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS | UCP_MEM_ADVISE_PARAM_FIELD_LENGTH |
                            UCP_MEM_ADVISE_PARAM_FIELD_ADVICE;
    (void)context;
    if ((params->field_mask & needed) != needed)
        return UCS_ERR_INVALID_PARAM;
    uintptr_t offset = (uintptr_t)params->address - (uintptr_t)weft_region_base(memh->region);
    return offset <= memh->length && params->length <= memh->length - offset
               ? UCS_OK
               : UCS_ERR_INVALID_PARAM;
}

void ucp_mem_print_info(const char *mem_spec, ucp_context_h context, FILE *stream) {
    static const char units[] = "kKmMgGtT";
    char *rest;
    uint64_t number = strtoull(mem_spec, &rest, 10);
    const char *unit = *rest ? strchr(units, *rest) : NULL;
    const char *type = strchr(rest, ',');
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .length = unit ? number << 10 * ((unit - units) / 2 + 1) : number,
        .flags = UCP_MEM_MAP_ALLOCATE};
    ucp_mem_h memh;
    if (rest == mem_spec || (type && strcmp(type, ",host") != 0) ||
        ucp_mem_map(context, &params, &memh) != UCS_OK) {
        (void)fprintf(stream, "<cannot allocate \"%s\"; give a size of host memory>\n", mem_spec);
        return;
    }
    (void)fprintf(stream,
                  "#\n# UCP memory on Weft\n#\n#   %zu bytes at %p, which local peers map\n#\n",
                  memh->length, weft_region_base(memh->region));
    ucp_mem_unmap(context, memh);
}

/* ---- Keys ---- */

ucs_status_t ucp_memh_pack(ucp_mem_h memh, const ucp_memh_pack_params_t *params, void **buffer_p,
                           size_t *buffer_size_p) {
    if (FIELD(params, UCP_MEMH_PACK_PARAM_FIELD_FLAGS, flags, 0) & UCP_MEMH_PACK_FLAG_EXPORT)
        return UCS_ERR_UNSUPPORTED;
    struct packed_key *packed = malloc(sizeof *packed);
    if (!packed)
        return UCS_ERR_NO_MEMORY;
    *packed = (struct packed_key){KEY_MAGIC, weft_region_key(memh->region),
                                  (uintptr_t)weft_region_base(memh->region), memh->length,
                                  memh->allocated};
    *buffer_p = packed;
    *buffer_size_p = sizeof *packed;
    return UCS_OK;
}

void ucp_memh_buffer_release(void *buffer, const ucp_memh_buffer_release_params_t *params) {
    (void)params;
    free(buffer);
}

ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h ep, const void *rkey_buffer, ucp_rkey_h *rkey_p) {
    struct packed_key packed;
    if (memcmp(rkey_buffer, &KEY_MAGIC, sizeof KEY_MAGIC) != 0) {
        warn_user("ucp_ep_rkey_unpack: this key was not packed by Weft; do all processes use it?");
        return UCS_ERR_INVALID_PARAM;
    }
    memcpy(&packed, rkey_buffer, sizeof packed);
    ucp_rkey_h rkey = malloc(sizeof *rkey);
    if (!rkey)
        return UCS_ERR_NO_MEMORY;
    *rkey = (struct ucp_rkey){packed.key, packed.base, packed.length, packed.allocated, .ep = ep};
    *rkey_p = rkey;
    return UCS_OK;
}

/* The key may outlive its endpoint and its worker, so it holds on to what unmapping needs. */
static void map_key(ucp_rkey_h rkey) {
    ucp_ep_h ep = rkey->ep;
    ucp_worker_h worker = ep_lock(ep);
    if (!worker)
        return;
    if (rkey->mappable && !rkey->mapping && ep->peer) {
        /* The region's own length replaces the packed one, which may have come damaged. */
        rkey->mappable =
            weft_map(ep->peer, rkey->key, &rkey->mapping, &rkey->length, NULL) == WEFT_OK;
        if (rkey->mappable) {
            rkey->peer = weft_peer_retain(ep->peer);
            rkey->worker = worker;
            rkey->worker->references++;
        }
    }
    worker_unlock(worker);
}

ucs_status_t ucp_rkey_ptr(ucp_rkey_h rkey, uint64_t raddr, void **addr_p) {
    if (rkey->mappable && !rkey->mapping)
        map_key(rkey);
    if (!rkey->mapping)
        return UCS_ERR_UNREACHABLE;
    if (raddr - rkey->base > rkey->length)
        return UCS_ERR_INVALID_ADDR;
    *addr_p = (char *)rkey->mapping + (raddr - rkey->base);
    return UCS_OK;
}

ucs_status_t ucp_rkey_compare(ucp_worker_h worker, ucp_rkey_h rkey1, ucp_rkey_h rkey2,
                              const ucp_rkey_compare_params_t *params, int *result) {
    (void)worker;
    if (params->field_mask || !result)
        return UCS_ERR_INVALID_PARAM;
    *result = (rkey1->key > rkey2->key) - (rkey1->key < rkey2->key);
    return UCS_OK;
}

void ucp_rkey_destroy(ucp_rkey_h rkey) {
    if (rkey && rkey->mapping) {
        worker_lock(rkey->worker);
        weft_unmap(rkey->peer, rkey->mapping);
        weft_peer_release(rkey->peer);
        worker_let_go(rkey->worker);
    }
    free(rkey);
}
