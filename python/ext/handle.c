/* Handles: when Weft's objects may be used, and how they close. */
#include "core.h"

#include <unistd.h>

PyTypeObject *handle_type;

static const char *const names[] = {"worker", "team",  "team",     "peer",
                                    "region", "batch", "listener", "request"};

unsigned forks;

void handles_after_fork(void) {
    forks++;
}

bool handle_is_ours(const struct handle *handle) {
    return handle->forks == forks ||
           raise_status(WEFT_ERR_CLOSED, "this belongs to the process that forked this one; a "
                                         "child opens a worker of its own");
}

static void close_worker(const struct handle *handle, weft_worker *worker) {
    weft_context *context = weft_worker_context(worker);
    accept_queues_close(handle->accept_queues);
    PyThreadState *thread = PyEval_SaveThread();
    if (handle->world) {
        weft_leave(handle->world);
    } else {
        weft_worker_close(worker);
        weft_context_close(context);
    }
    PyEval_RestoreThread(thread);
    accept_queues_free(handle->accept_queues);
    ops_sweep();
}

/* It waits for accesses under way, and may wait for a device. */
static void close_region(weft_region *region) {
    PyThreadState *thread = PyEval_SaveThread();
    weft_region_close(region);
    PyEval_RestoreThread(thread);
}

static void handle_unexport(PyObject *self, Py_buffer *Py_UNUSED(buffer)) {
    struct handle *handle = (struct handle *)self;
    if (--handle->exports == 0 && handle->revoked && handle->forks == forks)
        close_region(handle->revoked);
}

/* Its key is refused at once, and its memory stays for the views that point into it. Another thread
 * may release the last of those meanwhile, so this call counts as one. */
static void revoke_region(struct handle *handle, weft_region *region) {
    handle->revoked = region;
    handle->exports++;
    PyThreadState *thread = PyEval_SaveThread();
    weft_region_revoke(region);
    PyEval_RestoreThread(thread);
    handle_unexport((PyObject *)handle, NULL);
}

static void close_pointer(const struct handle *handle, void *pointer) {
    switch (handle->kind) {
    case WORKER:
        close_worker(handle, pointer);
        break;
    case WORLD: /* it closes with its worker */
        break;
    case TEAM:
        weft_team_close(pointer);
        break;
    case PEER:
        ops_retain_sources(handle->worker);
        weft_peer_release(pointer);
        break;
    case REGION:
        close_region(pointer);
        break;
    case BATCH:
        weft_batch_close(pointer);
        break;
    case LISTENER:
        if (handle->worker->pointer)
            accept_queue_close(pointer);
        break;
    case REQUEST:
        weft_reject(pointer, NULL, 0);
        break;
    }
}

PyObject *handle_new(enum kind kind, void *pointer, struct handle *worker) {
    struct handle *handle = (struct handle *)PyType_GenericAlloc(handle_type, 0);
    if (!handle) {
        if (kind != WORKER)
            close_pointer(&(struct handle){.kind = kind, .worker = worker}, pointer);
        return NULL;
    }
    handle->kind = kind;
    handle->pointer = pointer;
    handle->worker = kind == WORKER ? handle : (struct handle *)Py_XNewRef((PyObject *)worker);
    handle->forks = forks;
    return (PyObject *)handle;
}

struct handle *handle_of(PyObject *object, enum kind kind) {
    struct handle *handle = (struct handle *)object;
    if (Py_TYPE(object) != handle_type ||
        (handle->kind != kind && !(handle->kind == WORLD && kind == TEAM))) {
        PyErr_Format(PyExc_TypeError, "this is no handle of a %s", names[kind]);
        return NULL;
    }
    if (handle->pointer && (!handle->worker || handle->worker->pointer))
        return handle_is_ours(handle) ? handle : NULL;
    char error_string[64];
    (void)snprintf(error_string, sizeof error_string, "the %s is closed",
                   names[handle->pointer ? WORKER : kind]);
    raise_status(WEFT_ERR_CLOSED, error_string);
    return NULL;
}

PyThreadState *handle_enter(struct handle *handle) {
    if (handle != handle->worker)
        handle->busy++;
    handle->worker->busy++;
    return PyEval_SaveThread();
}

/* The counts fall first, because a daemon thread never gets the GIL back once Python exits. */
void handle_leave(struct handle *handle, PyThreadState *thread) {
    if (handle != handle->worker)
        handle->busy--;
    handle->worker->busy--;
    PyEval_RestoreThread(thread);
}

void worker_tell_watchers(struct handle *worker) {
    if (worker->watchers && worker->pointer && worker->forks == forks)
        weft_worker_wake(worker->pointer);
}

static PyObject *handle_close(PyObject *self, PyObject *Py_UNUSED(none)) {
    struct handle *handle = (struct handle *)self;
    void *pointer = handle->pointer;
    if (!pointer || handle->forks != forks)
        return Py_NewRef(Py_None);
    handle->pointer = NULL;
    while (handle->busy) {
        PyThreadState *thread = PyEval_SaveThread();
        usleep(200);
        PyEval_RestoreThread(thread);
    }
    if (handle->exports)
        revoke_region(handle, pointer);
    else
        close_pointer(handle, pointer);
    if (handle->worker)
        worker_tell_watchers(handle->worker);
    if (handle->kind == REGION && handle->view) {
        struct view *view = handle->view;
        handle->view = NULL;
        view_close(view);
        free(view);
    }
    return Py_NewRef(Py_None);
}

static void handle_dealloc(PyObject *self) {
    struct handle *handle = (struct handle *)self;
    Py_DECREF(handle_close(self, NULL));
    if (handle->view)
        view_close(handle->view);
    free(handle->view);
    if (handle->worker != handle)
        Py_XDECREF((PyObject *)handle->worker);
    PyObject_Free(self);
    Py_DECREF((PyObject *)handle_type);
}

/* The memory that Weft allocated for a region. It is freed only once nothing points into it. */
static int handle_export(PyObject *self, Py_buffer *buffer, int flags) {
    struct handle *region = handle_of(self, REGION);
    buffer->obj = NULL;
    if (!region || PyBuffer_FillInfo(buffer, self, weft_region_base(region->pointer),
                                     region->allocated, 0, flags) < 0)
        return -1;
    region->exports++;
    return 0;
}

static PyObject *handle_address(PyObject *self, void *Py_UNUSED(closure)) {
    return PyLong_FromVoidPtr(((struct handle *)self)->pointer);
}

PyType_Spec handle_spec = {
    .name = "weft._core.Handle",
    .basicsize = sizeof(struct handle),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){
        {Py_tp_dealloc, handle_dealloc},
        {Py_bf_getbuffer, handle_export},
        {Py_bf_releasebuffer, handle_unexport},
        {Py_tp_methods, (PyMethodDef[]){{"close", handle_close, METH_NOARGS, NULL}, {0}}},
        {Py_tp_getset, (PyGetSetDef[]){{.name = "pointer", .get = handle_address}, {0}}},
        {0}}};
