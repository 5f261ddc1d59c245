/* UCP's calls for kernels on a GPU that start transfers themselves, which Weft cannot serve. */
#include "frontend/ucp/objects.h"

ucs_status_t ucp_device_local_mem_list_create(const ucp_device_mem_list_params_t *params,
                                              ucp_device_local_mem_list_h *mem_list_h) {
    (void)params;
    *mem_list_h = NULL;
    return UCS_ERR_UNSUPPORTED;
}

ucs_status_t ucp_device_remote_mem_list_create(const ucp_device_mem_list_params_t *params,
                                               ucp_device_remote_mem_list_h *mem_list_h) {
    (void)params;
    *mem_list_h = NULL;
    return UCS_ERR_UNSUPPORTED;
}

/* No list can have been made, so these two are only ever given NULL. */
uint32_t ucp_device_get_mem_list_length(const void *mem_list_h) {
    (void)mem_list_h;
    return 0;
}

void ucp_device_mem_list_release(void *mem_list_h) {
    (void)mem_list_h;
}

/* A counter in host memory is a word that peers add to. */
static bool on_host(const ucp_device_counter_params_t *params) {
    ucs_memory_type_t type = FIELD(params, UCP_DEVICE_COUNTER_PARAMS_FIELD_MEM_TYPE, mem_type, 0);
    return type == UCS_MEMORY_TYPE_HOST || type == UCS_MEMORY_TYPE_UNKNOWN;
}

ucs_status_t ucp_device_counter_init(ucp_worker_h worker, const ucp_device_counter_params_t *params,
                                     void *counter_ptr) {
    (void)worker;
    if (!on_host(params))
        return UCS_ERR_UNSUPPORTED;
    atomic_store((_Atomic uint64_t *)counter_ptr, 0);
    return UCS_OK;
}

uint64_t ucp_device_counter_read(ucp_worker_h worker, const ucp_device_counter_params_t *params,
                                 void *counter_ptr) {
    (void)worker;
    return on_host(params) ? atomic_load((_Atomic uint64_t *)counter_ptr) : 0;
}
