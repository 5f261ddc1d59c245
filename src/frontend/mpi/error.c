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

/* MPICH 4 garbles the string of a code that was added to one of its classes, so the sentence goes
 * to the log. */
int error_code_for(weft_status status, const char *sentence) {
    if (status == WEFT_ERR_PEER_LOST || status == WEFT_ERR_PEER_CLOSED)
        let_launcher_act();
    tell_user(WEFT_LOG_WARN, "%s", without_call(sentence));
    switch (status) {
    case WEFT_ERR_MISMATCH:
    case WEFT_ERR_TRUNCATED:
        return MPI_ERR_TRUNCATE;
    case WEFT_ERR_NO_MEMORY:
        return MPI_ERR_NO_MEM;
    case WEFT_ERR_INVALID:
        return MPI_ERR_ARG;
    default:
        return MPI_ERR_OTHER;
    }
}

int error_raise(MPI_Comm comm, int code) {
    PMPI_Comm_call_errhandler(comm, code);
    return code;
}
