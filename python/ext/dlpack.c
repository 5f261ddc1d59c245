/* Views of DLPack tensors. The capsule is kept unconsumed, so its own destructor frees the tensor.
 * The structs restate DLPack's ABI, which spares the build a package. */
#include "core.h"

struct tensor {
    char *data;
    int32_t device_type, device_index;
    int32_t dimensions;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
};

struct versioned_tensor {
    uint32_t major, minor;
    void *manager, *deleter;
    uint64_t flags;
    struct tensor tensor;
};

enum { FLAG_READ_ONLY = 1, FLAG_COPIED = 2 };
enum { LEGACY_STREAM = 1 }; /* in DLPack, and as CUDA's handle */
enum { DEVICE_CPU = 1, DEVICE_CUDA = 2, DEVICE_CUDA_HOST = 3, DEVICE_CUDA_MANAGED = 13 };

static weft_type type_of(const struct tensor *tensor) {
    static const weft_type ranges[][2] = {[0] = {WEFT_I8, WEFT_I128},
                                          [1] = {WEFT_U8, WEFT_U128},
                                          [2] = {WEFT_F16, WEFT_F64},
                                          [4] = {WEFT_BF16, WEFT_BF16},
                                          [5] = {WEFT_COMPLEX_F32, WEFT_COMPLEX_F64},
                                          [6] = {WEFT_BOOL, WEFT_BOOL}};
    if (tensor->code >= COUNT_OF(ranges) || tensor->lanes != 1)
        return 0;
    return type_of_size(ranges[tensor->code][0], ranges[tensor->code][1], tensor->bits / 8);
}

/* `stream` is NULL until the tensor is known to be on a device. */
static PyObject *ask_for_capsule(PyObject *object, PyObject *stream) {
    PyObject *method = PyObject_GetAttrString(object, "__dlpack__");
    if (!method) {
        PyErr_Clear();
        return PyErr_Format(PyExc_TypeError,
                            "%R is neither a buffer nor a DLPack tensor; for other objects use a "
                            "call whose name ends in _object",
                            (PyObject *)Py_TYPE(object));
    }
    PyObject *none = PyTuple_New(0);
    PyObject *keywords = Py_BuildValue("{s(ii)}", "max_version", 1, 0);
    bool ready = none && keywords && (!stream || !PyDict_SetItemString(keywords, "stream", stream));
    PyObject *capsule = ready ? PyObject_Call(method, none, keywords) : NULL;
    if (ready && !capsule && PyErr_ExceptionMatches(PyExc_TypeError)) {
        PyErr_Clear();
        if (PyDict_DelItemString(keywords, "max_version") == 0)
            capsule = PyObject_Call(method, none, keywords);
    }
    Py_XDECREF(keywords);
    Py_XDECREF(none);
    Py_DECREF(method);
    return capsule;
}

static const struct tensor *tensor_of(struct view *view) {
    if (!PyCapsule_IsValid(view->owner, "dltensor_versioned"))
        return PyCapsule_GetPointer(view->owner, "dltensor");
    struct versioned_tensor *versioned = PyCapsule_GetPointer(view->owner, "dltensor_versioned");
    if (versioned->major != 1) {
        PyErr_Format(PyExc_BufferError, "the tensor is of DLPack %u, not 1", versioned->major);
        return NULL;
    }
    view->read_only = versioned->flags & (FLAG_READ_ONLY | FLAG_COPIED);
    return &versioned->tensor;
}

/* Asks again, so that the producer puts its pending work before what we do on the stream. That is
 * the one of a weft.OnStream, where -1 stands for none, or else the default one. */
static const struct tensor *tensor_on_stream(struct view *view, PyObject *object, void **stream) {
    PyObject *number = PyObject_HasAttrString(object, "_weft_stream")
                           ? PyObject_GetAttrString(object, "_weft_stream")
                           : PyLong_FromLong(LEGACY_STREAM);
    long long value = number ? PyLong_AsLongLong(number) : -1;
    *stream = value == -1 ? NULL : (void *)value;
    PyObject *first = view->owner;
    view->owner = PyErr_Occurred() ? NULL : ask_for_capsule(object, number);
    Py_DECREF(first);
    Py_XDECREF(number);
    return view->owner ? tensor_of(view) : NULL;
}

/* Weft gets the stream only if a weft.OnStream asks to hold it. */
static bool synchronize_unless_held(PyObject *object, int device, void **stream) {
    PyObject *hold = PyObject_HasAttrString(object, "_weft_hold")
                         ? PyObject_GetAttrString(object, "_weft_hold")
                         : Py_NewRef(Py_False);
    int held = hold ? PyObject_IsTrue(hold) : -1;
    Py_XDECREF(hold);
    if (held || !*stream)
        return held >= 0;
    bool synchronized = cuda_synchronize(device, *stream);
    *stream = NULL;
    return synchronized;
}

bool view_from_dlpack(struct view *view, PyObject *object) {
    view->owner = ask_for_capsule(object, NULL);
    const struct tensor *tensor = view->owner ? tensor_of(view) : NULL;
    if (!tensor)
        return false;
    int device = tensor->device_type;
    bool cuda = device == DEVICE_CUDA || device == DEVICE_CUDA_MANAGED;
    void *stream = NULL;
    if (cuda && (!(tensor = tensor_on_stream(view, object, &stream)) ||
                 !synchronize_unless_held(object, tensor->device_index, &stream)))
        return false;
    int bits = tensor->bits * tensor->lanes;
    if ((!cuda && device != DEVICE_CPU && device != DEVICE_CUDA_HOST) || !bits || bits % 8) {
        PyErr_Format(PyExc_BufferError,
                     "the tensor has elements of %d bits on a DLPack device of type %d; give whole "
                     "bytes in host or CUDA memory",
                     bits, device);
        return false;
    }
    view->type = type_of(tensor);
    view->item_size = (uint64_t)bits / 8;
    view->buffer = (weft_buffer){.base = tensor->data + tensor->byte_offset,
                                 .length = view->item_size,
                                 .memory = cuda ? WEFT_MEMORY_CUDA : WEFT_MEMORY_HOST,
                                 .stream = stream};
    for (int at = 0; at < tensor->dimensions; at++)
        view->buffer.length *= (uint64_t)tensor->shape[at];
    return view_lay_out(view, tensor->dimensions, tensor->shape, tensor->strides, bits / 8);
}
