/* The Python bindings for the loops of quantize.h. They check the arguments and release the GIL.
 * _quantize.pyi documents each function. */

#include "instruction_sets.h"
#include "quantize.h"

DEFINE_VERSION(portable, )
#if defined(__x86_64__)
DEFINE_VERSION(avx2, __attribute__((target("avx2"))))
DEFINE_VERSION(avx512, __attribute__((target("avx512f,avx512bw"))))
#endif

static void (*const encoders[])(struct job *) = VERSIONS_OF(encode);
static void (*const appliers[])(struct job *) = VERSIONS_OF(apply);
static void (*const subtracters[])(struct job *) = VERSIONS_OF(subtract);
static void (*const adders[])(struct job *) = VERSIONS_OF(add);

/* Fills in a job's tensors and reference, or returns 0 with an exception. */
static int read_values(struct job *job, const Py_buffer *table, const Py_buffer *reference,
                       int has_words) {
    job->parts = table->buf, job->reference = reference->buf;
    job->words = has_words ? reference->buf : NULL;
    uint64_t end = 0;
    int is_valid = job->bits ? job->block == BLOCK && job->bits > 0 && 8 % job->bits == 0
                             : job->block >= 1 && job->block <= 1 << 16;
    for (size_t i = 0; i < table->len / sizeof *job->parts; end += job->parts[i++].bytes)
        is_valid &= job->parts[i].start == end && job->parts[i].bytes % 4 == 0;
    job->length = end / 4;
    const uint64_t words = (job->length + UNIT_BITS - 1) / UNIT_BITS * UNIT_BITS;
    if (is_valid && (has_words ? 2 * words : end) == (uint64_t)reference->len) return 1;
    PyErr_SetString(PyExc_ValueError, "the format is unknown, or the tensors do not fit the reference");
    return 0;
}

/* Finds the sections of a message, or returns 0 with an exception. */
static int read_message(const struct job *job, const Py_buffer *buffer, struct message *message) {
    const size_t blocks = (job->length + job->block - 1) / job->block, width = 32 * job->bits;
    if ((size_t)buffer->len != HEADER_BYTES + blocks * (4 + (width ? width + 2 : 0)) ||
        (uintptr_t)buffer->buf % 4) {
        PyErr_SetString(PyExc_ValueError, "a message has the wrong size or alignment");
        return 0;
    }
    message->peaks = (uint32_t *)((char *)buffer->buf + HEADER_BYTES);
    message->codes = (uint8_t *)(message->peaks + blocks);
    message->steps = (uint16_t *)(message->codes + blocks * width);
    return 1;
}

static PyObject *release(Py_buffer *buffers, int count, PyObject *result) {
    for (int i = 0; i < count; i++) PyBuffer_Release(&buffers[i]);
    return PyErr_Occurred() ? NULL : Py_NewRef(result);
}

static PyObject *encode(PyObject *module, PyObject *args) {
    Py_buffer buffers[3], *table = buffers, *reference = buffers + 1, *message = buffers + 2;
    struct job job = {0};
    int has_words;
    if (!PyArg_ParseTuple(args, "y*y*w*inp", table, reference, message, &job.bits, &job.block,
                          &has_words))
        return NULL;
    if (read_values(&job, table, reference, has_words) && read_message(&job, message, &job.own)) {
        Py_BEGIN_ALLOW_THREADS
        encoders[set_in_use](&job);
        Py_END_ALLOW_THREADS
        memcpy(message->buf, &(uint64_t){job.checksum}, HEADER_BYTES);
    }
    return release(buffers, 3, job.largest < INFINITE ? Py_True : Py_False);
}

static PyObject *apply(PyObject *module, PyObject *args) {
    Py_buffer buffers[4], *table = buffers, *reference = buffers + 1;
    Py_buffer *own = buffers + 2, *other = buffers + 3;
    struct job job = {0};
    int has_words;
    if (!PyArg_ParseTuple(args, "y*w*y*y*inpf", table, reference, own, other, &job.bits, &job.block,
                          &has_words, &job.weight))
        return NULL;
    if (read_values(&job, table, reference, has_words) && read_message(&job, own, &job.own) &&
        read_message(&job, other, &job.other)) {
        Py_BEGIN_ALLOW_THREADS
        appliers[set_in_use](&job);
        Py_END_ALLOW_THREADS
    }
    return release(buffers, 4, Py_None);
}

static PyObject *differences(PyObject *module, PyObject *args) {
    Py_buffer buffers[3], *table = buffers, *reference = buffers + 1, *out = buffers + 2;
    struct job job = {.block = BLOCK};
    if (!PyArg_ParseTuple(args, "y*y*w*", table, reference, out)) return NULL;
    job.differences = out->buf;
    const int is_valid = read_values(&job, table, reference, 1);
    if (is_valid && (size_t)out->len != 4 * job.length) {
        PyErr_SetString(PyExc_ValueError, "the result has the wrong size");
    } else if (is_valid) {
        Py_BEGIN_ALLOW_THREADS
        subtracters[set_in_use](&job);
        Py_END_ALLOW_THREADS
    }
    return release(buffers, 3, Py_None);
}

static PyObject *add(PyObject *module, PyObject *args) {
    Py_buffer buffers[2], *table = buffers, *reference = buffers + 1;
    struct job job = {.block = BLOCK};
    if (!PyArg_ParseTuple(args, "y*w*", table, reference)) return NULL;
    if (read_values(&job, table, reference, 1)) {
        Py_BEGIN_ALLOW_THREADS
        adders[set_in_use](&job);
        Py_END_ALLOW_THREADS
    }
    return release(buffers, 2, Py_None);
}

static PyMethodDef methods[] = {
    {"encode", encode, METH_VARARGS, NULL},
    {"apply", apply, METH_VARARGS, NULL},
    {"differences", differences, METH_VARARGS, NULL},
    {"add", add, METH_VARARGS, NULL},
    {"instruction_sets", list_instruction_sets, METH_NOARGS, NULL},
    {"use", use, METH_O, NULL},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_quantize", NULL, -1, methods};

PyMODINIT_FUNC PyInit__quantize(void) {
    find_instruction_sets();
    return PyModule_Create(&definition);
}
