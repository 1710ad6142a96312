/* A queue of frames in shared memory, from one writing process to one reading process.
 *
 * It is in C for the atomics, which Python lacks. Each function takes the mapped memory, which
 * starts as zeros. Calls for one end of a ring must not overlap, except `spin` and `arm`. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

#define CAPACITY (1 << 19)
#define LINE 64
#define PREFIX 16         /* a frame's length, padded */
#define WRAP UINT64_MAX   /* in place of a length: the next frame is at the start */
#define PAUSE_SECONDS 5e-6 /* after this, a spinning reader offers its core to others */

struct ring {
    _Alignas(128) _Atomic uint64_t written;
    _Alignas(128) _Atomic uint64_t read;
    _Alignas(128) _Atomic uint64_t reader_asleep;
    _Alignas(128) uint64_t read_as_last_seen; /* spares the writer the reader's cache line */
    _Alignas(128) char data[CAPACITY];
};
_Static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "a lock would not be shared between processes");

static int as_ring(PyObject *object, struct ring **ring) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(object, &buffer, PyBUF_WRITABLE) < 0) return 0;
    int fits = buffer.len >= (Py_ssize_t)sizeof(struct ring);
    *ring = buffer.buf;
    PyBuffer_Release(&buffer);
    if (!fits) PyErr_SetString(PyExc_ValueError, "too little memory for a ring");
    return fits;
}

static uint64_t footprint(uint64_t length) { return (PREFIX + length + LINE - 1) / LINE * LINE; }

static int has_frame(struct ring *ring) { return ring->written != ring->read; }

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static int spin_until(struct ring **rings, Py_ssize_t count, double deadline, int yield) {
    do {
        for (Py_ssize_t i = 0; i < count; i++)
            if (has_frame(rings[i])) return 1;
        if (yield) sched_yield();
    } while (now() < deadline);
    return 0;
}

static int wait_for_frame(struct ring **rings, Py_ssize_t count, double seconds) {
    double start = now();
    if (spin_until(rings, count, start + (seconds > 0 ? PAUSE_SECONDS : 0), 0)) return 1;
    if (seconds <= PAUSE_SECONDS) return 0;
    int found;
    Py_BEGIN_ALLOW_THREADS
    found = spin_until(rings, count, start + seconds, 1);
    Py_END_ALLOW_THREADS
    return found;
}

/* The first frame of a ring that has one, and the position after it. */
static char *first_frame(struct ring *ring, uint64_t *length, uint64_t *next) {
    uint64_t position = ring->read / LINE * LINE;
    memcpy(length, ring->data + position % CAPACITY, sizeof *length);
    if (*length == WRAP) {
        position += CAPACITY - position % CAPACITY;
        memcpy(length, ring->data, sizeof *length);
    }
    if (*length > CAPACITY - position % CAPACITY - PREFIX) {
        PyErr_SetString(PyExc_OSError, "a shared-memory ring is corrupt");
        return NULL;
    }
    *next = position + footprint(*length);
    return ring->data + position % CAPACITY + PREFIX;
}

static PyObject *push(PyObject *module, PyObject *args) {
    struct ring *ring;
    const char *head;
    Py_ssize_t head_length;
    Py_buffer body;
    if (!PyArg_ParseTuple(args, "O&y#y*", as_ring, &ring, &head, &head_length, &body)) return NULL;
    uint64_t length = head_length + body.len, needed = footprint(length), wrap = WRAP;
    uint64_t position = atomic_load_explicit(&ring->written, memory_order_relaxed) / LINE * LINE;
    uint64_t to_end = CAPACITY - position % CAPACITY, skipped = needed > to_end ? to_end : 0;
    uint64_t end = position + skipped + needed;
    if (end - ring->read_as_last_seen > CAPACITY) ring->read_as_last_seen = ring->read;
    long outcome = 0;
    if (needed > CAPACITY / 2) {
        PyErr_SetString(PyExc_ValueError, "the frame is too long for a ring");
    } else if (end - ring->read_as_last_seen <= CAPACITY) {
        if (skipped) memcpy(ring->data + position % CAPACITY, &wrap, sizeof wrap);
        char *at = ring->data + (position + skipped) % CAPACITY;
        memcpy(at, &length, sizeof length);
        memcpy(at + PREFIX, head, head_length);
        if (body.len) memcpy(at + PREFIX + head_length, body.buf, body.len);
        /* Sequentially consistent, as in `arm`: at least one side sees the other's store. */
        ring->written = end;
        outcome = ring->reader_asleep && atomic_exchange(&ring->reader_asleep, 0) ? 2 : 1;
    }
    PyBuffer_Release(&body);
    return PyErr_Occurred() ? NULL : PyLong_FromLong(outcome);
}

static PyObject *pop(PyObject *module, PyObject *object) {
    struct ring *ring;
    uint64_t length, next;
    if (!as_ring(object, &ring)) return NULL;
    if (!has_frame(ring)) Py_RETURN_NONE;
    char *frame = first_frame(ring, &length, &next);
    PyObject *copy = frame ? PyBytes_FromStringAndSize(frame, length) : NULL;
    if (copy) atomic_store_explicit(&ring->read, next, memory_order_release);
    return copy;
}

static PyObject *peek(PyObject *module, PyObject *args) {
    struct ring *ring;
    const char *head;
    Py_ssize_t head_length;
    double seconds;
    uint64_t length, next;
    if (!PyArg_ParseTuple(args, "O&y#d", as_ring, &ring, &head, &head_length, &seconds)) return NULL;
    if (!wait_for_frame(&ring, 1, seconds)) Py_RETURN_NONE;
    char *frame = first_frame(ring, &length, &next);
    if (!frame) return NULL;
    if (length < (uint64_t)head_length || memcmp(frame, head, head_length)) Py_RETURN_NONE;
    return PyMemoryView_FromMemory(frame + head_length, length - head_length, PyBUF_READ);
}

static PyObject *skip(PyObject *module, PyObject *object) {
    struct ring *ring;
    uint64_t length, next;
    if (!as_ring(object, &ring)) return NULL;
    if (has_frame(ring)) {
        if (!first_frame(ring, &length, &next)) return NULL;
        atomic_store_explicit(&ring->read, next, memory_order_release);
    }
    Py_RETURN_NONE;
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

static PyObject *arm(PyObject *module, PyObject *args) {
    struct ring *ring;
    int asleep;
    if (!PyArg_ParseTuple(args, "O&p", as_ring, &ring, &asleep)) return NULL;
    ring->reader_asleep = asleep;
    return PyBool_FromLong(has_frame(ring));
}

static PyMethodDef methods[] = {
    {"push", push, METH_VARARGS, NULL}, {"pop", pop, METH_O, NULL},
    {"peek", peek, METH_VARARGS, NULL}, {"skip", skip, METH_O, NULL},
    {"spin", spin, METH_VARARGS, NULL}, {"arm", arm, METH_VARARGS, NULL},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_ring", NULL, -1, methods};

PyMODINIT_FUNC PyInit__ring(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntConstant(module, "SIZE", sizeof(struct ring)) < 0) Py_CLEAR(module);
    return module;
}
