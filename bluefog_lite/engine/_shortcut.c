/* The shortcut's work on the rings, in one call: send, check what comes, and mix it where it lies.
 * shortcut.py says when it is taken, and _shortcut.pyi what the arguments are. */

#include "../transport/ring.h"
#include "../compute/kernel.h"

#include <sys/socket.h>

enum { RELEASE = 5, NOTICE = 8, LOAN_BYTES = 8 }; /* as in frames.py */
enum { NOT_SENT, SENT, MIXED, DONE };
#define MOST_PEERS 64

static kernel_function *run_kernel;

struct peer {
    struct ring *ring;
    int doorbell;         /* of a destination, or of the way back to a source */
    struct ring *reverse; /* the ring in the other direction, if there is one */
    PyObject *addresses;  /* of a source: where the payloads of known tickets lie */
    uint64_t next;        /* the position after the frame that was found */
    const char *body;
};

/* Reads (outgoing ring, doorbell, incoming ring, addresses) for each peer. */
static int read_peers(PyObject *tuple, int are_sources, struct peer *peers) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(tuple); i++) {
        PyObject *outgoing, *incoming;
        struct peer *peer = &peers[i];
        if (!PyArg_ParseTuple(PyTuple_GetItem(tuple, i), "OiOO!", &outgoing, &peer->doorbell,
                              &incoming, &PyDict_Type, &peer->addresses))
            return 0;
        PyObject *reverse = are_sources ? outgoing : incoming;
        peer->reverse = NULL;
        if (!as_ring(are_sources ? incoming : outgoing, &peer->ring)) return 0;
        if (reverse != Py_None && !as_ring(reverse, &peer->reverse)) return 0;
    }
    return 1;
}

static void ring_doorbell(int doorbell) { send(doorbell, "!", 1, MSG_NOSIGNAL | MSG_DONTWAIT); }

/* What follows `head` in the ring's next frame, if that comes in time and is such a frame. */
static const char *expect(struct ring *ring, const char *head, size_t head_length,
                          size_t body_length, double seconds, uint64_t *next) {
    uint64_t length;
    if (!wait_for_frame(&ring, 1, seconds)) return NULL;
    const char *frame = frame_at(ring, ring->read, &length, next);
    if (!frame || length != head_length + body_length || memcmp(frame, head, head_length))
        return NULL;
    return frame + head_length;
}

static int holds_notice(struct ring *ring) {
    atomic_thread_fence(memory_order_acquire); /* the answer is no older than what was mixed */
    for (uint64_t length, position = ring->read, end = ring->written; position < end;) {
        const char *frame = frame_at(ring, position, &length, &position);
        if (!frame || frame[0] == NOTICE) return 1;
    }
    return 0;
}

static const char *address_of_ticket(struct peer *source, size_t body_length) {
    PyObject *ticket = PyBytes_FromStringAndSize(source->body + LOAN_BYTES, body_length - LOAN_BYTES);
    PyObject *address = ticket ? PyDict_GetItemWithError(source->addresses, ticket) : NULL;
    Py_XDECREF(ticket);
    return address ? PyLong_AsVoidPtr(address) : NULL;
}

static PyObject *outcome(int stage, Py_ssize_t released) {
    return PyErr_Occurred() ? NULL : PyLong_FromLong(stage + 4 * released);
}

static PyObject *average(PyObject *module, PyObject *args) {
    PyObject *to, *from, *weights;
    const char *head, *loan;
    Py_ssize_t position, head_length, loan_length, bytes;
    unsigned long long own, out;
    double divisor, seconds;
    int dtype, threads, bypass_cache;
    if (!PyArg_ParseTuple(args, "(O!O!nO!dd)y#y#KKniip", &PyTuple_Type, &to, &PyTuple_Type, &from,
                          &position, &PyTuple_Type, &weights, &divisor, &seconds, &head,
                          &head_length, &loan, &loan_length, &own, &out, &bytes, &dtype, &threads,
                          &bypass_cache))
        return NULL;
    Py_ssize_t targets = PyTuple_Size(to), count = PyTuple_Size(from);
    if (targets > MOST_PEERS || count > MOST_PEERS || PyTuple_Size(weights) != count + 1 ||
        position < 0 || position > count || dtype < 0 || dtype >= BYTES ||
        (loan_length && loan_length < LOAN_BYTES))
        return PyErr_Format(PyExc_ValueError, "not a route for the shortcut");
    struct peer destinations[MOST_PEERS], sources[MOST_PEERS];
    if (!read_peers(to, 0, destinations) || !read_peers(from, 1, sources)) return NULL;

    const char *body = loan_length ? loan : (const char *)(uintptr_t)own;
    size_t body_length = loan_length ? loan_length : bytes;
    for (Py_ssize_t i = 0; i < targets; i++) {
        struct peer *peer = &destinations[i];
        if (!has_room(peer->ring, head_length + body_length) || (loan_length && !peer->reverse))
            return outcome(NOT_SENT, 0);
    }
    for (Py_ssize_t i = 0; i < targets; i++)
        if (push_frame(destinations[i].ring, head, head_length, body, body_length))
            ring_doorbell(destinations[i].doorbell);

    const char *inputs[MOST_PEERS + 1];
    double factors[MOST_PEERS + 1];
    inputs[position] = (const char *)(uintptr_t)own;
    for (Py_ssize_t i = 0; i < count; i++) {
        struct peer *peer = &sources[i];
        const char *input = peer->body =
            expect(peer->ring, head, head_length, body_length, seconds, &peer->next);
        if (input && loan_length) {
            int can_release = peer->reverse && has_room(peer->reverse, 1 + LOAN_BYTES);
            input = can_release ? address_of_ticket(peer, body_length) : NULL;
        }
        if (!input) return outcome(SENT, 0);
        inputs[i + (i >= position)] = input;
    }
    for (Py_ssize_t i = 0; i <= count; i++) factors[i] = PyFloat_AsDouble(PyTuple_GetItem(weights, i));
    struct mix mix = {dtype, (char *)(uintptr_t)out, inputs, factors, count + 1, divisor, bypass_cache};
    run_kernel(&mix, bytes, threads);

    const char release[] = {RELEASE};
    for (Py_ssize_t i = 0; i < count && loan_length; i++)
        if (holds_notice(sources[i].ring)) return outcome(SENT, 0); /* it may revoke the loan */
    for (Py_ssize_t i = 0; i < count; i++) {
        struct peer *peer = &sources[i];
        if (loan_length && push_frame(peer->reverse, release, 1, peer->body, LOAN_BYTES))
            ring_doorbell(peer->doorbell);
        pass_frame(peer->ring, peer->next);
    }
    for (Py_ssize_t i = 0; i < targets && loan_length; i++) {
        struct peer *peer = &destinations[i];
        const char *number = expect(peer->reverse, release, 1, LOAN_BYTES, seconds, &peer->next);
        if (!number || memcmp(number, loan, LOAN_BYTES)) return outcome(MIXED, i);
        pass_frame(peer->reverse, peer->next);
    }
    return outcome(DONE, 0);
}

static PyMethodDef methods[] = {{"average", average, METH_VARARGS, NULL}, {NULL}};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_shortcut", NULL, -1, methods};

PyMODINIT_FUNC PyInit__shortcut(void) {
    PyObject *kernel = PyImport_ImportModule("bluefog_lite.compute._kernel");
    PyObject *capsule = kernel ? PyObject_GetAttrString(kernel, KERNEL_CAPSULE) : NULL;
    run_kernel = capsule ? (kernel_function *)PyCapsule_GetPointer(capsule, KERNEL_CAPSULE) : NULL;
    Py_XDECREF(capsule);
    Py_XDECREF(kernel);
    PyObject *module = run_kernel ? PyModule_Create(&definition) : NULL;
    if (module && PyModule_AddIntMacro(module, MOST_PEERS) < 0) Py_CLEAR(module);
    return module;
}
