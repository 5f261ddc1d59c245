/* Ops: posting, waiting without the GIL, and turning the end into a value or an exception. */
#include "core.h"

#include <time.h>
#include <unistd.h>

#define SLICE 50000000 /* nanoseconds between looks at signals */

PyTypeObject *op_type;

static struct flight *dropped;    /* pending when their Op went */
static struct flight *any_source; /* receives whose source is not retained yet */
static size_t dropped_count, sweep_at;

static void flight_unlink(struct flight *flight) {
    if (flight->link && (*flight->link = flight->next))
        flight->next->link = flight->link;
    flight->link = NULL;
}

static void flight_link(struct flight *flight, struct flight **list) {
    flight_unlink(flight);
    if ((flight->next = *list))
        flight->next->link = &flight->next;
    flight->link = list;
    *list = flight;
}

static bool pending(const struct flight *flight) {
    return weft_test(&flight->op) == WEFT_PENDING;
}

/* Lets go of all that the op held. Threads without the GIL may still read its status. */
static void flight_end(struct flight *flight) {
    flight_unlink(flight);
    if (flight->forks != forks)
        flight->made = flight->source = NULL;
    if (flight->outcome == GIVES_TEAM)
        weft_team_close(flight->made);
    else if (flight->made)
        weft_peer_release(flight->made);
    if (flight->source)
        weft_peer_release(flight->source);
    if (flight->op.status == WEFT_OK)
        view_unpack(&flight->out);
    view_close(&flight->in);
    view_close(&flight->out);
    view_close(&flight->other);
    Py_XDECREF(flight->result);
    Py_XDECREF(flight->kept);
    free(flight->scratch);
}

void ops_sweep(void) {
    /* Freeing runs other code, which may drop or sweep in turn. */
    struct flight *ended = NULL;
    for (struct flight *flight = dropped, *next; flight; flight = next) {
        next = flight->next;
        if (!pending(flight)) {
            flight_link(flight, &ended);
            dropped_count--;
        }
    }
    sweep_at = dropped_count < 16 ? 0 : 2 * dropped_count;
    for (struct flight *flight = ended, *next; flight; flight = next) {
        next = flight->next;
        flight->link = NULL;
        flight_end(flight);
        free(flight);
    }
}

static void retain_source(struct flight *flight, const struct handle *worker) {
    if (!flight->source && worker->pointer && weft_test(&flight->op) == WEFT_OK)
        flight->source = weft_peer_retain(flight->op.source);
}

void ops_retain_sources(const struct handle *worker) {
    for (struct flight *flight = any_source; flight; flight = flight->next)
        if (flight->op.user == worker)
            retain_source(flight, worker);
}

/* ---- Posting ---- */

struct op *op_new(struct handle *on, uint64_t timeout_ns, enum outcome outcome, PyObject *result) {
    if (dropped_count > sweep_at)
        ops_sweep();
    struct flight *flight = malloc(sizeof *flight);
    struct op *op = flight ? (struct op *)PyType_GenericAlloc(op_type, 0) : NULL;
    if (!op) {
        free(flight);
        return (struct op *)PyErr_NoMemory();
    }
    memset(flight, 0, offsetof(struct flight, in));
    flight->op.user = on->worker;
    flight->op.timeout_ns = timeout_ns;
    flight->op.status = WEFT_ERR_INVALID;
    flight->outcome = outcome;
    flight->forks = forks;
    flight->result = Py_NewRef(result);
    view_clear(&flight->in);
    view_clear(&flight->out);
    view_clear(&flight->other);
    op->flight = flight;
    op->worker = (struct handle *)Py_NewRef((PyObject *)on->worker);
    return op;
}

PyObject *op_abandon(struct op *op) {
    Py_XDECREF((PyObject *)op);
    return NULL;
}

bool op_begin(struct op *op, struct handle *on, uint64_t bytes, void **pointer) {
    if (!handle_of((PyObject *)on, on->kind))
        return false;
    *pointer = on->pointer;
    if (bytes >= LONG_COPY || op->flight->in.buffer.memory == WEFT_MEMORY_CUDA ||
        op->flight->out.buffer.memory == WEFT_MEMORY_CUDA)
        op->thread = handle_enter(on);
    return true;
}

PyObject *op_posted(struct op *op, struct handle *on, weft_status status) {
    if (op->thread)
        handle_leave(on, op->thread);
    worker_tell_watchers(op->worker);
    if (status == WEFT_ERR_INVALID || status == WEFT_ERR_UNSUPPORTED) {
        raise_status(status, weft_op_error(&op->flight->op));
        return op_abandon(op);
    }
    if (op->flight->any_source)
        flight_link(op->flight, &any_source);
    return (PyObject *)op;
}

/* ---- The end ---- */

static PyObject *take_handle(enum kind kind, void *pointer, struct handle *worker) {
    return pointer ? handle_new(kind, pointer, worker) : Py_NewRef(Py_None);
}

static PyObject *value_of(struct flight *flight, struct handle *worker) {
    const weft_op *op = &flight->op;
    void *made = flight->made;
    flight->made = NULL;
    if (flight->outcome == GIVES_PEER) {
        const weft_reply *reply = flight->scratch;
        return PyObject_CallFunction(flight->result, "Ny#", take_handle(PEER, made, worker),
                                     reply->data, (Py_ssize_t)reply->length);
    }
    if (flight->outcome == GIVES_TEAM)
        return PyObject_CallFunction(flight->result, "N", take_handle(TEAM, made, worker));
    if (flight->outcome == GIVES_RESULT)
        return Py_NewRef(flight->result);
    if (flight->any_source)
        retain_source(flight, worker);
    made = flight->source;
    flight->source = NULL;
    flight_unlink(flight);
    return PyObject_CallFunction(flight->result, "NKK", take_handle(PEER, made, worker),
                                 (unsigned long long)op->tag, (unsigned long long)op->length);
}

static PyObject *take_exception(void) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return error;
}

static PyObject *error_of(const struct flight *flight) {
    raise_status(flight->op.status, weft_op_error(&flight->op));
    PyObject *error = take_exception();
    if (flight->outcome == GIVES_PEER && flight->op.status == WEFT_ERR_REJECTED) {
        const weft_reply *reply = flight->scratch;
        PyObject *data = PyBytes_FromStringAndSize((char *)reply->data, (Py_ssize_t)reply->length);
        if (!data || PyObject_SetAttrString(error, "data", data) < 0)
            PyErr_Clear();
        Py_XDECREF(data);
    }
    return error;
}

/* Whether the value or the error is there. Another thread may be making it. */
static bool settle(struct op *op) {
    struct flight *flight = op->flight;
    if (op->settled || pending(flight))
        return op->value || op->error;
    op->settled = true;
    PyObject *value = NULL;
    PyObject *error = NULL;
    if (flight->op.status != WEFT_OK)
        error = error_of(flight);
    else if (!(value = value_of(flight, op->worker)))
        error = take_exception();
    flight_end(flight);
    op->value = value;
    op->error = error;
    return true;
}

static void op_dealloc(PyObject *self) {
    struct op *op = (struct op *)self;
    if (pending(op->flight)) {
        Py_CLEAR(op->flight->result);
        flight_link(op->flight, &dropped);
        dropped_count++;
    } else {
        if (!op->settled)
            flight_end(op->flight);
        free(op->flight);
    }
    Py_XDECREF(op->value);
    Py_XDECREF(op->error);
    Py_DECREF((PyObject *)op->worker);
    PyObject_Free(self);
    Py_DECREF((PyObject *)op_type);
}

/* ---- Waiting ---- */

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

static void wait_a_while(struct op *op, uint64_t nanoseconds) {
    struct flight *flight = op->flight;
    if (!op->worker->pointer || !pending(flight)) { /* another thread is about to end it */
        PyThreadState *thread = PyEval_SaveThread();
        usleep(100);
        PyEval_RestoreThread(thread);
        return;
    }
    PyThreadState *thread = handle_enter(op->worker);
    weft_status ignored = weft_wait_at_most(&flight->op, nanoseconds);
    (void)ignored; /* the op holds it */
    handle_leave(op->worker, thread);
    worker_tell_watchers(op->worker);
}

/* 1 if it has ended, 0 if the time is over, and -1 with an exception, such as Ctrl-C's. */
static int wait_for(struct op *op, uint64_t timeout) {
    uint64_t deadline = timeout ? now() + timeout : 0;
    if (!op->settled && !handle_is_ours(op->worker))
        return -1;
    for (bool first = true; !settle(op); first = false) {
        uint64_t time = deadline ? now() : 0;
        if (deadline && time >= deadline && !first)
            return 0;
        uint64_t left = !deadline ? SLICE : time < deadline ? deadline - time : 0;
        wait_a_while(op, left < SLICE ? left : SLICE);
        /* Before settling, which runs Python code: there a handler would spoil the op's value. */
        if (PyErr_CheckSignals() < 0)
            return -1;
    }
    return 1;
}

static PyObject *op_cancel(PyObject *self, PyObject *Py_UNUSED(none)) {
    struct op *op = (struct op *)self;
    if (op->worker->pointer && op->worker->forks == forks)
        weft_cancel(&op->flight->op);
    worker_tell_watchers(op->worker);
    return Py_NewRef(Py_None);
}

static PyObject *op_wait(PyObject *self, PyObject *Py_UNUSED(none)) {
    struct op *op = (struct op *)self;
    if (wait_for(op, 0) < 0)
        return NULL;
    if (op->value)
        return Py_NewRef(op->value);
    /* A copy, since the traceback of the original would keep this Op in a cycle. */
    PyObject *copy = PyImport_ImportModule("copy");
    PyObject *error = copy ? PyObject_CallMethod(copy, "copy", "(O)", op->error) : NULL;
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    Py_XDECREF(copy);
    return NULL;
}

static PyObject *op_finish(PyObject *self, PyObject *none) {
    PyObject *value = op_wait(self, none);
    if (!value)
        Py_DECREF(op_cancel(self, none));
    return value;
}

static PyObject *op_done(PyObject *self, PyObject *args, PyObject *keywords) {
    PyObject *within = NULL;
    uint64_t timeout = 1;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|O", (char *[]){"within", NULL}, &within) ||
        (within && !to_time(within, &timeout)))
        return NULL;
    int ended = wait_for((struct op *)self, timeout);
    return ended < 0 ? NULL : PyBool_FromLong(ended);
}

static PyObject *op_ended(PyObject *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(!pending(((struct op *)self)->flight));
}

static PyObject *op_await(PyObject *self) {
    PyObject *aio = PyImport_ImportModule("weft._aio");
    PyObject *iterator =
        aio ? PyObject_CallMethod(aio, "wait", "OO", self, ((struct op *)self)->worker) : NULL;
    Py_XDECREF(aio);
    return iterator;
}

static PyMethodDef op_methods[] = {
    {"wait", op_wait, METH_NOARGS,
     "wait($self)\n--\n\nReturn the result, or raise the error. Ctrl-C leaves the op pending."},
    {"finish", op_finish, METH_NOARGS,
     "finish($self)\n--\n\nWait, and cancel the op if the wait is interrupted."},
    {"done", (PyCFunction)(void (*)(void))op_done, METH_VARARGS | METH_KEYWORDS,
     "done($self, within=0)\n--\n\nMake progress for some seconds, and say if the op has ended."},
    {"cancel", op_cancel, METH_NOARGS,
     "cancel($self)\n--\n\nAsk the op to end with CancelledError. It may still succeed."},
    {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
    {0}};

PyType_Spec op_spec = {
    .name = "weft.Op",
    .basicsize = sizeof(struct op),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){
        {Py_tp_doc, "An operation under way: wait for it, await it, or drop it to let it run on."},
        {Py_tp_dealloc, op_dealloc},
        {Py_tp_methods, op_methods},
        {Py_tp_getset, (PyGetSetDef[]){{.name = "ended", .get = op_ended}, {0}}},
        {Py_am_await, op_await},
        {0}}};

/* ---- Waiting for any ---- */

static bool all_pending(PyObject *const *ops, Py_ssize_t count) {
    for (Py_ssize_t at = 0; at < count; at++)
        if (!pending(((struct op *)ops[at])->flight))
            return false;
    return true;
}

/* wait_any(worker, *ops): makes progress until one of them ends, interrupt() is called or a slice
 * is over.
 */
static PyObject *wait_any(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    struct handle *worker = handle_of(count ? args[0] : Py_None, WORKER);
    if (!worker)
        return NULL;
    for (Py_ssize_t at = 1; at < count; at++)
        if (Py_TYPE(args[at]) != op_type)
            return PyErr_Format(PyExc_TypeError, "%R is no Op", args[at]);
    weft_worker *pointer = worker->pointer;
    uint64_t deadline = now() + SLICE;
    worker->watchers++;
    PyThreadState *thread = handle_enter(worker);
    while (all_pending(args + 1, count - 1) && !atomic_exchange(&worker->interrupted, false) &&
           weft_worker_wait(pointer, SLICE) == WEFT_OK && now() < deadline)
        continue;
    worker->watchers--;
    handle_leave(worker, thread);
    return Py_NewRef(Py_None);
}

/* wait_one_of(timeout, *ops): the same for a user's ops, which interrupt() does not concern. */
static PyObject *wait_one_of(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    uint64_t timeout;
    if (count < 2)
        return PyErr_Format(PyExc_TypeError, "wait_one_of() takes a timeout and ops");
    if (!to_time(args[0], &timeout))
        return NULL;
    for (Py_ssize_t at = 1; at < count; at++)
        if (Py_TYPE(args[at]) != op_type)
            return PyErr_Format(PyExc_TypeError, "%R is no Op", args[at]);
    struct op *first = (struct op *)args[1];
    if (!all_pending(args + 1, count - 1))
        return Py_NewRef(Py_None);
    if (!first->worker->pointer || !handle_is_ours(first->worker))
        return wait_for(first, 1) < 0 ? NULL : Py_NewRef(Py_None);
    weft_op **ops = (weft_op **)calloc((size_t)count, sizeof *ops);
    if (!ops)
        return PyErr_NoMemory();
    for (Py_ssize_t at = 1; at < count; at++)
        ops[at] = &((struct op *)args[at])->flight->op;
    size_t index;
    PyThreadState *thread = handle_enter(first->worker);
    weft_status status =
        weft_wait_any(ops, (size_t)count, timeout && timeout < SLICE ? timeout : SLICE, &index);
    handle_leave(first->worker, thread);
    worker_tell_watchers(first->worker);
    free((void *)ops);
    return none_or_raise(status == WEFT_ERR_INVALID && index == (size_t)count ? status : WEFT_OK);
}

static PyObject *interrupt(PyObject *Py_UNUSED(module), PyObject *object) {
    struct handle *worker = handle_of(object, WORKER);
    if (!worker)
        return NULL;
    worker->interrupted = true;
    worker_tell_watchers(worker);
    return Py_NewRef(Py_None);
}

PyMethodDef op_functions[] = {
    {"wait_any", (PyCFunction)(void (*)(void))wait_any, METH_FASTCALL, NULL},
    {"wait_one_of", (PyCFunction)(void (*)(void))wait_one_of, METH_FASTCALL, NULL},
    {"interrupt", interrupt, METH_O, NULL},
    {0}};
