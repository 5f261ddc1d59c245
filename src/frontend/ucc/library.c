/* The library handle, versions, statuses and error strings. */
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "frontend/ucc/objects.h"
#include "frontend/ucx_settings.h"

/* ---- Errors ---- */

/* A failed team gives its cause to every later call, so a repeated error string is left out. */
ucc_status_t complain(ucc_status_t status, const char *format, ...) {
    static _Thread_local char last[512];
    char text[sizeof last];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    if (strcmp(text, last) != 0 && !log_is_off())
        fprintf(stderr, "weft[%d] warning: %s\n", getpid(), without_call(text));
    memcpy(last, text, strlen(text) + 1);
    return status;
}

static ucc_status_t status_of(weft_status status) {
    switch (status) {
    case WEFT_ERR_INVALID:
    case WEFT_ERR_MISMATCH:
    case WEFT_ERR_TRUNCATED:
        return UCC_ERR_INVALID_PARAM;
    case WEFT_ERR_NO_MEMORY:
        return UCC_ERR_NO_MEMORY;
    case WEFT_ERR_SYSTEM:
    case WEFT_ERR_LIMIT:
        return UCC_ERR_NO_RESOURCE;
    case WEFT_ERR_UNSUPPORTED:
        return UCC_ERR_NOT_SUPPORTED;
    case WEFT_ERR_TIMEOUT:
        return UCC_ERR_TIMED_OUT;
    case WEFT_ERR_PEER_CLOSED:
    case WEFT_ERR_PEER_LOST:
    case WEFT_ERR_UNREACHABLE:
        return UCC_ERR_IO_ERROR;
    default:
        return UCC_ERR_NO_MESSAGE;
    }
}

ucc_status_t complain_of(weft_status status, const char *error_string) {
    return complain(status_of(status), "%s", error_string);
}

ucc_status_t complain_of_null(const char *function) {
    return complain(UCC_ERR_INVALID_PARAM, "%s: an argument is NULL", function);
}

ucc_status_t complain_of_memory(void) {
    return complain(UCC_ERR_NO_MEMORY, "libucc is out of memory");
}

const char *ucc_status_string(ucc_status_t status) {
    switch (status) {
    case UCC_OK:
        return "Success";
    case UCC_INPROGRESS:
        return "In progress";
    case UCC_OPERATION_INITIALIZED:
        return "Not posted yet";
    case UCC_ERR_NOT_SUPPORTED:
        return "Not supported";
    case UCC_ERR_NOT_IMPLEMENTED:
        return "Not implemented";
    case UCC_ERR_INVALID_PARAM:
        return "Invalid parameter";
    case UCC_ERR_NO_MEMORY:
        return "Out of memory";
    case UCC_ERR_NO_RESOURCE:
        return "Out of a system resource";
    case UCC_ERR_NO_MESSAGE:
        return "Failed";
    case UCC_ERR_NOT_FOUND:
        return "Not found";
    case UCC_ERR_TIMED_OUT:
        return "Timed out";
    case UCC_ERR_IO_ERROR:
        return "A member of the team is gone";
    default:
        return "Unknown status";
    }
}

/* ---- The library ---- */

/* The version that is served, which later headers do not change. */
enum { SERVED_MAJOR = 1, SERVED_MINOR = 8 };

void ucc_get_version(unsigned *major_version, unsigned *minor_version, unsigned *release_number) {
    *major_version = SERVED_MAJOR;
    *minor_version = SERVED_MINOR;
    *release_number = 0;
}

const char *ucc_get_version_string(void) {
    return "1.8.0";
}

ucc_status_t ucc_init_version(unsigned api_major_version, unsigned api_minor_version,
                              const ucc_lib_params_t *params, ucc_lib_config_h config,
                              ucc_lib_h *lib_p) {
    if (!params || !lib_p)
        return complain_of_null("ucc_init");
    *lib_p = NULL;
    /* Later minor versions only add masked fields, and a missing function stops the loader. */
    if (api_major_version != SERVED_MAJOR)
        return complain(UCC_ERR_NOT_SUPPORTED,
                        "ucc_init: the program was built for UCC %u.%u, and Weft serves %s",
                        api_major_version, api_minor_version, ucc_get_version_string());
    ucc_thread_mode_t mode =
        MASKED(params, UCC_LIB_PARAM_FIELD_THREAD_MODE, thread_mode, UCC_THREAD_SINGLE);
    if ((unsigned)mode > UCC_THREAD_MULTIPLE)
        return complain(UCC_ERR_INVALID_PARAM, "ucc_init: %d is not a thread mode", (int)mode);
    struct ucc_lib_info *lib = calloc(1, sizeof *lib);
    if (!lib)
        return complain_of_memory();
    lib->thread_mode = mode;
    lib->sync_type = MASKED(params, UCC_LIB_PARAM_FIELD_SYNC_TYPE, sync_type, UCC_SYNC_COLLECTIVES);
    lib->open_mpi = config && config->open_mpi;
    ucc_status_t status = config ? options_copy(&lib->options, &config->options) : UCC_OK;
    if (status == UCC_OK)
        *lib_p = lib;
    else
        ucc_finalize(lib);
    return status;
}

ucc_status_t ucc_finalize(ucc_lib_h lib_p) {
    if (!lib_p)
        return complain_of_null(__func__);
    options_free(&lib_p->options);
    free(lib_p);
    return UCC_OK;
}

ucc_status_t ucc_lib_get_attr(ucc_lib_h lib_p, ucc_lib_attr_t *lib_attr) {
    if (!lib_p || !lib_attr)
        return complain_of_null(__func__);
    if (lib_attr->mask & UCC_LIB_ATTR_FIELD_THREAD_MODE)
        lib_attr->thread_mode = lib_p->thread_mode;
    if (lib_attr->mask & UCC_LIB_ATTR_FIELD_COLL_TYPES)
        lib_attr->coll_types = 2 * UCC_COLL_TYPE_SCATTERV - 1;
    if (lib_attr->mask & UCC_LIB_ATTR_FIELD_REDUCTION_TYPES)
        lib_attr->reduction_types = UCC_MASK(UCC_OP_AVG + 1);
    if (lib_attr->mask & UCC_LIB_ATTR_FIELD_SYNC_TYPE)
        lib_attr->sync_type = lib_p->sync_type;
    return UCC_OK;
}
