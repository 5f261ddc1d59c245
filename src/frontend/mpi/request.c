/* The life of a request. */
#include "frontend/mpi/request.h"

enum { TABLE_BITS = 10 };

atomic_uint requests_in_use;

static struct request *_Atomic table[1 << TABLE_BITS];
static struct request *unused;

/* ---- Handles ---- */

#ifdef OPEN_MPI

/* Its Fortran bindings write into a collective's request, so the handle must be one. */
static int handle_new(MPI_Request *handle) {
    return NEXT(Barrier_init)(job.self, MPI_INFO_NULL, handle);
}

static void handle_free(MPI_Request *handle) {
    NEXT(Request_free)(handle);
}

#else

static int handle_new(MPI_Request *handle) {
    return pending_request_new(handle);
}

static void handle_free(MPI_Request *handle) {
    pending_request_free(handle);
}

#endif

struct request *request_of(MPI_Request handle) {
    struct request *request = table[HASH_OF(handle, TABLE_BITS)];
    while (request && request->handle != handle)
        request = request->next_in_table;
    return request;
}

static struct request *request_new(void) {
    struct request *request = malloc(sizeof *request);
    if (!request || handle_new(&request->handle) != MPI_SUCCESS) {
        free(request);
        return NULL;
    }
    struct request *_Atomic *bucket = &table[HASH_OF(request->handle, TABLE_BITS)];
    lock();
    request->next_in_table = *bucket;
    *bucket = request;
    unlock();
    return request;
}

void requests_close(void) {
    requests_in_use = 0;
    unused = NULL;
    for (size_t i = 0; i < COUNT_OF(table); i++) {
        for (struct request *request; (request = table[i]);) {
            table[i] = request->next_in_table;
            handle_free(&request->handle);
            /* One that the program has not completed may still be Weft's. */
            if (!request->comm)
                free(request);
        }
    }
}

/* ---- Life ---- */

/* The lock orders the changes, so they need no atomic instruction. */
static void count_requests(int change) {
    atomic_store_explicit(&requests_in_use, requests_in_use + change, memory_order_relaxed);
}

static struct request *request_take(struct communicator *comm) {
    lock();
    struct request *request = unused;
    if (request)
        unused = request->next_unused;
    unlock();
    if (!request && !(request = request_new()))
        return NULL;
    request->comm = comm;
    request->state = REQUEST_INACTIVE;
    request->sequence = (struct sequence){0};
    lock();
    comm->references++;
    count_requests(1);
    unlock();
    return request;
}

static void request_give_back(struct request *request) {
    lock();
    if (request->sequence.team)
        weft_team_close(request->sequence.team);
    communicator_release(request->comm);
    request->comm = NULL;
    request->next_unused = unused;
    unused = request;
    count_requests(-1);
    unlock();
}

static void request_free(struct request *request, MPI_Request *handle) {
    transfer_free(&request->transfer);
    request_give_back(request);
    *handle = MPI_REQUEST_NULL;
}

/* The program may have freed the communicator. */
static int request_raise(const struct request *request, int code) {
    if (LIKELY(code == MPI_SUCCESS))
        return code;
    MPI_Comm comm = request->comm->handle;
    return error_raise(comm == MPI_COMM_NULL ? MPI_COMM_WORLD : comm, code);
}

static int request_start(struct request *request) {
    int code = transfer_start(&request->transfer, false);
    if (code == MPI_SUCCESS)
        request->state = REQUEST_RUNNING;
    return code;
}

static int give_own_sequence(struct request *request) {
    lock();
    weft_status status = weft_team_duplicate(request->comm->sequence.team, &request->sequence.team);
    weft_team_set_name(request->sequence.team, request->comm->names.name);
    unlock();
    request->transfer.sequence = &request->sequence;
    return status == WEFT_OK ? MPI_SUCCESS : error_code_for(status, weft_last_error());
}

int request_make(MPI_Comm comm_handle, const struct call *call, bool persistent,
                 MPI_Request *handle) {
    struct communicator *comm = job.nonblocking && handle ? communicator_of(comm_handle) : NULL;
    if (!comm)
        return DECLINED;
    struct request *request = request_take(comm);
    if (!request)
        return error_raise(comm_handle, sequence_abandon(&comm->sequence, MPI_ERR_NO_MEM));
    request->persistent = persistent;
    int code = transfer_prepare(&request->transfer, comm, comm_handle, call, true);
    if (code != MPI_SUCCESS) {
        request_give_back(request);
        return code == DECLINED ? code : error_raise(comm_handle, code);
    }
    *handle = request->handle;
    code = persistent ? give_own_sequence(request) : request_start(request);
    if (code == MPI_SUCCESS)
        return code;
    request_free(request, handle);
    return error_raise(comm_handle, code);
}

bool request_is_done(struct request *request) {
    if (request->state == REQUEST_RUNNING && transfer_has_ended(&request->transfer)) {
        request->code = transfer_finish(&request->transfer);
        request->state = REQUEST_FINISHED;
    }
    return request->state != REQUEST_RUNNING;
}

void request_wait(struct request *request) {
    for (unsigned turns = 0; !request_is_done(request);)
        progress_turn(&turns);
}

int request_complete(struct request *request, MPI_Request *handle) {
    if (request->state == REQUEST_INACTIVE)
        return MPI_SUCCESS;
    request->state = REQUEST_INACTIVE;
    int code = request_raise(request, request->code);
    if (!request->persistent)
        request_free(request, handle);
    return code;
}

/* ---- MPI's functions ---- */

EXPORTED int weft_mpi_Start(MPI_Request *handle) {
    struct request *request = requests_in_use && handle ? request_of(*handle) : NULL;
    if (!request)
        return NEXT(Start)(handle);
    bool startable = request->persistent && request->state == REQUEST_INACTIVE;
    return request_raise(request, startable ? request_start(request) : MPI_ERR_REQUEST);
}

EXPORTED int weft_mpi_Startall(int count, MPI_Request *handles) {
    if (!requests_in_use || count <= 0 || !handles)
        return NEXT(Startall)(count, handles);
    int code = MPI_SUCCESS;
    for (int i = 0; i < count && code == MPI_SUCCESS; i++)
        code = weft_mpi_Start(&handles[i]);
    return code;
}

int weft_mpi_Request_free(MPI_Request *handle) {
    struct request *request = requests_in_use && handle ? request_of(*handle) : NULL;
    if (!request)
        return NEXT(Request_free)(handle);
    /* MPI forbids it for a collective that is under way. */
    if (!request_is_done(request))
        return request_raise(request, MPI_ERR_REQUEST);
    request_free(request, handle);
    return MPI_SUCCESS;
}
