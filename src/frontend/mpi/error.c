/* Weft's errors as MPI's. */
#include <stdarg.h>
#include <time.h>

#include "frontend/mpi/front.h"
#include "frontend/ucx_settings.h"

void tell_user(weft_log_level level, const char *format, ...) {
    const char *log = variable("WEFT_LOG");
    if (level == WEFT_LOG_WARN ? log_is_off() : !log || !is_word_of(log, strlen(log), "info debug"))
        return;
    char text[1024];
    va_list args;
    va_start(args, format);
    (void)vsnprintf(text, sizeof text, format, args);
    va_end(args);
    (void)fprintf(stderr, "weft (MPI): %s\n", text);
}

/* The launcher ends a job in which a rank has died, with that rank's status. An abort from here
 * must not get there first. */
static void let_launcher_act(void) {
    static atomic_bool waited;
    if (!waited)
        nanosleep(&(struct timespec){.tv_sec = 2}, NULL);
    waited = true;
}

int error_code_for(weft_status status, const char *sentence) {
    /* Codes cannot be given back, so each class has one, which tells of its latest error. */
    static struct {
        int class;
        atomic_int code;
    } kinds[] = {{MPI_ERR_OTHER, 0}, {MPI_ERR_TRUNCATE, 0}, {MPI_ERR_NO_MEM, 0}, {MPI_ERR_ARG, 0}};
    size_t kind = 0;
    if (status == WEFT_ERR_MISMATCH || status == WEFT_ERR_TRUNCATED)
        kind = 1;
    else if (status == WEFT_ERR_NO_MEMORY)
        kind = 2;
    else if (status == WEFT_ERR_INVALID)
        kind = 3;
    else if (status == WEFT_ERR_PEER_LOST || status == WEFT_ERR_PEER_CLOSED)
        let_launcher_act();
    int code = kinds[kind].code;
    if (!code && PMPI_Add_error_code(kinds[kind].class, &code) != MPI_SUCCESS)
        return kinds[kind].class;
    kinds[kind].code = code;
    char text[MPI_MAX_ERROR_STRING - 1];
    (void)snprintf(text, sizeof text, "weft: %s", without_call(sentence));
    PMPI_Add_error_string(code, text);
    return code;
}

int error_raise(MPI_Comm comm, int code) {
    MPI_Errhandler handler;
    char text[2 * MPI_MAX_ERROR_STRING];
    int length;
    /* Not every MPI prints the string of a code before it aborts. */
    if (PMPI_Comm_get_errhandler(comm, &handler) == MPI_SUCCESS) {
        if (handler == MPI_ERRORS_ARE_FATAL &&
            PMPI_Error_string(code, text, &length) == MPI_SUCCESS)
            (void)fprintf(stderr, "%s\n", text);
        PMPI_Errhandler_free(&handler);
    }
    PMPI_Comm_call_errhandler(comm, code);
    return code;
}
