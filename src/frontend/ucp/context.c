/* Contexts, versions and statuses. */
#include <stdarg.h>
#include <stdio.h>

#include "frontend/mpi_tags.h"
#include "frontend/ucp/request.h"
#include "frontend/ucx_settings.h"

/* The version of UCX whose interface this is, whatever the headers that it was built with. */
enum { UCX_MAJOR = 1, UCX_MINOR = 22 };

ucs_status_t status_for(weft_status status) {
    switch (status) {
    case WEFT_OK:
        return UCS_OK;
    case WEFT_PENDING:
        return UCS_INPROGRESS;
    case WEFT_AGAIN:
        return UCS_ERR_NO_RESOURCE;
    case WEFT_ERR_INVALID:
        return UCS_ERR_INVALID_PARAM;
    case WEFT_ERR_NO_MEMORY:
        return UCS_ERR_NO_MEMORY;
    case WEFT_ERR_UNSUPPORTED:
    case WEFT_ERR_VERSION:
        return UCS_ERR_UNSUPPORTED;
    case WEFT_ERR_TRUNCATED:
        return UCS_ERR_MESSAGE_TRUNCATED;
    case WEFT_ERR_CANCELLED:
    case WEFT_ERR_CLOSED:
        return UCS_ERR_CANCELED;
    case WEFT_ERR_TIMEOUT:
        return UCS_ERR_TIMED_OUT;
    case WEFT_ERR_PEER_CLOSED:
    case WEFT_ERR_PEER_LOST:
        return UCS_ERR_CONNECTION_RESET;
    case WEFT_ERR_UNREACHABLE:
        return UCS_ERR_UNREACHABLE;
    case WEFT_ERR_DENIED:
        return UCS_ERR_INVALID_ADDR;
    case WEFT_ERR_REJECTED:
        return UCS_ERR_REJECTED;
    case WEFT_ERR_LIMIT:
        return UCS_ERR_EXCEEDS_LIMIT;
    default:
        return UCS_ERR_IO_ERROR;
    }
}

void warn_user(const char *format, ...) {
    char text[1024];
    va_list args;
    va_start(args, format);
    (void)vsnprintf(text, sizeof text, format, args);
    va_end(args);
    if (!log_is_off())
        (void)fprintf(stderr, "weft (libucp): %s\n", without_call(text));
}

ucs_status_t status_explained(weft_status status) {
    if (status < WEFT_OK)
        warn_user("%s", weft_last_error());
    return status_for(status);
}

void name_object(char *name, const char *given, const void *object) {
    if (given)
        (void)snprintf(name, UCP_ENTITY_NAME_MAX, "%s", given);
    else
        (void)snprintf(name, UCP_ENTITY_NAME_MAX, "%p", object);
}

void ucp_get_version(unsigned *major_version, unsigned *minor_version, unsigned *release_number) {
    *major_version = UCX_MAJOR;
    *minor_version = UCX_MINOR;
    *release_number = 0;
}

const char *ucp_get_version_string(void) {
    return "1.22.0";
}

ucs_status_t ucp_lib_query(ucp_lib_attr_t *attr) {
    if (attr->field_mask & UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL)
        attr->max_thread_level = UCS_THREAD_MODE_MULTI;
    return UCS_OK;
}

ucs_status_t ucp_init_version(unsigned api_major_version, unsigned api_minor_version,
                              const ucp_params_t *params, const ucp_config_t *config,
                              ucp_context_h *context_p) {
    if (api_major_version != UCX_MAJOR || api_minor_version > UCX_MINOR)
        warn_user("the program was built for UCX %u.%u, and this is the interface of %d.%d",
                  api_major_version, api_minor_version, UCX_MAJOR, UCX_MINOR);
    bool tagged = FIELD(params, UCP_PARAM_FIELD_FEATURES, features, 0) & UCP_FEATURE_TAG;
    enum mpi_family mpi = tagged ? mpi_family_of(__builtin_return_address(0)) : NO_MPI;
    if (mpi == OPEN_MPI && !open_mpi_admit(__builtin_return_address(0)))
        return UCS_ERR_UNSUPPORTED;
    ucp_context_h context = malloc(sizeof *context);
    if (!context)
        return UCS_ERR_NO_MEMORY;
    *context = (struct ucp_context){
        .gpu = gpu_possible(),
        .mpi_layout = mpi_layout_on_ucp(mpi),
        .features = FIELD(params, UCP_PARAM_FIELD_FEATURES, features, 0),
        .request_size = FIELD(params, UCP_PARAM_FIELD_REQUEST_SIZE, request_size, 0),
        .request_init = FIELD(params, UCP_PARAM_FIELD_REQUEST_INIT, request_init, NULL),
        .request_cleanup = FIELD(params, UCP_PARAM_FIELD_REQUEST_CLEANUP, request_cleanup, NULL),
        .shared = FIELD(params, UCP_PARAM_FIELD_MT_WORKERS_SHARED, mt_workers_shared, 0)};
    name_object(context->name, FIELD(params, UCP_PARAM_FIELD_NAME, name, NULL), context);
    ucs_status_t status = config_open_context(config, &context->weft);
    if (status == UCS_OK)
        *context_p = context;
    else
        free(context);
    return status;
}

void ucp_cleanup(ucp_context_h context_p) {
    weft_context_close(context_p->weft);
    free(context_p);
}

ucs_status_t ucp_context_query(ucp_context_h context_p, ucp_context_attr_t *attr) {
    const uint64_t cuda = UCS_BIT(UCS_MEMORY_TYPE_CUDA) | UCS_BIT(UCS_MEMORY_TYPE_CUDA_MANAGED);
    if (attr->field_mask & UCP_ATTR_FIELD_REQUEST_SIZE)
        attr->request_size = REQUEST_ROOM;
    if (attr->field_mask & UCP_ATTR_FIELD_THREAD_MODE)
        attr->thread_mode = context_p->shared ? UCS_THREAD_MODE_MULTI : UCS_THREAD_MODE_SINGLE;
    if (attr->field_mask & UCP_ATTR_FIELD_MEMORY_TYPES)
        attr->memory_types = UCS_BIT(UCS_MEMORY_TYPE_HOST) | (context_p->gpu ? cuda : 0);
    if (attr->field_mask & UCP_ATTR_FIELD_NAME)
        memcpy(attr->name, context_p->name, sizeof attr->name);
    if (attr->field_mask & UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE)
        attr->device_counter_size = sizeof(uint64_t);
    return UCS_OK;
}

struct listing {
    FILE *stream;
    int count;
};

/* Open MPI reads these lines to decide whether to use UCP. */
static void print_resource(void *user, const weft_fact *fact) {
    struct listing *listing = user;
    if (fact->kind != WEFT_FACT_TRANSPORT || !fact->active)
        return;
    int index = listing->count++;
    (void)fprintf(listing->stream, "#      resource %-2d :  md %-2d dev %-2d flags -- %s/weft\n",
                  index, index, index, fact->name);
}

void ucp_context_print_info(ucp_context_h context, FILE *stream) {
    (void)fprintf(stream, "#\n# UCP context on Weft %s\n#\n", weft_version());
    status_explained(
        weft_context_describe(context->weft, print_resource, &(struct listing){stream, 0}));
    (void)fputs("#\n", stream);
}
