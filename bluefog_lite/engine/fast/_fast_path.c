/* The native part of the fast path. It writes the messages of a call of one step into the shared-memory
 * rings, checks the frames that arrive, and mixes their payloads in place.
 * path.py says when this is used, and _fast_path.pyi describes the arguments. */

#include "../../transport/ring.h"
#include "../../compute/kernel.h"

#include <sys/socket.h>

/* These must match frames.py and link.py. */
enum { RELEASE = 5, CREDIT = 6, CONTROL = 8, NUMBER_BYTES = 8, COUNT_AT = 8, MAX_HEAD_BYTES = 4096 };
enum { MESSAGE_COST = 512, REPAY_FROM = 1 << 20 };
struct counters { int64_t credit, owed, bytes_sent; };

enum { NOT_SENT, SENT, SPOILED, MIXED, DONE, STAGES };
#define MOST_PEERS 64
#define ROUTE "route"

static kernel_function *run_kernel;

struct peer {
    struct ring *to, *from; /* One of the two may be NULL. */
    int doorbell;
    PyObject *addresses; /* A dict from each known ticket to the address of its payload. */
    struct counters *counters;
    uint64_t next; /* The position in the ring after the frame that was last found. */
    const char *body;
};

struct route {
    PyObject *owner; /* Keeps alive everything that the peers point to. */
    Py_ssize_t targets, sources, position;
    double weights[MOST_PEERS + 1], divisor, seconds;
    int64_t *times; /* If not NULL, when the last mix began and ended, and an offset for both. */
    struct peer peers[]; /* The destinations, followed by the sources. */
};

static int read_peer(PyObject *tuple, int is_source, struct peer *peer) {
    PyObject *to, *from;
    Py_buffer counters;
    if (!PyArg_ParseTuple(tuple, "OiOO!w*", &to, &peer->doorbell, &from, &PyDict_Type,
                          &peer->addresses, &counters))
        return 0;
    peer->counters = counters.len == sizeof(struct counters) ? counters.buf : NULL;
    PyBuffer_Release(&counters);
    if (!peer->counters) return PyErr_SetString(PyExc_ValueError, "not the counters of a link"), 0;
    return ((to == Py_None && is_source) || as_ring(to, &peer->to)) &&
           ((from == Py_None && !is_source) || as_ring(from, &peer->from));
}

static void free_route(PyObject *capsule) {
    struct route *route = PyCapsule_GetPointer(capsule, ROUTE);
    Py_DECREF(route->owner);
    PyMem_Free(route);
}

static PyObject *new_route(PyObject *module, PyObject *args) {
    PyObject *to, *from, *weights, *times;
    Py_ssize_t position;
    double divisor, seconds;
    if (!PyArg_ParseTuple(args, "O!O!nO!ddO", &PyTuple_Type, &to, &PyTuple_Type, &from, &position,
                          &PyTuple_Type, &weights, &divisor, &seconds, &times))
        return NULL;
    Py_ssize_t targets = PyTuple_Size(to), sources = PyTuple_Size(from);
    if (sources > MOST_PEERS || PyTuple_Size(weights) != sources + 1 || position < 0 || position > sources)
        return PyErr_Format(PyExc_ValueError, "not a route");
    struct route *route = PyMem_Calloc(1, sizeof *route + (targets + sources) * sizeof(struct peer));
    if (!route) return PyErr_NoMemory();
    *route = (struct route){Py_NewRef(args), targets, sources, position, {0}, divisor, seconds};
    PyObject *capsule = PyCapsule_New(route, ROUTE, free_route);
    Py_buffer buffer;
    if (times != Py_None && PyObject_GetBuffer(times, &buffer, PyBUF_WRITABLE) == 0) {
        route->times = buffer.len == 3 * sizeof(int64_t) ? buffer.buf : NULL;
        PyBuffer_Release(&buffer);
    }
    for (Py_ssize_t i = 0; i <= sources; i++)
        route->weights[i] = PyFloat_AsDouble(PyTuple_GetItem(weights, i));
    for (Py_ssize_t i = 0; i < targets + sources && !PyErr_Occurred(); i++)
        read_peer(i < targets ? PyTuple_GetItem(to, i) : PyTuple_GetItem(from, i - targets),
                  i >= targets, &route->peers[i]);
    if (PyErr_Occurred()) Py_CLEAR(capsule);
    return capsule;
}

/* The first arguments of every call: (route, head, count, bytes of payload, kernel type). */
struct call {
    struct route *route;
    char head[MAX_HEAD_BYTES];
    size_t head_length, bytes;
    long dtype;
};

static int read_call(PyObject *const *args, Py_ssize_t given, Py_ssize_t wanted, struct call *call) {
    char *head;
    Py_ssize_t length;
    if (given != wanted) return PyErr_SetString(PyExc_TypeError, "wrong number of arguments"), 0;
    if (!(call->route = PyCapsule_GetPointer(args[0], ROUTE))) return 0;
    if (PyBytes_AsStringAndSize(args[1], &head, &length) < 0) return 0;
    uint64_t count = PyLong_AsUnsignedLongLong(args[2]);
    call->bytes = PyLong_AsSize_t(args[3]), call->dtype = PyLong_AsLong(args[4]);
    if (PyErr_Occurred()) return 0;
    if (length < COUNT_AT + NUMBER_BYTES || length > MAX_HEAD_BYTES || call->dtype < 0 || call->dtype >= BYTES)
        return PyErr_SetString(PyExc_ValueError, "not a message"), 0;
    memcpy(call->head, head, call->head_length = length);
    memcpy(call->head + COUNT_AT, &count, sizeof count);
    return 1;
}

static void push(struct peer *peer, const char *head, size_t head_length, const void *body, size_t length) {
    push_frame(peer->to, head, head_length, body, length);
    if (must_wake_reader(peer->to)) send(peer->doorbell, "!", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
}

/* Returns the peer's next frame, or NULL if none comes in time. Credit frames are consumed here. */
static const char *next_frame(struct peer *peer, double seconds, uint64_t *length) {
    while (has_frame(peer->from) || (seconds > 0 && wait_for_frame(&peer->from, 1, seconds))) {
        const char *frame = frame_at(peer->from, peer->from->read, length, &peer->next);
        if (!frame || *length != 1 + NUMBER_BYTES || frame[0] != CREDIT) return frame;
        uint64_t credit;
        memcpy(&credit, frame + 1, sizeof credit);
        if (credit > 2 * REPAY_FROM) return frame; /* The engine reports it as corrupt. */
        peer->counters->credit += credit;
        consume_frames(peer->from, peer->next);
    }
    return NULL;
}

/* Returns the body of the peer's next frame if that frame begins with `head`, or else NULL. */
static const char *expect(struct peer *peer, const char *head, size_t head_length,
                          size_t body_length, double seconds) {
    uint64_t length;
    const char *frame = next_frame(peer, seconds, &length);
    if (!frame || length != head_length + body_length || memcmp(frame, head, head_length)) return NULL;
    return peer->body = frame + head_length;
}

static int64_t microseconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000LL + time.tv_nsec / 1000;
}

/* Without a divisor, each weight is the place of its input in the result, or -1 to drop it. */
static void copy_inputs(const struct mix *all, size_t bytes, int threads) {
    for (size_t i = 0; i < all->count; i++) {
        if (all->weights[i] < 0) continue;
        char *out = all->out + (size_t)all->weights[i] * bytes;
        run_kernel(&(struct mix){BYTES, out, all->inputs + i, &(double){1}, 1, 1, all->bypass_cache}, bytes, threads);
    }
}

static void mix_inputs(struct call *call, const char **inputs, const char *own, void *out,
                       int threads, int bypass_cache) {
    struct route *route = call->route;
    inputs[route->position] = own;
    struct mix mix = {call->dtype, out, inputs, route->weights, route->sources + 1, route->divisor, bypass_cache};
    if (route->times) route->times[0] = microseconds() + route->times[2];
    if (route->divisor) run_kernel(&mix, call->bytes, threads);
    else copy_inputs(&mix, call->bytes, threads);
    if (route->times) route->times[1] = microseconds() + route->times[2];
}

static PyObject *unless_failed(PyObject *result) { return PyErr_Occurred() ? NULL : Py_NewRef(result); }

static PyObject *send_inline(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    struct call call;
    const char *own = read_call(args, given, 6, &call) ? PyLong_AsVoidPtr(args[5]) : NULL;
    if (!own) return unless_failed(Py_None);
    struct peer *peers = call.route->peers;
    int64_t cost = call.bytes + MESSAGE_COST;
    for (Py_ssize_t i = 0; i < call.route->targets; i++) {
        uint64_t length;
        if (peers[i].counters->credit < cost && peers[i].from) next_frame(&peers[i], 0, &length);
        if (PyErr_Occurred() || peers[i].counters->credit < cost ||
            !has_room(peers[i].to, call.head_length + call.bytes))
            return unless_failed(Py_None);
    }
    PyObject *copy = PyBytes_FromStringAndSize(own, call.bytes);
    for (Py_ssize_t i = 0; copy && i < call.route->targets; i++) {
        push(&peers[i], call.head, call.head_length, own, call.bytes);
        peers[i].counters->credit -= cost;
        peers[i].counters->bytes_sent += call.bytes;
    }
    return copy;
}

static PyObject *receive_inline(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    struct call call;
    if (!read_call(args, given, 10, &call)) return NULL;
    const size_t start = PyLong_AsSize_t(args[8]), stop = PyLong_AsSize_t(args[9]);
    if (PyErr_Occurred()) return NULL;
    if (start > stop || stop > call.bytes) return PyErr_Format(PyExc_ValueError, "not a part");
    const char *own = PyBytes_AsString(args[5]), *inputs[MOST_PEERS + 1];
    void *out = PyLong_AsVoidPtr(args[6]);
    if (!own || !out) return unless_failed(Py_False);
    struct route *route = call.route;
    struct peer *sources = route->peers + route->targets;
    int64_t cost = call.bytes + MESSAGE_COST;
    double seconds = args[7] == Py_True ? route->seconds : 0;
    for (Py_ssize_t i = 0; i < route->sources; i++) {
        struct peer *peer = &sources[i];
        int must_repay = peer->counters->owed + cost >= REPAY_FROM;
        if (!expect(peer, call.head, call.head_length, call.bytes, seconds) ||
            (must_repay && !(peer->to && has_room(peer->to, 1 + NUMBER_BYTES))))
            return unless_failed(Py_False);
        inputs[i + (i >= route->position)] = peer->body + start;
    }
    call.bytes = stop - start;
    mix_inputs(&call, inputs, own + start, out, 1, 0);
    for (Py_ssize_t i = 0; i < route->sources; i++) {
        struct peer *peer = &sources[i];
        consume_frames(peer->from, peer->next);
        if ((peer->counters->owed += cost) >= REPAY_FROM) {
            push(peer, (char[]){CREDIT}, 1, &peer->counters->owed, NUMBER_BYTES);
            peer->counters->owed = 0;
        }
    }
    Py_RETURN_TRUE;
}

static int holds_control_frame(struct ring *ring) {
    atomic_thread_fence(memory_order_acquire); /* Look at the ring only after the mixing. */
    for (uint64_t length, position = ring->read, end = ring->written; position < end;) {
        const char *frame = frame_at(ring, position, &length, &position);
        if (!frame || frame[0] == CONTROL) return 1;
    }
    return 0;
}

static const char *address_of_ticket(struct peer *source, size_t body_length) {
    PyObject *ticket = PyBytes_FromStringAndSize(source->body + NUMBER_BYTES, body_length - NUMBER_BYTES);
    PyObject *address = ticket ? PyDict_GetItemWithError(source->addresses, ticket) : NULL;
    Py_XDECREF(ticket);
    return address ? PyLong_AsVoidPtr(address) : NULL;
}

static PyObject *outcome(int stage, Py_ssize_t released) {
    return PyErr_Occurred() ? NULL : PyLong_FromLong(stage + STAGES * released);
}

static PyObject *average_shared(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    struct call call;
    char *offer, release[] = {RELEASE};
    Py_ssize_t length;
    if (!read_call(args, given, 10, &call) || PyBytes_AsStringAndSize(args[7], &offer, &length) < 0)
        return NULL;
    const char *own = PyLong_AsVoidPtr(args[5]), *inputs[MOST_PEERS + 1];
    void *out = PyLong_AsVoidPtr(args[6]);
    int threads = PyLong_AsLong(args[8]);
    if (PyErr_Occurred() || length < NUMBER_BYTES) return outcome(NOT_SENT, 0);
    struct route *route = call.route;
    struct peer *targets = route->peers, *sources = targets + route->targets;

    for (Py_ssize_t i = 0; i < route->targets; i++)
        if (!targets[i].from || !has_room(targets[i].to, call.head_length + length))
            return outcome(NOT_SENT, 0);
    for (Py_ssize_t i = 0; i < route->targets; i++) {
        push(&targets[i], call.head, call.head_length, offer, length);
        targets[i].counters->bytes_sent += call.bytes;
    }
    for (Py_ssize_t i = 0; i < route->sources; i++) {
        struct peer *peer = &sources[i];
        if (!expect(peer, call.head, call.head_length, length, route->seconds) || !peer->to ||
            !has_room(peer->to, 1 + NUMBER_BYTES) ||
            !(inputs[i + (i >= route->position)] = address_of_ticket(peer, length)))
            return outcome(SENT, 0);
    }
    mix_inputs(&call, inputs, own, out, threads, args[9] == Py_True);
    for (Py_ssize_t i = 0; i < route->sources; i++)
        if (holds_control_frame(sources[i].from)) return outcome(SPOILED, 0); /* It may be a revocation. */
    for (Py_ssize_t i = 0; i < route->sources; i++) {
        push(&sources[i], release, 1, sources[i].body, NUMBER_BYTES);
        consume_frames(sources[i].from, sources[i].next);
    }
    for (Py_ssize_t i = 0; i < route->targets; i++) {
        const char *number = expect(&targets[i], release, 1, NUMBER_BYTES, route->seconds);
        if (!number || memcmp(number, offer, NUMBER_BYTES)) return outcome(MIXED, i);
        consume_frames(targets[i].from, targets[i].next);
    }
    return outcome(DONE, 0);
}

#define FAST(function) {#function, (PyCFunction)(void (*)(void))function, METH_FASTCALL, NULL}
static PyMethodDef methods[] = {{"new_route", new_route, METH_VARARGS, NULL}, FAST(send_inline),
                                FAST(receive_inline), FAST(average_shared), {NULL}};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_fast_path", NULL, -1, methods};

PyMODINIT_FUNC PyInit__fast_path(void) {
    PyObject *kernel = PyImport_ImportModule("bluefog_lite.compute._kernel");
    PyObject *capsule = kernel ? PyObject_GetAttrString(kernel, KERNEL_CAPSULE) : NULL;
    run_kernel = capsule ? (kernel_function *)PyCapsule_GetPointer(capsule, KERNEL_CAPSULE) : NULL;
    Py_XDECREF(capsule);
    Py_XDECREF(kernel);
    PyObject *module = run_kernel ? PyModule_Create(&definition) : NULL;
    if (module && PyModule_AddIntMacro(module, MOST_PEERS) < 0) Py_CLEAR(module);
    return module;
}
