/* The Python bindings for the loops of rotate.h, which run without the GIL. */

#include "../instruction_sets.h"
#include "rotate.h"

DEFINE_ROTATIONS(portable, )
#if defined(__x86_64__)
DEFINE_ROTATIONS(avx2, __attribute__((target("avx2"))))
DEFINE_ROTATIONS(avx512, __attribute__((target("avx512f,avx512bw"))))
#endif

typedef void (*const loop)(const struct rotation *);

static PyObject *run(loop *versions, PyObject *bytes) {
    struct rotation job;
    if (PyBytes_Size(bytes) != sizeof job) return PyErr_Format(PyExc_ValueError, "this is no job");
    memcpy(&job, PyBytes_AsString(bytes), sizeof job);
    Py_BEGIN_ALLOW_THREADS
    versions[set_in_use](&job);
    Py_END_ALLOW_THREADS
    return Py_NewRef(Py_None);
}

#define BINDING(name) \
    static PyObject *run_##name(PyObject *module, PyObject *job) { return run((loop[])VERSIONS_OF(name), job); }

BINDING(encode)
BINDING(average)
BINDING(decode)

static PyMethodDef methods[] = {
    {"encode", run_encode, METH_O, NULL},
    {"average", run_average, METH_O, NULL},
    {"decode", run_decode, METH_O, NULL},
    {"instruction_sets", list_instruction_sets, METH_NOARGS, NULL},
    {"use", use, METH_O, NULL},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_rotate", NULL, -1, methods};

PyMODINIT_FUNC PyInit__rotate(void) {
    find_instruction_sets();
    return PyModule_Create(&definition);
}
