/* From a Python object to a weft_buffer, with no copy: a buffer, a DLPack tensor, a raw address,
 * or a list of such. The data is the elements in C order, wherever they lie. */
#include "core.h"

PyObject *raw_type;

static const uint8_t type_sizes[] = {
    [WEFT_I8] = 1,
    [WEFT_I16] = 2,
    [WEFT_I32] = 4,
    [WEFT_I64] = 8,
    [WEFT_I128] = 16,
    [WEFT_U8] = 1,
    [WEFT_U16] = 2,
    [WEFT_U32] = 4,
    [WEFT_U64] = 8,
    [WEFT_U128] = 16,
    [WEFT_BOOL] = 1,
    [WEFT_F16] = 2,
    [WEFT_BF16] = 2,
    [WEFT_F32] = 4,
    [WEFT_F64] = 8,
    [WEFT_LONG_DOUBLE] = sizeof(long double),
    [WEFT_COMPLEX_F32] = 8,
    [WEFT_COMPLEX_F64] = 16,
    [WEFT_COMPLEX_LONG_DOUBLE] = 2 * sizeof(long double),
};

weft_type type_of_size(weft_type first, weft_type last, uint64_t size) {
    for (weft_type type = first; type <= last; type++)
        if (type_sizes[type] == size)
            return type;
    return 0;
}

/* The format is that of the module `struct`. Both of Weft's processors are little-endian. */
static weft_type type_of_format(const char *format, uint64_t size) {
    if (*format && strchr("@=<^", *format))
        format++;
    if (*format == 'Z')
        return type_of_size(WEFT_COMPLEX_F32, WEFT_COMPLEX_LONG_DOUBLE, size);
    if (!format[0] || format[1])
        return 0;
    if (strchr("efdg", *format))
        return type_of_size(WEFT_F16, WEFT_LONG_DOUBLE, size);
    if (strchr("bhilqn", *format))
        return type_of_size(WEFT_I8, WEFT_I128, size);
    if (strchr("BHILQN", *format))
        return type_of_size(WEFT_U8, WEFT_U128, size);
    return *format == '?' ? WEFT_BOOL : 0;
}

static bool holds_objects(const char *format) {
    for (bool in_name = false; *format; format++) {
        in_name ^= *format == ':';
        if (*format == 'O' && !in_name)
            return true;
    }
    return false;
}

/* ---- Strides ---- */

bool view_lay_out(struct view *view, int dimensions, const int64_t *shape, const int64_t *strides,
                  int64_t unit) {
    weft_dimension *kept = view->dimensions;
    size_t count = 0;
    for (int at = 0; strides && view->buffer.length && at < dimensions; at++) {
        if (shape[at] == 1)
            continue;
        weft_dimension next = {(uint64_t)shape[at], strides[at] * unit};
        if (count && kept[count - 1].stride == next.stride * shape[at])
            next.count *= kept[--count].count;
        if (count == VIEW_DIMENSIONS) {
            PyErr_SetString(PyExc_ValueError, "the array has too many strides; make it contiguous");
            return false;
        }
        kept[count++] = next;
    }
    uint64_t block = view->item_size;
    if (count && kept[count - 1].stride == (int64_t)block)
        block *= kept[--count].count;
    if (!count)
        return true;
    view->layout = (weft_layout){.size = sizeof(weft_layout),
                                 .kind = WEFT_LAYOUT_NESTED,
                                 .block = block,
                                 .dimensions = kept,
                                 .dimension_count = count};
    view->buffer.layout = &view->layout;
    return true;
}

bool view_stage(struct view *view, bool apart, void **address) {
    *address = view->buffer.base;
    if (!view->buffer.layout && !apart)
        return true;
    if (view->buffer.memory == WEFT_MEMORY_CUDA)
        return PyErr_Format(PyExc_ValueError,
                            "this call takes only contiguous CUDA tensors that do not overlap");
    *address = view->packed = malloc(view->buffer.length);
    return view->packed || PyErr_NoMemory();
}

/* Neither copy can fail: the view is of host memory, and we made its layout. */
void view_pack(const struct view *view) {
    weft_buffer buffer = {view->buffer.base, view->buffer.length, view->buffer.layout,
                          WEFT_MEMORY_HOST, NULL};
    if (view->packed && weft_pack(&buffer, 0, view->packed, buffer.length) != WEFT_OK)
        Py_UNREACHABLE();
}

void view_unpack(struct view *view) {
    if (!view->packed || view->read_only)
        return;
    PyThreadState *thread = view->buffer.length >= LONG_COPY ? PyEval_SaveThread() : NULL;
    weft_buffer buffer = {view->buffer.base, view->buffer.length, view->buffer.layout,
                          WEFT_MEMORY_HOST, NULL};
    if (weft_unpack(&buffer, 0, view->packed, buffer.length) != WEFT_OK)
        Py_UNREACHABLE();
    if (thread)
        PyEval_RestoreThread(thread);
}

/* ---- Sources ---- */

/* NumPy has no format for dates, nor for the types that other packages add. Their bytes serve,
 * unless they are pointers. */
static bool export_bytes(Py_buffer *export, PyObject *object) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject *dtype = PyObject_GetAttrString(object, "dtype");
    PyObject *pointers = dtype ? PyObject_GetAttrString(dtype, "hasobject") : NULL;
    bool exported = pointers == Py_False && PyObject_GetBuffer(object, export, PyBUF_STRIDES) == 0;
    Py_XDECREF(pointers);
    Py_XDECREF(dtype);
    PyErr_Restore(type, error, traceback);
    if (exported)
        PyErr_Clear();
    return exported;
}

static bool from_buffer(struct view *view, PyObject *object) {
    Py_buffer *export = &view->export;
    bool typed = PyObject_GetBuffer(object, export, PyBUF_RECORDS_RO) == 0;
    if (!typed && !export_bytes(export, object))
        return false;
    const char *format = !typed ? "" : export->format ? export->format : "B";
    view->item_size = export->itemsize > 0 ? (uint64_t) export->itemsize : 1;
    view->type = type_of_format(format, view->item_size);
    if (!view->type && holds_objects(format)) {
        PyErr_SetString(PyExc_TypeError, "the array holds Python objects; use a call whose name "
                                         "ends in _object, which pickles them");
        return false;
    }
    view->read_only = export->readonly;
    view->buffer.base = export->buf;
    view->buffer.length = (uint64_t) export->len;
    _Static_assert(sizeof(Py_ssize_t) == sizeof(int64_t), "shapes are read as they are");
    return view_lay_out(view, export->ndim, export->shape, export->strides, 1);
}

static bool from_raw(struct view *view, PyObject *object) {
    uint64_t address, count, stream;
    int type, memory;
    if (PyTuple_Size(object) != 6 || !to_u64(PyTuple_GetItem(object, 0), &address) ||
        !to_u64(PyTuple_GetItem(object, 1), &count) || !to_int(PyTuple_GetItem(object, 2), &type) ||
        !to_int(PyTuple_GetItem(object, 4), &memory) ||
        !to_u64(PyTuple_GetItem(object, 5), &stream) || type < 1 ||
        type >= (int)COUNT_OF(type_sizes)) {
        PyErr_SetString(PyExc_TypeError, "Raw takes address, count, type, owner, memory, stream");
        return false;
    }
    view->owner = Py_NewRef(object);
    view->type = type;
    view->item_size = type_sizes[type];
    view->buffer = (weft_buffer){.base = (void *)address,
                                 .length = count * view->item_size,
                                 .memory = memory,
                                 .stream = (void *)stream};
    return true;
}

static bool from_list(struct view *view, PyObject *list, int needs) {
    view->owner = PyList_AsTuple(list);
    if (!view->owner)
        return false;
    size_t count = (size_t)PyTuple_Size(view->owner);
    view->parts = calloc(count + 1, sizeof(struct view) + sizeof(weft_iovec));
    if (!view->parts)
        return PyErr_NoMemory();
    weft_iovec *pieces = (weft_iovec *)(view->parts + count);
    view->layout = (weft_layout){.size = sizeof(weft_layout),
                                 .kind = WEFT_LAYOUT_IOVEC,
                                 .pieces = pieces,
                                 .piece_count = count};
    view->buffer.layout = &view->layout;
    for (size_t at = 0; at < count; at++) {
        struct view *part = &view->parts[at];
        if (!view_open(part, PyTuple_GetItem(view->owner, (Py_ssize_t)at),
                       (needs & VIEW_WRITE) | VIEW_CONTIGUOUS))
            return false;
        pieces[at] = (weft_iovec){part->buffer.base, part->buffer.length};
        view->buffer.length += part->buffer.length;
        if (part->buffer.memory == WEFT_MEMORY_CUDA)
            view->buffer.memory = WEFT_MEMORY_CUDA;
        if (at && (part->buffer.stream != view->buffer.stream ||
                   part->buffer.memory != part[-1].buffer.memory))
            return PyErr_Format(
                PyExc_ValueError,
                "the buffers of a list must have one kind of memory and one stream");
        view->buffer.stream = part->buffer.stream;
    }
    return true;
}

void view_clear(struct view *view) {
    view->export.obj = view->owner = NULL;
    view->buffer = (weft_buffer){.memory = WEFT_MEMORY_HOST};
    view->type = 0;
    view->item_size = 1;
    view->read_only = false;
    view->packed = NULL;
    view->parts = NULL;
}

bool view_open(struct view *view, PyObject *object, int needs) {
    if (!((PyObject *)Py_TYPE(object) == raw_type       ? from_raw(view, object)
          : PyObject_CheckBuffer(object)                ? from_buffer(view, object)
          : (needs & VIEW_LIST) && PyList_Check(object) ? from_list(view, object, needs)
                                                        : view_from_dlpack(view, object)))
        return false;
    const char *fault = NULL;
    if ((needs & VIEW_WRITE) && view->read_only)
        fault = "this call writes to its buffer, which is read-only; give a writable one";
    if ((needs & VIEW_CONTIGUOUS) && view->buffer.layout)
        fault = "this buffer has gaps or is not in C order; give a contiguous one";
    if (fault)
        PyErr_SetString(PyExc_ValueError, fault);
    return !fault;
}

void view_close(struct view *view) {
    if (view->parts) {
        for (size_t at = 0; at < view->layout.piece_count; at++)
            view_close(&view->parts[at]);
        free(view->parts);
    }
    if (view->export.obj)
        PyBuffer_Release(&view->export);
    Py_XDECREF(view->owner);
    free(view->packed);
}
