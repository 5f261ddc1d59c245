/* The module, its constants, and what all its functions share. */
#include "core.h"

#include <pthread.h>

PyObject *raise_status(weft_status status, const char *error_string) {
    PyObject *text =
        PyUnicode_DecodeUTF8(error_string, (Py_ssize_t)strlen(error_string), "replace");
    PyObject *errors = text ? PyImport_ImportModule("weft._errors") : NULL;
    PyObject *error = errors ? PyObject_CallMethod(errors, "of_status", "iO", status, text) : NULL;
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    Py_XDECREF(errors);
    Py_XDECREF(text);
    return NULL;
}

PyObject *none_or_raise(weft_status status) {
    return status == WEFT_OK ? Py_NewRef(Py_None) : raise_status(status, weft_last_error());
}

int to_u64(PyObject *object, void *u64) {
    PyObject *number = PyNumber_Index(object);
    if (!number)
        return 0;
    *(uint64_t *)u64 = PyLong_AsUnsignedLongLong(number);
    Py_DECREF(number);
    if (*(uint64_t *)u64 != UINT64_MAX || !PyErr_Occurred())
        return 1;
    PyErr_Clear();
    PyErr_Format(PyExc_ValueError, "%R is not a number from 0 to 2**64 - 1", object);
    return 0;
}

int to_int(PyObject *object, void *integer) {
    long number = PyLong_AsLong(object);
    if (number == -1 && PyErr_Occurred())
        return 0;
    *(int *)integer = (int)number;
    if (number != (int)number)
        PyErr_Format(PyExc_ValueError, "%R does not fit in 32 bits", object);
    return number == (int)number;
}

int to_time(PyObject *object, void *nanoseconds) {
    *(uint64_t *)nanoseconds = 0;
    if (object == Py_None)
        return 1;
    double seconds = PyFloat_AsDouble(object);
    if (!(seconds >= 0)) {
        if (!PyErr_Occurred())
            PyErr_Format(PyExc_ValueError, "the timeout is %R; give seconds, or None", object);
        return 0;
    }
    if (seconds < 1e9)
        *(uint64_t *)nanoseconds = seconds < 1e-9 ? 1 : (uint64_t)(seconds * 1e9);
    return 1;
}

#define CONSTANT(name)                                                                             \
    { #name, WEFT_##name }

static const struct {
    const char *name;
    long value;
} constants[] = {
    CONSTANT(LOCKED),      CONSTANT(PROGRESS_THREAD),
    CONSTANT(DELIVERED),   CONSTANT(MATCHED),
    CONSTANT(CHOSEN_KEY),  CONSTANT(DENY_READ),
    CONSTANT(DENY_WRITE),  CONSTANT(KEYLESS),
    CONSTANT(BARRIER),     CONSTANT(FAN_IN),
    CONSTANT(FAN_OUT),     CONSTANT(BROADCAST),
    CONSTANT(REDUCE),      CONSTANT(ALLREDUCE),
    CONSTANT(GATHER),      CONSTANT(SCATTER),
    CONSTANT(ALLGATHER),   CONSTANT(ALLTOALL),
    CONSTANT(SCAN),        CONSTANT(REDUCE_SCATTER),
    CONSTANT(I8),          CONSTANT(I16),
    CONSTANT(I32),         CONSTANT(I64),
    CONSTANT(U8),          CONSTANT(U16),
    CONSTANT(U32),         CONSTANT(U64),
    CONSTANT(BOOL),        CONSTANT(F16),
    CONSTANT(BF16),        CONSTANT(F32),
    CONSTANT(F64),         CONSTANT(COMPLEX_F32),
    CONSTANT(COMPLEX_F64), CONSTANT(MEMORY_HOST),
    CONSTANT(MEMORY_CUDA),
};

static bool fill(PyObject *module) {
    PyMethodDef *tables[] = {worker_functions, message_functions, team_functions,
                             rma_functions,    listen_functions,  op_functions};
    for (size_t i = 0; i < COUNT_OF(tables); i++)
        if (PyModule_AddFunctions(module, tables[i]) < 0)
            return false;
    for (size_t i = 0; i < COUNT_OF(constants); i++)
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value) < 0)
            return false;
    handle_type = (PyTypeObject *)PyType_FromSpec(&handle_spec);
    op_type = handle_type ? (PyTypeObject *)PyType_FromSpec(&op_spec) : NULL;
    raw_type = op_type
                   ? PyObject_CallFunction((PyObject *)&PyType_Type, "s(O){s()ss}", "Raw",
                                           &PyTuple_Type, "__slots__", "__module__", "weft._core")
                   : NULL;
    return raw_type && PyModule_AddType(module, handle_type) == 0 &&
           PyModule_AddType(module, op_type) == 0 &&
           PyModule_AddObjectRef(module, "Raw", raw_type) == 0 &&
           PyModule_AddStringConstant(module, "VERSION", weft_version()) == 0;
}

PyMODINIT_FUNC PyInit__core(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "weft._core", .m_size = -1};
    if (pthread_atfork(NULL, NULL, handles_after_fork))
        return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&definition);
    if (module && !fill(module))
        Py_CLEAR(module);
    return module;
}
