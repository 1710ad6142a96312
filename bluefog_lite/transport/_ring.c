/* The Python bindings for the shared-memory ring of ring.h. _ring.pyi documents each function. */

#include "ring.h"

static PyObject *push(PyObject *module, PyObject *args) {
    struct ring *ring;
    const char *head;
    Py_ssize_t head_length;
    Py_buffer body;
    int wakes = 1;
    if (!PyArg_ParseTuple(args, "O&y#y*|p", as_ring, &ring, &head, &head_length, &body, &wakes)) return NULL;
    long outcome = 0;
    if (has_room(ring, head_length + body.len)) {
        push_frame(ring, head, head_length, body.buf, body.len);
        outcome = 1 + (wakes && must_wake_reader(ring));
    }
    PyBuffer_Release(&body);
    return PyLong_FromLong(outcome);
}

static PyObject *pop(PyObject *module, PyObject *object) {
    struct ring *ring;
    uint64_t length, next;
    if (!as_ring(object, &ring)) return NULL;
    if (!has_frame(ring)) Py_RETURN_NONE;
    char *frame = frame_at(ring, ring->read, &length, &next);
    PyObject *copy = frame ? PyBytes_FromStringAndSize(frame, length) : NULL;
    if (copy) consume_frames(ring, next);
    return copy;
}

static PyObject *spin(PyObject *module, PyObject *args) {
    PyObject *objects;
    double seconds;
    if (!PyArg_ParseTuple(args, "O!d", &PyTuple_Type, &objects, &seconds)) return NULL;
    Py_ssize_t count = PyTuple_Size(objects);
    struct ring **rings = PyMem_Malloc(count * sizeof *rings);
    if (!rings) return PyErr_NoMemory();
    Py_ssize_t i = 0;
    while (i < count && as_ring(PyTuple_GetItem(objects, i), &rings[i])) i++;
    PyObject *found = i == count ? PyBool_FromLong(wait_for_frame(rings, count, seconds)) : NULL;
    PyMem_Free(rings);
    return found;
}

static PyObject *set_asleep(PyObject *module, PyObject *args) {
    struct ring *ring;
    int asleep;
    if (!PyArg_ParseTuple(args, "O&p", as_ring, &ring, &asleep)) return NULL;
    ring->reader_asleep = asleep;
    return PyBool_FromLong(has_frame(ring));
}

static PyMethodDef methods[] = {
    {"push", push, METH_VARARGS, NULL},
    {"pop", pop, METH_O, NULL},
    {"spin", spin, METH_VARARGS, NULL},
    {"set_asleep", set_asleep, METH_VARARGS, NULL},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_ring", NULL, -1, methods};

PyMODINIT_FUNC PyInit__ring(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntConstant(module, "SIZE", sizeof(struct ring)) < 0) Py_CLEAR(module);
    return module;
}
