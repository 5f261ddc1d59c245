/* MPI_Wait, MPI_Test and their relatives. A list with none of our requests goes straight to the
 * MPI. In any other, the MPI gets a copy that has null requests in the places of ours. */
#include "frontend/mpi/request.h"

enum { SHORT_LIST = 32 };

/* The forms of a test: MPI_Request_get_status and its like complete nothing. */
enum mode { COMPLETING, ASKING };

struct list {
    int count;
    MPI_Request *handles; /* the program's */
    MPI_Request *theirs;
    struct request **ours; /* NULL in the places of the MPI's */
    bool has_theirs;
    MPI_Request short_theirs[SHORT_LIST];
    struct request *short_ours[SHORT_LIST];
};

static ALWAYS_INLINE bool has_ours(int count, const MPI_Request *handles) {
    if (LIKELY(!requests_in_use) || !handles)
        return false;
    for (int i = 0; i < count; i++)
        if (request_of(handles[i]))
            return true;
    return false;
}

static bool list_open(struct list *list, int count, MPI_Request *handles) {
    list->count = count;
    list->handles = handles;
    list->has_theirs = false;
    list->ours = list->short_ours;
    list->theirs = list->short_theirs;
    if (count > SHORT_LIST) {
        list->ours = malloc((size_t)count * (sizeof *list->ours + sizeof *list->theirs));
        if (!list->ours)
            return false;
        list->theirs = (MPI_Request *)(list->ours + count);
    }
    for (int i = 0; i < count; i++) {
        list->ours[i] = request_of(handles[i]);
        list->theirs[i] = list->ours[i] ? MPI_REQUEST_NULL : handles[i];
        list->has_theirs |= list->theirs[i] != MPI_REQUEST_NULL;
    }
    return true;
}

static int list_close(struct list *list, int code) {
    for (int i = 0; i < list->count; i++)
        if (!list->ours[i] && list->handles[i] != list->theirs[i])
            list->handles[i] = list->theirs[i];
    if (list->ours != list->short_ours)
        free(list->ours);
    return code;
}

static int no_memory(void) {
    return error_raise(MPI_COMM_WORLD, MPI_ERR_NO_MEM);
}

static MPI_Status *status_at(MPI_Status *statuses, int index) {
    return statuses == MPI_STATUSES_IGNORE ? MPI_STATUS_IGNORE : &statuses[index];
}

/* For one of ours that is done. Its status is the empty one, as of a null request. */
static int report(struct request *request, MPI_Request *handle, MPI_Status *status,
                  enum mode mode) {
    MPI_Request null = MPI_REQUEST_NULL;
    int flag;
    if (status != MPI_STATUS_IGNORE)
        NEXT(Test)(&null, &flag, status);
    return mode == COMPLETING ? request_complete(request, handle) : MPI_SUCCESS;
}

/* The same in a call that has several statuses, of which the first `filled` have been set. `code`
 * is that call's result so far, and the new one is returned. */
static int report_among(const struct list *list, int index, MPI_Status *statuses, int at,
                        int filled, int code, enum mode mode) {
    int own = report(list->ours[index], &list->handles[index], status_at(statuses, at), mode);
    if (statuses != MPI_STATUSES_IGNORE) {
        for (int i = 0; own != MPI_SUCCESS && code == MPI_SUCCESS && i < filled; i++)
            statuses[i].MPI_ERROR = MPI_SUCCESS;
        statuses[at].MPI_ERROR = own;
    }
    return own == MPI_SUCCESS ? code : MPI_ERR_IN_STATUS;
}

/* Gives Weft and the MPI a turn, unless all of ours are done already. Says whether they are now. */
static bool poll_ours(const struct list *list) {
    bool polled = false;
    for (int i = 0; i < list->count; i++) {
        if (!list->ours[i] || request_is_done(list->ours[i]))
            continue;
        if (polled)
            return false;
        progress_both();
        polled = true;
        if (!request_is_done(list->ours[i]))
            return false;
    }
    return true;
}

static bool has_finished(struct request *request) {
    return request && request_is_done(request) && request->state == REQUEST_FINISHED;
}

static bool has_active(const struct list *list) {
    for (int i = 0; i < list->count; i++)
        if (list->ours[i] && list->ours[i]->state != REQUEST_INACTIVE)
            return true;
    return false;
}

/* ---- One request ---- */

static int test_one(MPI_Request *handle, int *flag, MPI_Status *status, enum mode mode) {
    struct request *request = request_of(*handle);
    if (!request_is_done(request))
        progress_both();
    *flag = request_is_done(request);
    return *flag ? report(request, handle, status, mode) : MPI_SUCCESS;
}

EXPORTED int weft_mpi_Wait(MPI_Request *handle, MPI_Status *status) {
    if (!has_ours(1, handle))
        return NEXT(Wait)(handle, status);
    struct request *request = request_of(*handle);
    request_wait(request);
    return report(request, handle, status, COMPLETING);
}

int weft_mpi_Test(MPI_Request *handle, int *flag, MPI_Status *status) {
    return has_ours(1, handle) ? test_one(handle, flag, status, COMPLETING)
                               : NEXT(Test)(handle, flag, status);
}

EXPORTED int weft_mpi_Request_get_status(MPI_Request handle, int *flag, MPI_Status *status) {
    return has_ours(1, &handle) ? test_one(&handle, flag, status, ASKING)
                                : NEXT(Request_get_status)(handle, flag, status);
}

/* ---- All of a list ---- */

EXPORTED int weft_mpi_Waitall(int count, MPI_Request *handles, MPI_Status *statuses);
EXPORTED int weft_mpi_Testall(int count, MPI_Request *handles, int *flag, MPI_Status *statuses);
EXPORTED int weft_mpi_Request_get_status_all(int count, MPI_Request *handles, int *flag,
                                             MPI_Status *statuses);

static int report_all(const struct list *list, MPI_Status *statuses, int code, enum mode mode) {
    for (int i = 0; i < list->count; i++)
        if (list->ours[i])
            code = report_among(list, i, statuses, i, list->count, code, mode);
    return code;
}

static NOINLINE int wait_all(int count, MPI_Request *handles, MPI_Status *statuses) {
    struct list list;
    if (!list_open(&list, count, handles))
        return no_memory();
    for (int i = 0; i < count; i++)
        if (list.ours[i])
            request_wait(list.ours[i]);
    int code = list.has_theirs || statuses != MPI_STATUSES_IGNORE
                   ? NEXT(Waitall)(count, list.theirs, statuses)
                   : MPI_SUCCESS;
    return list_close(&list, report_all(&list, statuses, code, COMPLETING));
}

static NOINLINE int test_all(int count, MPI_Request *handles, int *flag, MPI_Status *statuses,
                             enum mode mode) {
    struct list list;
    if (!list_open(&list, count, handles))
        return no_memory();
    int code = MPI_SUCCESS;
    *flag = poll_ours(&list);
    if (*flag)
        code = (mode == COMPLETING ? NEXT(Testall) : NEXT(Request_get_status_all))(
            count, list.theirs, flag, statuses);
    return list_close(&list, *flag ? report_all(&list, statuses, code, mode) : code);
}

int weft_mpi_Waitall(int count, MPI_Request *handles, MPI_Status *statuses) {
    return has_ours(count, handles) ? wait_all(count, handles, statuses)
                                    : NEXT(Waitall)(count, handles, statuses);
}

int weft_mpi_Testall(int count, MPI_Request *handles, int *flag, MPI_Status *statuses) {
    return has_ours(count, handles) ? test_all(count, handles, flag, statuses, COMPLETING)
                                    : NEXT(Testall)(count, handles, flag, statuses);
}

int weft_mpi_Request_get_status_all(int count, MPI_Request *handles, int *flag,
                                    MPI_Status *statuses) {
    return has_ours(count, handles) ? test_all(count, handles, flag, statuses, ASKING)
                                    : NEXT(Request_get_status_all)(count, handles, flag, statuses);
}

/* ---- Any one of a list ---- */

EXPORTED int weft_mpi_Testany(int count, MPI_Request *handles, int *index, int *flag,
                              MPI_Status *status);
EXPORTED int weft_mpi_Request_get_status_any(int count, MPI_Request *handles, int *index, int *flag,
                                             MPI_Status *status);

static int poll_any(const struct list *list, int *index, int *flag, MPI_Status *status,
                    enum mode mode) {
    poll_ours(list);
    for (int i = 0; i < list->count; i++) {
        if (has_finished(list->ours[i])) {
            *index = i;
            *flag = true;
            return report(list->ours[i], &list->handles[i], status, mode);
        }
    }
    int code = (mode == COMPLETING ? NEXT(Testany) : NEXT(Request_get_status_any))(
        list->count, list->theirs, index, flag, status);
    if (*index == MPI_UNDEFINED && has_active(list))
        *flag = false;
    return code;
}

/* Waits if there is no `flag`. */
static NOINLINE int test_any(int count, MPI_Request *handles, int *index, int *flag,
                             MPI_Status *status, enum mode mode) {
    struct list list;
    if (!list_open(&list, count, handles))
        return no_memory();
    int found = false;
    int code;
    do {
        code = poll_any(&list, index, flag ? flag : &found, status, mode);
    } while (!flag && !found && code == MPI_SUCCESS);
    return list_close(&list, code);
}

EXPORTED int weft_mpi_Waitany(int count, MPI_Request *handles, int *index, MPI_Status *status) {
    return has_ours(count, handles) ? test_any(count, handles, index, NULL, status, COMPLETING)
                                    : NEXT(Waitany)(count, handles, index, status);
}

int weft_mpi_Testany(int count, MPI_Request *handles, int *index, int *flag, MPI_Status *status) {
    return has_ours(count, handles) ? test_any(count, handles, index, flag, status, COMPLETING)
                                    : NEXT(Testany)(count, handles, index, flag, status);
}

int weft_mpi_Request_get_status_any(int count, MPI_Request *handles, int *index, int *flag,
                                    MPI_Status *status) {
    return has_ours(count, handles)
               ? test_any(count, handles, index, flag, status, ASKING)
               : NEXT(Request_get_status_any)(count, handles, index, flag, status);
}

/* ---- Some of a list ---- */

EXPORTED int weft_mpi_Testsome(int count, MPI_Request *handles, int *done, int *indices,
                               MPI_Status *statuses);
EXPORTED int weft_mpi_Request_get_status_some(int count, MPI_Request *handles, int *done,
                                              int *indices, MPI_Status *statuses);

static int poll_some(const struct list *list, int *done, int *indices, MPI_Status *statuses,
                     enum mode mode) {
    poll_ours(list);
    int code = (mode == COMPLETING ? NEXT(Testsome) : NEXT(Request_get_status_some))(
        list->count, list->theirs, done, indices, statuses);
    if (code != MPI_SUCCESS && code != MPI_ERR_IN_STATUS)
        return code;
    if (*done == MPI_UNDEFINED && has_active(list))
        *done = 0;
    for (int i = 0; i < list->count; i++) {
        if (has_finished(list->ours[i])) {
            code = report_among(list, i, statuses, *done, *done, code, mode);
            indices[(*done)++] = i;
        }
    }
    return code;
}

static NOINLINE int test_some(int count, MPI_Request *handles, int *done, int *indices,
                              MPI_Status *statuses, enum mode mode, bool waits) {
    struct list list;
    if (!list_open(&list, count, handles))
        return no_memory();
    int code;
    do {
        code = poll_some(&list, done, indices, statuses, mode);
    } while (waits && code == MPI_SUCCESS && !*done);
    return list_close(&list, code);
}

EXPORTED int weft_mpi_Waitsome(int count, MPI_Request *handles, int *done, int *indices,
                               MPI_Status *statuses) {
    return has_ours(count, handles)
               ? test_some(count, handles, done, indices, statuses, COMPLETING, true)
               : NEXT(Waitsome)(count, handles, done, indices, statuses);
}

int weft_mpi_Testsome(int count, MPI_Request *handles, int *done, int *indices,
                      MPI_Status *statuses) {
    return has_ours(count, handles)
               ? test_some(count, handles, done, indices, statuses, COMPLETING, false)
               : NEXT(Testsome)(count, handles, done, indices, statuses);
}

int weft_mpi_Request_get_status_some(int count, MPI_Request *handles, int *done, int *indices,
                                     MPI_Status *statuses) {
    return has_ours(count, handles)
               ? test_some(count, handles, done, indices, statuses, ASKING, false)
               : NEXT(Request_get_status_some)(count, handles, done, indices, statuses);
}
