/* Workers and peers. Each worker has a context of its own, and is locked. */
#include "core.h"

enum { SETTINGS_MAX = 64 };

static weft_status open_alone(const weft_context_args *args, uint64_t flags, weft_worker **worker) {
    weft_context *context = NULL;
    weft_status status = weft_context_open(args, &context);
    if (status == WEFT_OK)
        status = weft_worker_open(context, WEFT_ARGS(weft_worker_args, .flags = flags), worker);
    if (status != WEFT_OK)
        weft_context_close(context);
    return status;
}

/* open(settings, flags, join): a worker, and its world or None. */
static PyObject *open_worker(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *given;
    uint64_t flags;
    int join;
    const char *settings[SETTINGS_MAX + 1] = {0};
    if (!PyArg_ParseTuple(args, "O!O&p", &PyTuple_Type, &given, to_u64, &flags, &join))
        return NULL;
    if (PyTuple_Size(given) > SETTINGS_MAX)
        return raise_status(WEFT_ERR_INVALID, "there are more settings than Weft has");
    for (Py_ssize_t at = 0; at < PyTuple_Size(given); at++)
        if (!PyArg_Parse(PyTuple_GetItem(given, at), "s", &settings[at]))
            return NULL;
    const weft_context_args *context = WEFT_ARGS(weft_context_args, .settings = settings);
    weft_worker *pointer = NULL;
    weft_team *world = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    weft_status status =
        join ? weft_join(WEFT_ARGS(weft_join_args, .flags = flags, .context = context), &world)
             : open_alone(context, flags, &pointer);
    PyEval_RestoreThread(thread);
    if (status != WEFT_OK)
        return none_or_raise(status);
    PyObject *worker = handle_new(WORKER, join ? weft_team_worker(world) : pointer, NULL);
    if (!worker)
        return NULL;
    ((struct handle *)worker)->world = world;
    return Py_BuildValue("NN", worker,
                         join ? handle_new(WORLD, world, (struct handle *)worker)
                              : Py_NewRef(Py_None));
}

static PyObject *address(PyObject *Py_UNUSED(module), PyObject *object) {
    struct handle *worker = handle_of(object, WORKER);
    if (!worker)
        return NULL;
    weft_address own;
    weft_status status = weft_worker_address(worker->pointer, &own);
    return status == WEFT_OK ? PyBytes_FromStringAndSize((char *)own.bytes, sizeof own.bytes)
                             : none_or_raise(status);
}

static PyObject *progress(PyObject *Py_UNUSED(module), PyObject *object) {
    struct handle *worker = handle_of(object, WORKER);
    if (!worker)
        return NULL;
    weft_worker *pointer = worker->pointer;
    PyThreadState *thread = handle_enter(worker);
    int work = weft_progress(pointer);
    handle_leave(worker, thread);
    ops_sweep();
    return PyBool_FromLong(work > 0);
}

static PyObject *arm(PyObject *Py_UNUSED(module), PyObject *object) {
    struct handle *worker = handle_of(object, WORKER);
    return worker ? PyBool_FromLong(weft_worker_arm(worker->pointer) == WEFT_OK) : NULL;
}

/* watch(worker, change): counts the event loops that sleep on the descriptor, and returns it. */
static PyObject *watch(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *object;
    int change;
    struct handle *worker =
        PyArg_ParseTuple(args, "Oi", &object, &change) ? handle_of(object, WORKER) : NULL;
    if (!worker)
        return NULL;
    worker->watchers += change;
    return PyLong_FromLong(weft_worker_fd(worker->pointer));
}

static PyObject *peer_open(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *object;
    const char *bytes;
    Py_ssize_t size;
    struct handle *worker =
        PyArg_ParseTuple(args, "Oy#", &object, &bytes, &size) ? handle_of(object, WORKER) : NULL;
    if (!worker)
        return NULL;
    weft_peer *peer;
    weft_status status = weft_peer_open(worker->pointer, bytes, (size_t)size, &peer);
    return status == WEFT_OK ? handle_new(PEER, peer, worker) : none_or_raise(status);
}

static PyObject *peer_close(PyObject *Py_UNUSED(module), PyObject *object) {
    struct handle *peer = handle_of(object, PEER);
    if (!peer)
        return NULL;
    weft_peer_close(peer->pointer);
    return PyObject_CallMethod(object, "close", NULL);
}

static PyObject *peer_transport(PyObject *Py_UNUSED(module), PyObject *object) {
    struct handle *peer = handle_of(object, PEER);
    if (!peer)
        return NULL;
    weft_peer_info info = {.size = sizeof info};
    weft_status status = weft_peer_query(peer->pointer, &info);
    return status == WEFT_OK ? PyUnicode_FromString(info.transport) : none_or_raise(status);
}

PyObject *op_on_peer(PyObject *args, weft_status (*post)(weft_worker *, weft_peer *, weft_op *)) {
    PyObject *object;
    uint64_t timeout;
    void *pointer;
    struct handle *peer =
        PyArg_ParseTuple(args, "OO&", &object, to_time, &timeout) ? handle_of(object, PEER) : NULL;
    struct op *op = peer ? op_new(peer, timeout, GIVES_RESULT, Py_None) : NULL;
    if (!op || !op_begin(op, peer, 0, &pointer))
        return op_abandon(op);
    return op_posted(op, peer, post(peer->worker->pointer, pointer, &op->flight->op));
}

static weft_status post_watch(weft_worker *Py_UNUSED(worker), weft_peer *peer, weft_op *op) {
    return weft_peer_watch(peer, op);
}

static PyObject *peer_watch(PyObject *Py_UNUSED(module), PyObject *args) {
    return op_on_peer(args, post_watch);
}

PyMethodDef worker_functions[] = {{"open", open_worker, METH_VARARGS, NULL},
                                  {"address", address, METH_O, NULL},
                                  {"progress", progress, METH_O, NULL},
                                  {"arm", arm, METH_O, NULL},
                                  {"watch", watch, METH_VARARGS, NULL},
                                  {"peer_open", peer_open, METH_VARARGS, NULL},
                                  {"peer_close", peer_close, METH_O, NULL},
                                  {"peer_transport", peer_transport, METH_O, NULL},
                                  {"peer_watch", peer_watch, METH_VARARGS, NULL},
                                  {0}};
