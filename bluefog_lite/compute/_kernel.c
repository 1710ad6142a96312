/* Python's way into mix.h: checks the buffers, releases the GIL once, and shares out the work. */

#include <Python.h>
#include <pthread.h>

#include "mix.h"

#define KEEP_GIL_BELOW (256 << 10) /* bytes read; taking the GIL back can cost milliseconds */
#define BYTES_PER_THREAD (2 << 20)
#define MOST_THREADS 16

static struct instruction_set instruction_sets[3];
static int instruction_set_count;
static mix_function *chosen;

struct share {
    const struct mix *mix;
    size_t start, stop;
    pthread_t thread;
    int started;
};

static void *run_share(void *argument) {
    struct share *share = argument;
    chosen(share->mix, share->start, share->stop);
    return NULL;
}

static void run_on_threads(const struct mix *mix, size_t bytes, size_t threads) {
    struct share shares[MOST_THREADS];
    if (threads > bytes / BYTES_PER_THREAD) threads = bytes / BYTES_PER_THREAD;
    if (threads > MOST_THREADS) threads = MOST_THREADS;
    if (threads < 1) threads = 1;
    size_t each = bytes / threads / 4096 * 4096;
    for (size_t t = 0; t < threads; t++) {
        struct share *share = &shares[t];
        *share = (struct share){.mix = mix, .start = t * each};
        share->stop = t + 1 < threads ? (t + 1) * each : bytes;
        share->started = t > 0 && pthread_create(&share->thread, NULL, run_share, share) == 0;
    }
    for (size_t t = 0; t < threads; t++) {
        if (shares[t].started) pthread_join(shares[t].thread, NULL);
        else run_share(&shares[t]);
    }
}

static void run(const struct mix *mix, size_t bytes, int threads) {
    if (bytes * mix->count < KEEP_GIL_BELOW) {
        chosen(mix, 0, bytes);
        return;
    }
    Py_BEGIN_ALLOW_THREADS
    run_on_threads(mix, bytes, threads > 0 ? threads : 1);
    Py_END_ALLOW_THREADS
}

/* The caller's memoryviews keep their memory in place for the length of the call. */
static char *address_of(PyObject *object, int flags, Py_ssize_t *bytes) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(object, &buffer, flags) < 0) return NULL;
    char *address = buffer.buf;
    *bytes = buffer.len;
    PyBuffer_Release(&buffer);
    return address;
}

static PyObject *mix(PyObject *module, PyObject *args) {
    PyObject *out, *inputs, *weights;
    int dtype, threads, bypass_cache;
    double divisor;
    if (!PyArg_ParseTuple(args, "OO!O!diip", &out, &PyList_Type, &inputs, &PyTuple_Type, &weights,
                          &divisor, &dtype, &threads, &bypass_cache))
        return NULL;
    Py_ssize_t count = PyList_Size(inputs), bytes = 0;
    char *target = address_of(out, PyBUF_WRITABLE, &bytes);
    if (PyErr_Occurred()) return NULL;
    if (count < 1 || count != PyTuple_Size(weights))
        return PyErr_Format(PyExc_ValueError, "mix needs one weight for each input");
    if (dtype < 0 || dtype >= DTYPES || bytes % ITEM_SIZE[dtype])
        return PyErr_Format(PyExc_ValueError, "mix needs whole elements of a known type");

    double *factors = PyMem_Malloc(count * (sizeof(double) + sizeof(char *)));
    if (!factors) return PyErr_NoMemory();
    const char **addresses = (const char **)(factors + count);
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++) {
        Py_ssize_t length = bytes;
        factors[i] = PyFloat_AsDouble(PyTuple_GetItem(weights, i));
        addresses[i] = address_of(PyList_GetItem(inputs, i), PyBUF_SIMPLE, &length);
        if (length != bytes) PyErr_Format(PyExc_ValueError, "mix needs buffers of one length");
    }
    if (!PyErr_Occurred()) {
        struct mix job = {dtype, target, addresses, factors, count, divisor, bypass_cache};
        run(&job, bytes, threads);
    }
    PyMem_Free(factors);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *view(PyObject *module, PyObject *args) {
    unsigned long long address;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "Kn", &address, &bytes)) return NULL;
    return PyMemoryView_FromMemory((char *)(uintptr_t)address, bytes, PyBUF_WRITE);
}

static PyObject *list_instruction_sets(PyObject *module, PyObject *unused) {
    const struct instruction_set *sets = instruction_sets;
    const char *format[] = {"[s]", "[ss]", "[sss]"};
    return Py_BuildValue(format[instruction_set_count - 1], sets[0].name, sets[1].name, sets[2].name);
}

static PyObject *use(PyObject *module, PyObject *name) {
    for (int i = 0; i < instruction_set_count; i++) {
        if (PyUnicode_Check(name) && !PyUnicode_CompareWithASCIIString(name, instruction_sets[i].name)) {
            chosen = instruction_sets[i].mix;
            return Py_NewRef(Py_None);
        }
    }
    return PyErr_Format(PyExc_ValueError, "this processor cannot run %R", name);
}

static PyMethodDef methods[] = {
    {"mix", mix, METH_VARARGS, NULL},
    {"view", view, METH_VARARGS, NULL},
    {"instruction_sets", list_instruction_sets, METH_NOARGS, NULL},
    {"use", use, METH_O, NULL},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", NULL, -1, methods};

PyMODINIT_FUNC PyInit__kernel(void) {
    instruction_set_count = find_instruction_sets(instruction_sets);
    chosen = instruction_sets[instruction_set_count - 1].mix;
    PyObject *module = PyModule_Create(&definition);
    PyObject *capsule = module ? PyCapsule_New((void *)run, KERNEL_CAPSULE, NULL) : NULL;
    if (!capsule || PyModule_AddObjectRef(module, KERNEL_CAPSULE, capsule) < 0) Py_CLEAR(module);
    Py_XDECREF(capsule);
    return module;
}
