/* The extension `weft._core`: handles, views of Python's buffers, and ops. The classes that users
 * see are in Python. Weft never calls into Python, so no thread needs the GIL while it holds a
 * worker. All state here is guarded by the GIL unless it says otherwise. */
#ifndef PYTHON_CORE_H
#define PYTHON_CORE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <weft/weft.h>

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

/* ---- Arguments and errors (module.c) ---- */

/* Raises the exception of this status, and returns NULL. */
PyObject *raise_status(weft_status status, const char *error_string);
/* None, or the calling thread's last error. */
PyObject *none_or_raise(weft_status status);

/* Converters, in the form that "O&" takes. Times are seconds or None, and become nanoseconds or 0.
 */
int to_u64(PyObject *object, void *u64);
int to_int(PyObject *object, void *integer);
int to_time(PyObject *object, void *nanoseconds);

/* ---- Views (view.c, dlpack.c): an object's memory, held in place ---- */

enum { VIEW_WRITE = 1, VIEW_CONTIGUOUS = 2, VIEW_LIST = 4 };
enum { VIEW_DIMENSIONS = 12 };
enum { LONG_COPY = 65536 }; /* bytes, from which the GIL is released */

struct view {
    PyObject *owner;
    Py_buffer export; /* if its `obj` is set */
    weft_buffer buffer;
    weft_type type; /* 0 if Weft has none for these elements */
    uint64_t item_size;
    bool read_only;
    char *packed; /* the stage, or NULL */
    struct view *parts;
    weft_layout layout;
    weft_dimension dimensions[VIEW_DIMENSIONS]; /* of `layout` */
};

/* A tuple of address, count, type, owner, memory kind and stream, which is taken on trust. */
extern PyObject *raw_type;

void view_clear(struct view *view);
/* The view must be clear and must not move. Close it also if this fails. */
bool view_open(struct view *view, PyObject *object, int needs);
void view_close(struct view *view);
/* Collectives take no layouts. This gives the address of contiguous memory: the view's own if that
 * serves and need not be kept `apart`, or else a stage. The others fill and empty a stage, if there
 * is one; the first of them needs no GIL. */
bool view_stage(struct view *view, bool apart, void **address);
void view_pack(const struct view *view);
void view_unpack(struct view *view);

/* For view_open(). Strides count `unit` bytes, and are NULL if the memory is contiguous. */
bool view_lay_out(struct view *view, int dimensions, const int64_t *shape, const int64_t *strides,
                  int64_t unit);
weft_type type_of_size(weft_type first, weft_type last, uint64_t size);
bool view_from_dlpack(struct view *view, PyObject *object);
/* cuda.c: waits without the GIL for a stream of the device with this ordinal. */
bool cuda_synchronize(int ordinal, void *stream);

/* ---- Handles (handle.c): one of Weft's objects, closed at the latest with its last reference ----
 */

enum kind { WORKER, WORLD, TEAM, PEER, REGION, BATCH, LISTENER, REQUEST };

struct handle {
    PyObject ob_base;
    enum kind kind;
    void *pointer;         /* NULL once closed */
    struct handle *worker; /* a worker's own is itself; NULL if it needs none */
    atomic_int busy;       /* threads that use it without the GIL */
    unsigned forks;        /* when it was made */
    /* A worker. */
    weft_team *world;
    struct accept_queue *accept_queues;
    atomic_int watchers; /* sleepers that must hear of what other threads' calls did */
    atomic_bool interrupted;
    /* A region or a batch. */
    struct view *view;
    Py_ssize_t allocated, exports;
    weft_region *revoked; /* closed by Python while it had exports */
};

extern PyTypeObject *handle_type;
extern PyType_Spec handle_spec;

/* Between the first process and this one. A child shares its parent's rings, so any use of what it
 * inherited would corrupt them, and the locks may be held by threads that it does not have. */
extern unsigned forks;

void handles_after_fork(void);
/* False, with an exception, in a forked child of the process that made it. */
bool handle_is_ours(const struct handle *handle);
/* Takes the pointer, also if it fails. */
PyObject *handle_new(enum kind kind, void *pointer, struct handle *worker);
/* NULL, with an exception, unless it is of this kind and both it and its worker are open. */
struct handle *handle_of(PyObject *object, enum kind kind);
/* Between these the GIL is released, and neither the handle nor its worker can close. */
PyThreadState *handle_enter(struct handle *handle);
void handle_leave(struct handle *handle, PyThreadState *thread);
void worker_tell_watchers(struct handle *worker);

/* ---- Ops (op.c) ---- */

enum outcome { GIVES_RESULT, GIVES_ENVELOPE, GIVES_TEAM, GIVES_PEER };

/* All that Weft may touch while an op is pending. It outlives an Op that is dropped too early. */
struct flight {
    weft_op op;
    struct flight *next, **link;
    enum outcome outcome;
    unsigned forks;
    bool any_source;
    weft_peer *source; /* retained */
    PyObject *result;  /* or the function that makes it from the outcome */
    PyObject *kept;
    void *made;    /* a team or peer */
    void *scratch; /* freed at the end */
    struct view in, out, other;
};

struct op {
    PyObject ob_base;
    struct flight *flight;
    struct handle *worker;
    PyObject *value, *error;
    bool settled; /* the flight holds nothing more */
    PyThreadState *thread;
};

extern PyTypeObject *op_type;
extern PyType_Spec op_spec;

struct op *op_new(struct handle *on, uint64_t timeout_ns, enum outcome outcome, PyObject *result);
/* Around the call that posts. The first checks again that the handle is open, since reading the
 * arguments can run any code, and releases the GIL if the call may copy much or wait for a device,
 * which may in turn wait for another thread's progress. */
bool op_begin(struct op *op, struct handle *on, uint64_t bytes, void **pointer);
PyObject *op_posted(struct op *op, struct handle *on, weft_status status);
/* For a call whose arguments are a peer and a timeout. */
PyObject *op_on_peer(PyObject *args, weft_status (*post)(weft_worker *, weft_peer *, weft_op *));
/* Gives up an op that was never posted, and returns NULL. */
PyObject *op_abandon(struct op *op);
/* Frees what dropped ops held, if they have ended. */
void ops_sweep(void);
/* A source is only lent, so receives that have ended retain theirs before any peer is released. */
void ops_retain_sources(const struct handle *worker);

/* ---- Listeners (listen.c) ---- */

void accept_queue_close(struct accept_queue *queue);
/* After their worker has closed. */
void accept_queues_free(struct accept_queue *accept_queues);
void accept_queues_close(struct accept_queue *accept_queues);

extern PyMethodDef worker_functions[], message_functions[], team_functions[], rma_functions[],
    listen_functions[], op_functions[];

#endif
