/* The Python bindings for the mixing kernel of mix.h. They check the arguments, release the GIL
 * and split the work among threads. _kernel.pyi documents each function. */

#include "instruction_sets.h"
#include "drift.h"
#include "mix.h"

#include <pthread.h>

#define KEEP_GIL_BELOW (256 << 10) /* Input bytes. Retaking the GIL can cost milliseconds. */
#define BYTES_PER_THREAD (2 << 20)
#define MAX_THREADS 16

static mix_function *const mix_range[] = VERSIONS_OF(mix);

/* The range of bytes that one thread works on. */
struct slice {
    const struct mix *mix;
    size_t start, stop;
    pthread_t thread;
    int started;
};

static void *run_slice(void *argument) {
    struct slice *slice = argument;
    mix_range[set_in_use](slice->mix, slice->start, slice->stop);
    return NULL;
}

/* Splits a job among threads. The caller runs the first slice, and any that gets no thread. */
static void run_on_threads(const struct mix *mix, size_t bytes, size_t threads) {
    struct slice slices[MAX_THREADS];
    if (threads > bytes / BYTES_PER_THREAD) threads = bytes / BYTES_PER_THREAD;
    if (threads > MAX_THREADS) threads = MAX_THREADS;
    if (threads < 1) threads = 1;
    size_t slice_bytes = bytes / threads / 4096 * 4096;
    for (size_t t = 0; t < threads; t++) {
        struct slice *slice = &slices[t];
        *slice = (struct slice){.mix = mix, .start = t * slice_bytes};
        slice->stop = t + 1 < threads ? (t + 1) * slice_bytes : bytes;
        slice->started = t > 0 && pthread_create(&slice->thread, NULL, run_slice, slice) == 0;
    }
    for (size_t t = 0; t < threads; t++) {
        if (slices[t].started) pthread_join(slices[t].thread, NULL);
        else run_slice(&slices[t]);
    }
}

static void run(const struct mix *mix, size_t bytes, int threads) {
    if (bytes * mix->count < KEEP_GIL_BELOW) {
        mix_range[set_in_use](mix, 0, bytes);
        return;
    }
    Py_BEGIN_ALLOW_THREADS
    run_on_threads(mix, bytes, threads > 0 ? threads : 1);
    Py_END_ALLOW_THREADS
}

/* Returns a buffer's address and sets its size. The caller's reference keeps the memory valid. */
static char *address_of(PyObject *object, int flags, Py_ssize_t *bytes) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(object, &buffer, flags) < 0) return NULL;
    char *address = buffer.buf;
    *bytes = buffer.len;
    PyBuffer_Release(&buffer);
    return address;
}

/* Fills in a job's inputs and weights, or returns 0 with an exception. A negative `*bytes` is set
 * to the inputs' size. The arrays get spare room for `scatter_add`, and `free_job` frees them. */
static int read_inputs(struct mix *job, PyObject *inputs, PyObject *weights, Py_ssize_t *bytes) {
    Py_ssize_t count = job->count = PyList_Size(inputs);
    double *factors = PyMem_Malloc((count + 1) * (sizeof(double) + 2 * sizeof(char *)));
    if (!(job->weights = factors)) return PyErr_NoMemory(), 0;
    job->inputs = (const char **)(factors + count + 1);
    if (count < 1 || count != PyTuple_Size(weights))
        PyErr_Format(PyExc_ValueError, "mix needs one weight for each input");
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++) {
        Py_ssize_t length = *bytes;
        factors[i] = PyFloat_AsDouble(PyTuple_GetItem(weights, i));
        job->inputs[i] = address_of(PyList_GetItem(inputs, i), PyBUF_SIMPLE, &length);
        if (*bytes < 0) *bytes = length;
        if (length != *bytes) PyErr_Format(PyExc_ValueError, "mix needs buffers of one length");
    }
    if (!PyErr_Occurred() && (job->dtype >= DTYPES || *bytes % ITEM_SIZE[job->dtype]))
        PyErr_Format(PyExc_ValueError, "mix needs whole elements of a known type");
    return !PyErr_Occurred();
}

/* Frees the arrays of a job, and returns None, or NULL if an exception is set. */
static PyObject *free_job(struct mix *job) {
    PyMem_Free((void *)job->weights);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *mix(PyObject *module, PyObject *args) {
    PyObject *out, *inputs, *weights;
    struct mix job = {0};
    int threads;
    Py_ssize_t bytes = 0;
    if (!PyArg_ParseTuple(args, "OO!O!dIip", &out, &PyList_Type, &inputs, &PyTuple_Type, &weights,
                          &job.divisor, &job.dtype, &threads, &job.bypass_cache))
        return NULL;
    job.out = address_of(out, PyBUF_WRITABLE, &bytes);
    if (!PyErr_Occurred() && read_inputs(&job, inputs, weights, &bytes)) run(&job, bytes, threads);
    return free_job(&job);
}

/* One tensor of many: its address, its offset in the flat buffer, and its size. */
struct part {
    uint64_t address, start, bytes;
};

static const struct part *read_parts(PyObject *table, Py_ssize_t flat_bytes, size_t *count) {
    Py_ssize_t bytes = 0;
    const struct part *parts = (const struct part *)address_of(table, PyBUF_SIMPLE, &bytes);
    *count = bytes / sizeof *parts;
    for (size_t i = 0; i < *count && !PyErr_Occurred(); i++)
        if (parts[i].start + parts[i].bytes > (uint64_t)flat_bytes)
            PyErr_Format(PyExc_ValueError, "a part lies outside the flat buffer");
    return PyErr_Occurred() ? NULL : parts;
}

static const uint64_t EXPONENTS[DTYPES] = {
    [FLOAT32] = 0x7f8000007f800000,
    [FLOAT64] = 0x7ff0000000000000,
    [BFLOAT16] = 0x7f807f807f807f80,
    [FLOAT16] = 0x7c007c007c007c00,
};

static PyObject *gather(PyObject *module, PyObject *args) {
    PyObject *table, *out;
    unsigned dtype;
    int threads, bypass_cache, found_nonfinite = 0;
    Py_ssize_t bytes = PY_SSIZE_T_MAX;
    size_t count;
    if (!PyArg_ParseTuple(args, "OOIip", &table, &out, &dtype, &threads, &bypass_cache)) return NULL;
    if (dtype >= DTYPES) return PyErr_Format(PyExc_ValueError, "gather needs a known type");
    char *flat = out == Py_None ? NULL : address_of(out, PyBUF_WRITABLE, &bytes);
    const struct part *parts = PyErr_Occurred() ? NULL : read_parts(table, bytes, &count);
    if (!parts) return NULL;
    Py_BEGIN_ALLOW_THREADS
    for (size_t i = 0; i < count; i++) {
        const char *from = (const char *)(uintptr_t)parts[i].address;
        struct mix job = {BYTES, flat ? flat + parts[i].start : NULL, &from, &(double){1}, 1, 1,
                          bypass_cache, EXPONENTS[dtype], &found_nonfinite};
        run_on_threads(&job, parts[i].bytes, threads);
    }
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(!found_nonfinite);
}

static PyObject *scatter(PyObject *module, PyObject *args) {
    PyObject *table, *input;
    int threads;
    Py_ssize_t bytes = 0;
    size_t count;
    if (!PyArg_ParseTuple(args, "OOi", &table, &input, &threads)) return NULL;
    const char *flat = address_of(input, PyBUF_SIMPLE, &bytes);
    const struct part *parts = PyErr_Occurred() ? NULL : read_parts(table, bytes, &count);
    if (!parts) return NULL;
    Py_BEGIN_ALLOW_THREADS
    for (size_t i = 0; i < count; i++) {
        const char *from = flat + parts[i].start;
        struct mix job = {BYTES, (char *)(uintptr_t)parts[i].address, &from, &(double){1}, 1, 1};
        run_on_threads(&job, parts[i].bytes, threads);
    }
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *scatter_add(PyObject *module, PyObject *args) {
    PyObject *table, *inputs, *weights;
    struct mix flat = {.divisor = 1, .drops_nonfinite = 1};
    int threads;
    Py_ssize_t bytes = -1;
    size_t count;
    if (!PyArg_ParseTuple(args, "OO!O!Ii", &table, &PyList_Type, &inputs, &PyTuple_Type, &weights,
                          &flat.dtype, &threads))
        return NULL;
    const struct part *parts =
        read_inputs(&flat, inputs, weights, &bytes) ? read_parts(table, bytes, &count) : NULL;
    if (!parts) return free_job(&flat);
    struct mix job = flat; /* Each tensor is an extra input of its own job, with weight 1. */
    job.inputs += ++job.count; /* Its input pointers go into the spare room. */
    ((double *)job.weights)[flat.count] = 1;
    Py_BEGIN_ALLOW_THREADS
    for (size_t i = 0; i < count; i++) {
        for (size_t j = 0; j < flat.count; j++) job.inputs[j] = flat.inputs[j] + parts[i].start;
        job.inputs[flat.count] = job.out = (char *)(uintptr_t)parts[i].address;
        run_on_threads(&job, parts[i].bytes, threads);
    }
    Py_END_ALLOW_THREADS
    return free_job(&flat);
}

static PyObject *drift(PyObject *module, PyObject *args) {
    static void (*const versions[])(int, const struct row *) = VERSIONS_OF(drift);
    PyObject *table;
    Py_ssize_t bytes = 0;
    int kernel;
    if (!PyArg_ParseTuple(args, "iO", &kernel, &table)) return NULL;
    const struct row *rows = (const struct row *)address_of(table, PyBUF_SIMPLE, &bytes);
    if (!rows) return NULL;
    Py_BEGIN_ALLOW_THREADS
    for (size_t i = 0; i < bytes / sizeof *rows; i++) versions[set_in_use](kernel, &rows[i]);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *view(PyObject *module, PyObject *args) {
    unsigned long long address;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "Kn", &address, &bytes)) return NULL;
    return PyMemoryView_FromMemory((char *)(uintptr_t)address, bytes, PyBUF_WRITE);
}

static PyMethodDef methods[] = {
    {"mix", mix, METH_VARARGS, NULL},
    {"gather", gather, METH_VARARGS, NULL},
    {"scatter", scatter, METH_VARARGS, NULL},
    {"scatter_add", scatter_add, METH_VARARGS, NULL},
    {"drift", drift, METH_VARARGS, NULL},
    {"view", view, METH_VARARGS, NULL},
    {"instruction_sets", list_instruction_sets, METH_NOARGS, NULL},
    {"use", use, METH_O, NULL},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", NULL, -1, methods};

PyMODINIT_FUNC PyInit__kernel(void) {
    find_instruction_sets();
    PyObject *module = PyModule_Create(&definition);
    PyObject *capsule = module ? PyCapsule_New((void *)run, KERNEL_CAPSULE, NULL) : NULL;
    if (!capsule || PyModule_AddObjectRef(module, KERNEL_CAPSULE, capsule) < 0) Py_CLEAR(module);
    Py_XDECREF(capsule);
    return module;
}
