/* Tagged messages. */
#include "core.h"

static int to_space(PyObject *object, void *space) {
    uint64_t number;
    if (!to_u64(object, &number))
        return 0;
    *(uint32_t *)space = (uint32_t)number;
    if (number > UINT32_MAX)
        PyErr_Format(PyExc_ValueError, "the space is %R; give one from 0 to 2**32 - 1", object);
    return number <= UINT32_MAX;
}

/* send(peer, data, tag, space, flags, timeout) */
static PyObject *send_message(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *object, *data;
    weft_send_args send = {.size = sizeof send};
    uint64_t timeout;
    void *pointer;
    if (!PyArg_ParseTuple(args, "OOO&O&O&O&", &object, &data, to_u64, &send.tag, to_space,
                          &send.space, to_u64, &send.flags, to_time, &timeout))
        return NULL;
    struct handle *peer = handle_of(object, PEER);
    struct op *op = peer ? op_new(peer, timeout, GIVES_RESULT, Py_None) : NULL;
    if (!op || !view_open(&op->flight->in, data, VIEW_LIST) ||
        !op_begin(op, peer, op->flight->in.buffer.length, &pointer))
        return op_abandon(op);
    send.buffer = op->flight->in.buffer;
    return op_posted(op, peer, weft_send_with(pointer, &send, &op->flight->op));
}

/* A receive is posted on its source, or else on its worker. */
static struct handle *source_of(PyObject *object) {
    bool peer = Py_TYPE(object) == handle_type && ((struct handle *)object)->kind == PEER;
    return handle_of(object, peer ? PEER : WORKER);
}

/* recv(peer or worker, data, tag, ignore, space, timeout, make_result) */
static PyObject *receive(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *object, *data, *make_result;
    weft_recv_args recv = {.size = sizeof recv};
    uint64_t timeout;
    void *pointer;
    if (!PyArg_ParseTuple(args, "OOO&O&O&O&O", &object, &data, to_u64, &recv.tag, to_u64,
                          &recv.ignore, to_space, &recv.space, to_time, &timeout, &make_result))
        return NULL;
    struct handle *on = source_of(object);
    struct op *op = on ? op_new(on, timeout, GIVES_ENVELOPE, make_result) : NULL;
    if (!op || !view_open(&op->flight->out, data, VIEW_WRITE | VIEW_LIST))
        return op_abandon(op);
    weft_worker *worker = on->worker->pointer;
    if (!op_begin(op, on, op->flight->out.buffer.length, &pointer))
        return op_abandon(op);
    recv.buffer = op->flight->out.buffer;
    recv.source = on->kind == PEER ? pointer : NULL;
    op->flight->any_source = !recv.source;
    return op_posted(op, on, weft_recv_with(worker, &recv, &op->flight->op));
}

/* probe(peer or worker, tag, ignore, space): source, tag and length, or None. */
static PyObject *probe(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *object;
    weft_recv_args recv = {.size = sizeof recv};
    if (!PyArg_ParseTuple(args, "OO&O&O&", &object, to_u64, &recv.tag, to_u64, &recv.ignore,
                          to_space, &recv.space))
        return NULL;
    struct handle *on = source_of(object);
    if (!on)
        return NULL;
    recv.source = on->kind == PEER ? on->pointer : NULL;
    weft_envelope found;
    weft_status status = weft_probe(on->worker->pointer, &recv, &found, NULL);
    if (status != WEFT_OK)
        return none_or_raise(status == WEFT_AGAIN ? WEFT_OK : status);
    return Py_BuildValue("NKK", handle_new(PEER, weft_peer_retain(found.source), on->worker),
                         (unsigned long long)found.tag, (unsigned long long)found.length);
}

PyMethodDef message_functions[] = {{"send", send_message, METH_VARARGS, NULL},
                                   {"recv", receive, METH_VARARGS, NULL},
                                   {"probe", probe, METH_VARARGS, NULL},
                                   {0}};
