/* Teams and collectives. Weft takes counts on trust, so each buffer's length is checked here. */
#include "core.h"

static const char *const reductions[] = {
    [WEFT_SUM] = "sum",       [WEFT_PRODUCT] = "product", [WEFT_MIN] = "min",
    [WEFT_MAX] = "max",       [WEFT_AVERAGE] = "mean",    [WEFT_LOGICAL_AND] = "and",
    [WEFT_LOGICAL_OR] = "or", [WEFT_LOGICAL_XOR] = "xor", [WEFT_BIT_AND] = "bit_and",
    [WEFT_BIT_OR] = "bit_or", [WEFT_BIT_XOR] = "bit_xor"};

enum holds { NOTHING, BLOCK, BLOCKS };

/* The kind with lists follows each kind that has blocks. */
static const struct form {
    enum holds in, out;
    bool in_at_root, out_at_root, reduces;
} forms[WEFT_SCAN + 1] = {
    [WEFT_BROADCAST] = {.out = BLOCK},
    [WEFT_REDUCE] = {BLOCK, BLOCK, .out_at_root = true, .reduces = true},
    [WEFT_ALLREDUCE] = {BLOCK, BLOCK, .reduces = true},
    [WEFT_GATHER] = {BLOCK, BLOCKS, .out_at_root = true},
    [WEFT_SCATTER] = {BLOCKS, BLOCK, .in_at_root = true},
    [WEFT_ALLGATHER] = {.in = BLOCK, .out = BLOCKS},
    [WEFT_ALLTOALL] = {.in = BLOCKS, .out = BLOCKS},
    [WEFT_REDUCE_SCATTER] = {BLOCKS, BLOCK, .reduces = true},
    [WEFT_SCAN] = {BLOCK, BLOCK, .reduces = true},
};

struct call {
    weft_collective_args args;
    struct form form; /* for this member */
    struct flight *flight;
    int rank, size;
    uint64_t item_size; /* of the caller's elements, which may be several of Weft's */
};

static bool read_reduction(PyObject *name, weft_reduction *reduction) {
    const char *text = PyUnicode_Check(name) ? PyUnicode_AsUTF8AndSize(name, NULL) : NULL;
    for (*reduction = WEFT_SUM; text && *reduction < COUNT_OF(reductions); ++*reduction)
        if (strcmp(text, reductions[*reduction]) == 0)
            return true;
    PyErr_Clear();
    return PyErr_Format(PyExc_ValueError,
                        "%R is no reduction; use \"sum\", \"product\", \"min\", \"max\", \"mean\", "
                        "\"and\", \"or\", \"xor\", \"bit_and\", \"bit_or\" or \"bit_xor\"",
                        name);
}

static bool open_views(struct call *call, PyObject *data, PyObject *out) {
    struct form *form = &call->form;
    struct flight *flight = call->flight;
    bool root = call->args.root == call->rank;
    bool writes = call->args.kind == WEFT_BROADCAST ? !root : root || !form->out_at_root;
    if (out == Py_None && form->in == form->out) {
        call->args.flags = WEFT_IN_PLACE;
        form->in = NOTHING;
        out = data;
    } else if (!root) {
        form->in = form->in_at_root ? NOTHING : form->in;
        form->out = form->out_at_root ? NOTHING : form->out;
    }
    if ((form->in && !view_open(&flight->in, data, 0)) ||
        (form->out && !view_open(&flight->out, out, writes ? VIEW_WRITE : 0)))
        return false;
    flight->out.read_only = !writes;
    Py_DECREF(flight->result);
    flight->result = Py_NewRef(form->out ? out : Py_None);
    return true;
}

static bool read_elements(struct call *call) {
    const struct view *in = &call->flight->in;
    const struct view *out = &call->flight->out;
    const struct view *one = call->form.out ? out : in;
    if (call->form.in && (in->type != one->type || in->item_size != one->item_size))
        return PyErr_Format(PyExc_TypeError, "data and out have elements of different types");
    if (!one->type && call->form.reduces)
        return PyErr_Format(PyExc_TypeError, "only numbers in native byte order can be reduced");
    call->args.type = one->type ? one->type : WEFT_U8;
    call->args.memory =
        in->buffer.memory > out->buffer.memory ? in->buffer.memory : out->buffer.memory;
    if (in->buffer.stream && out->buffer.stream && in->buffer.stream != out->buffer.stream)
        return PyErr_Format(PyExc_ValueError, "data and out are on different streams");
    call->args.stream = in->buffer.stream ? in->buffer.stream : out->buffer.stream;
    call->item_size = one->item_size;
    return true;
}

/* Weft's elements in one of the caller's. */
static uint64_t scale(const struct call *call) {
    return call->flight->in.type || call->flight->out.type ? 1 : call->item_size;
}

static bool read_counts(const struct call *call, PyObject *given, uint64_t *counts, uint64_t *sum) {
    if (PySequence_Size(given) != call->size) {
        PyErr_Clear();
        return PyErr_Format(PyExc_ValueError, "give a count for each of the %d members",
                            call->size);
    }
    *sum = 0;
    for (int rank = 0; rank < call->size; rank++) {
        PyObject *item = PySequence_GetItem(given, rank);
        bool read = item && to_u64(item, &counts[rank]);
        Py_XDECREF(item);
        if (!read)
            return false;
        if (__builtin_add_overflow(*sum, counts[rank], sum))
            *sum = UINT64_MAX;
        counts[rank] *= scale(call);
    }
    return true;
}

static bool check_length(const struct call *call, const char *name, const struct view *view,
                         uint64_t needed) {
    uint64_t count = view->buffer.length / call->item_size;
    return count == needed ||
           PyErr_Format(PyExc_ValueError, "%s has %llu elements, where rank %d of %d needs %llu",
                        name, (unsigned long long)count, call->rank, call->size,
                        (unsigned long long)needed);
}

static bool read_even(struct call *call) {
    const struct form *form = &call->form;
    const struct view *in = &call->flight->in;
    const struct view *out = &call->flight->out;
    uint64_t size = (uint64_t)call->size;
    uint64_t block = (form->in == BLOCK ? in : out)->buffer.length / call->item_size;
    if (form->in != BLOCK && form->out == BLOCKS)
        block = (block + size - 1) / size;
    call->args.count = block * scale(call);
    return (!form->in || check_length(call, "data", in, block * (form->in == BLOCKS ? size : 1))) &&
           (!form->out || check_length(call, "out", out, block * (form->out == BLOCKS ? size : 1)));
}

/* `counts` are those of the buffer with blocks; if both have blocks, those of the input. */
static bool read_uneven(struct call *call, PyObject *counts, PyObject *out_counts) {
    const struct form *form = &call->form;
    uint64_t *lists = call->flight->scratch = calloc(2 * (size_t)call->size, sizeof *lists);
    uint64_t in_sum = 0;
    uint64_t out_sum = 0;
    if (!lists)
        return PyErr_NoMemory();
    if (!read_counts(call, counts, lists, &in_sum) ||
        !read_counts(call, form->in == form->out ? out_counts : counts, lists + call->size,
                     &out_sum))
        return false;
    call->args.kind++;
    call->args.in_blocks.counts = lists;
    call->args.out_blocks.counts = lists + call->size;
    call->args.count = lists[call->rank];
    uint64_t own = call->args.count / scale(call);
    return (!form->in ||
            check_length(call, "data", &call->flight->in, form->in == BLOCKS ? in_sum : own)) &&
           (!form->out ||
            check_length(call, "out", &call->flight->out, form->out == BLOCKS ? out_sum : own));
}

/* Weft works in place only where one buffer is the other, or this member's block of it. */
static bool overlaps_otherwise(const struct call *call) {
    const weft_buffer *in = &call->flight->in.buffer;
    const weft_buffer *out = &call->flight->out.buffer;
    uintptr_t from = (uintptr_t)in->base;
    uintptr_t to = (uintptr_t)out->base;
    if (!in->length || !out->length || in->layout || out->layout || from >= to + out->length ||
        to >= from + in->length)
        return false;
    const uint64_t *counts = call->args.in_blocks.counts;
    if (call->form.in == call->form.out)
        return from != to || counts;
    uint64_t before = 0;
    for (int rank = 0; rank < call->rank; rank++)
        before += (counts ? counts[rank] : call->args.count) / scale(call) * call->item_size;
    return call->form.in == BLOCK ? from != to + before : to != from + before;
}

enum { ON, KIND, DATA, OUT, REDUCTION, ROOT, COUNTS, OUT_COUNTS, TIMEOUT, ARGUMENTS };

static bool read_call(struct call *call, PyObject *const *args) {
    struct flight *flight = call->flight;
    if (!call->form.out)
        return true;
    if (call->args.root < 0 || call->args.root >= call->size)
        return PyErr_Format(PyExc_ValueError, "the root, %d, is not a rank of this team of %d",
                            call->args.root, call->size);
    bool even = args[COUNTS] == Py_None && args[OUT_COUNTS] == Py_None;
    return (!call->form.reduces || read_reduction(args[REDUCTION], &call->args.reduction)) &&
           open_views(call, args[DATA], args[OUT]) && read_elements(call) &&
           (even ? read_even(call) : read_uneven(call, args[COUNTS], args[OUT_COUNTS])) &&
           view_stage(&flight->in, overlaps_otherwise(call), (void **)&call->args.in) &&
           view_stage(&flight->out, false, &call->args.out);
}

static void fail(PyObject *object, const char *why) {
    struct handle *team = handle_of(object, TEAM);
    if (!team) {
        PyErr_Clear();
        return;
    }
    weft_team_fail(team->pointer, why);
    worker_tell_watchers(team->worker);
}

/* Fails the team for the exception that is being raised, since a program may catch that at one
 * member, whose next collective the others would take for this one. Returns NULL. */
static PyObject *refuse(PyObject *object) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject *text = error ? PyObject_Str(error) : NULL;
    const char *why = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;
    PyErr_Clear();
    fail(object, why);
    Py_XDECREF(text);
    PyErr_Restore(type, error, traceback);
    return NULL;
}

static PyObject *post_collective(PyObject *const *args) {
    struct call call = {.args.size = sizeof call.args};
    uint64_t timeout;
    int kind;
    void *pointer;
    if (!to_int(args[KIND], &kind) || kind < 0 || kind > WEFT_SCAN)
        return PyErr_Format(PyExc_TypeError, "collective() takes a kind");
    if (!to_int(args[ROOT], &call.args.root) || !to_time(args[TIMEOUT], &timeout))
        return NULL;
    struct handle *team = handle_of(args[ON], TEAM);
    if (!team)
        return NULL;
    call.args.kind = kind;
    call.form = forms[kind];
    call.rank = weft_rank(team->pointer);
    call.size = weft_size(team->pointer);
    struct op *op = op_new(team, timeout, GIVES_RESULT, Py_None);
    if (!op)
        return NULL;
    call.flight = op->flight;
    if (!read_call(&call, args) ||
        !op_begin(op, team, op->flight->in.buffer.length + op->flight->out.buffer.length, &pointer))
        return op_abandon(op);
    view_pack(&op->flight->in);
    if (call.args.flags & WEFT_IN_PLACE || op->flight->out.read_only)
        view_pack(&op->flight->out);
    return op_posted(op, team, weft_collective_with(pointer, &call.args, &op->flight->op));
}

static PyObject *collective(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != ARGUMENTS)
        return PyErr_Format(PyExc_TypeError, "collective() takes %d arguments", ARGUMENTS);
    PyObject *op = post_collective(args);
    return op ? op : refuse(args[ON]);
}

/* team_fail(team, why). It does nothing to a team that is closed. */
static PyObject *team_fail(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *object;
    const char *why;
    if (!PyArg_ParseTuple(args, "Os", &object, &why))
        return NULL;
    fail(object, why);
    return Py_NewRef(Py_None);
}

/* ---- Teams ---- */

static PyObject *made(weft_status status, weft_team *team, struct handle *worker) {
    return status == WEFT_OK ? handle_new(TEAM, team, worker) : none_or_raise(status);
}

/* team_open(worker, addresses as one run of bytes, id, whether that is unique) */
static PyObject *team_open(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *object;
    weft_team_args given = {.size = sizeof given};
    Py_ssize_t length;
    int unique;
    if (!PyArg_ParseTuple(args, "Oy#O&p", &object, &given.addresses, &length, to_u64, &given.id,
                          &unique))
        return NULL;
    struct handle *worker = handle_of(object, WORKER);
    if (!worker)
        return NULL;
    given.flags = unique ? WEFT_UNIQUE_ID : 0;
    given.members = (int)((size_t)length / sizeof(weft_address));
    weft_team *team = NULL;
    weft_status status = weft_team_open(worker->pointer, &given, &team, NULL);
    return made(status, team, worker);
}

/* team_select(team, ranks as the bytes of ints or None for all, id) */
static PyObject *team_select(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *object;
    const int *ranks;
    Py_ssize_t length;
    uint64_t id;
    if (!PyArg_ParseTuple(args, "Oz#O&", &object, &ranks, &length, to_u64, &id))
        return NULL;
    struct handle *parent = handle_of(object, TEAM);
    if (!parent)
        return NULL;
    weft_team *team = NULL;
    int count = (int)((size_t)length / sizeof(int));
    weft_status status = ranks ? weft_team_select(parent->pointer, ranks, count, id, &team)
                               : weft_team_duplicate(parent->pointer, &team);
    return made(status, team, parent->worker);
}

/* team_divide(team, timeout, make_result[, colour, key]): a split, or without a colour a shrink. */
static PyObject *team_divide(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *object, *make_result;
    uint64_t timeout;
    int colour = 0;
    int key = 0;
    void *pointer;
    if (!PyArg_ParseTuple(args, "OO&O|ii", &object, to_time, &timeout, &make_result, &colour, &key))
        return NULL;
    struct handle *parent = handle_of(object, TEAM);
    struct op *op = parent ? op_new(parent, timeout, GIVES_TEAM, make_result) : NULL;
    if (!op || !op_begin(op, parent, 0, &pointer))
        return op_abandon(op);
    weft_team **team = (weft_team **)&op->flight->made;
    return op_posted(op, parent,
                     PyTuple_Size(args) > 3
                         ? weft_team_split(pointer, colour, key, team, &op->flight->op)
                         : weft_team_shrink(pointer, team, &op->flight->op));
}

/* team_grow(team, timeout, make_result, addresses as one run of bytes, a tuple of peers) */
static PyObject *team_grow(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *object, *make_result, *handles;
    weft_grow_args given = {.size = sizeof given};
    uint64_t timeout;
    Py_ssize_t length;
    void *pointer;
    if (!PyArg_ParseTuple(args, "OO&Oy#O!", &object, to_time, &timeout, &make_result,
                          &given.addresses, &length, &PyTuple_Type, &handles))
        return NULL;
    struct handle *parent = handle_of(object, TEAM);
    struct op *op = parent ? op_new(parent, timeout, GIVES_TEAM, make_result) : NULL;
    if (!op)
        return NULL;
    size_t count = (size_t)PyTuple_Size(handles);
    weft_peer **peers = (weft_peer **)calloc(count + 1, sizeof *peers);
    op->flight->scratch = (void *)peers;
    if (!peers) {
        PyErr_NoMemory();
        return op_abandon(op);
    }
    for (size_t at = 0; at < count; at++) {
        const struct handle *peer = handle_of(PyTuple_GetItem(handles, (Py_ssize_t)at), PEER);
        if (!peer)
            return op_abandon(op);
        peers[at] = peer->pointer;
    }
    given.peers = count ? peers : NULL;
    given.addresses = length ? given.addresses : NULL;
    given.count = (int)(count + (size_t)length / sizeof(weft_address));
    if (!op_begin(op, parent, 0, &pointer))
        return op_abandon(op);
    return op_posted(
        op, parent,
        weft_team_grow(pointer, &given, (weft_team **)&op->flight->made, &op->flight->op));
}

/* team_enter(worker, timeout, make_result, sponsor or None) */
static PyObject *team_enter(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *object, *make_result, *named;
    uint64_t timeout;
    void *pointer;
    if (!PyArg_ParseTuple(args, "OO&OO", &object, to_time, &timeout, &make_result, &named))
        return NULL;
    const struct handle *sponsor = named == Py_None ? NULL : handle_of(named, PEER);
    struct handle *worker = named == Py_None || sponsor ? handle_of(object, WORKER) : NULL;
    struct op *op = worker ? op_new(worker, timeout, GIVES_TEAM, make_result) : NULL;
    if (!op || !op_begin(op, worker, 0, &pointer))
        return op_abandon(op);
    return op_posted(op, worker,
                     weft_team_enter(pointer, sponsor ? sponsor->pointer : NULL,
                                     (weft_team **)&op->flight->made, &op->flight->op));
}

/* The new world is the one that closes with the worker, and the old one a team like any other. */
static PyObject *team_rejoin(PyObject *Py_UNUSED(module), PyObject *object) {
    struct handle *old = handle_of(object, TEAM);
    if (!old)
        return NULL;
    struct handle *worker = old->worker;
    weft_team *world = old->pointer;
    weft_team *whole;
    PyThreadState *thread = handle_enter(worker);
    weft_status status = weft_rejoin(world, &whole);
    if (status == WEFT_OK)
        worker->world = whole;
    handle_leave(worker, thread);
    if (status != WEFT_OK)
        return none_or_raise(status);
    old->kind = TEAM;
    return handle_new(WORLD, whole, worker);
}

static PyObject *team_space(PyObject *Py_UNUSED(module), PyObject *object) {
    struct handle *team = handle_of(object, TEAM);
    if (!team)
        return NULL;
    uint32_t space;
    weft_status status = weft_team_space(team->pointer, &space);
    return status == WEFT_OK ? PyLong_FromUnsignedLong(space) : none_or_raise(status);
}

static PyObject *team_next_call(PyObject *Py_UNUSED(module), PyObject *object) {
    struct handle *team = handle_of(object, TEAM);
    return team ? PyLong_FromUnsignedLongLong(weft_team_next_call(team->pointer)) : NULL;
}

static PyObject *team_place(PyObject *Py_UNUSED(module), PyObject *object) {
    struct handle *team = handle_of(object, TEAM);
    return team ? Py_BuildValue("ii", weft_rank(team->pointer), weft_size(team->pointer)) : NULL;
}

static PyObject *team_peer(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *object;
    int rank;
    struct handle *team =
        PyArg_ParseTuple(args, "Oi", &object, &rank) ? handle_of(object, TEAM) : NULL;
    if (!team)
        return NULL;
    weft_peer *peer = weft_team_peer(team->pointer, rank);
    return peer ? handle_new(PEER, weft_peer_retain(peer), team->worker)
                : none_or_raise(WEFT_ERR_INVALID);
}

static PyObject *team_rank_of(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *first, *second;
    struct handle *team =
        PyArg_ParseTuple(args, "OO", &first, &second) ? handle_of(first, TEAM) : NULL;
    struct handle *peer = team ? handle_of(second, PEER) : NULL;
    return peer ? PyLong_FromLong(weft_team_rank_of(team->pointer, peer->pointer)) : NULL;
}

PyMethodDef team_functions[] = {
    {"collective", (PyCFunction)(void (*)(void))collective, METH_FASTCALL, NULL},
    {"team_fail", team_fail, METH_VARARGS, NULL},
    {"team_open", team_open, METH_VARARGS, NULL},
    {"team_select", team_select, METH_VARARGS, NULL},
    {"team_divide", team_divide, METH_VARARGS, NULL},
    {"team_grow", team_grow, METH_VARARGS, NULL},
    {"team_enter", team_enter, METH_VARARGS, NULL},
    {"team_rejoin", team_rejoin, METH_O, NULL},
    {"team_space", team_space, METH_O, NULL},
    {"team_next_call", team_next_call, METH_O, NULL},
    {"team_place", team_place, METH_O, NULL},
    {"team_peer", team_peer, METH_VARARGS, NULL},
    {"team_rank_of", team_rank_of, METH_VARARGS, NULL},
    {0}};
