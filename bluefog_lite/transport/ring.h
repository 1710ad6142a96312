/* A ring buffer of frames in shared memory, with one writing and one reading process.
 *
 * This is C because Python has no atomics. Zeroed memory is an empty ring. Positions count bytes
 * and only ever grow, so a position's index in `data` is `position % CAPACITY`. Each end must be
 * used by one thread at a time, except for the functions that only wait for a frame. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

#define CAPACITY (1 << 19)
#define LINE 64            /* Every frame starts on a cache line. */
#define PREFIX 16          /* A frame is preceded by its length, padded to this size. */
#define WRAP UINT64_MAX    /* This length means that the frame is at the start of `data`. */
#define PAUSE_SECONDS 5e-6 /* After this time, a spinning reader yields its core. */

struct ring {
    _Alignas(128) _Atomic uint64_t written; /* The position after the newest frame. */
    _Alignas(128) _Atomic uint64_t read;    /* The position of the oldest frame. */
    _Alignas(128) _Atomic uint64_t reader_asleep;
    _Alignas(128) uint64_t cached_read; /* The writer's cached copy of `read`. */
    _Alignas(128) char data[CAPACITY];
};
_Static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "a lock would not be shared between processes");

/* Gets the ring in a Python buffer. Returns 0 and sets an exception on failure. */
static inline int as_ring(PyObject *object, struct ring **ring) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(object, &buffer, PyBUF_WRITABLE) < 0) return 0;
    int fits = buffer.len >= (Py_ssize_t)sizeof(struct ring);
    *ring = buffer.buf;
    PyBuffer_Release(&buffer);
    if (!fits) PyErr_SetString(PyExc_ValueError, "too little memory for a ring");
    return fits;
}

/* Returns how many bytes of the ring a frame of this length takes. */
static inline uint64_t footprint(uint64_t length) { return (PREFIX + length + LINE - 1) / LINE * LINE; }

static inline int has_frame(struct ring *ring) { return ring->written != ring->read; }

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static inline int spin_until(struct ring **rings, Py_ssize_t count, double deadline, int yield) {
    do {
        for (Py_ssize_t i = 0; i < count; i++)
            if (has_frame(rings[i])) return 1;
        if (yield) sched_yield();
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
    } while (now() < deadline);
    return 0;
}

/* Spins until a ring has a frame, or returns 0 after `seconds`. A long wait releases the GIL. */
static inline int wait_for_frame(struct ring **rings, Py_ssize_t count, double seconds) {
    double start = now();
    /* A short limit means that ranks share cores, so the peer may be waiting for this one. */
    if (spin_until(rings, count, start + (seconds >= 1e-3 ? PAUSE_SECONDS : 0), 0)) return 1;
    if (seconds <= PAUSE_SECONDS) return 0;
    int found;
    Py_BEGIN_ALLOW_THREADS
    found = spin_until(rings, count, start + seconds, 1);
    Py_END_ALLOW_THREADS
    return found;
}

/* Returns the frame at `position` and sets its length and the next position, or NULL if corrupt. */
static inline char *frame_at(struct ring *ring, uint64_t position, uint64_t *length, uint64_t *next) {
    position -= position % LINE;
    uint64_t first = position, queued = ring->written - position;
    memcpy(length, ring->data + position % CAPACITY, sizeof *length);
    if (*length == WRAP) {
        position += CAPACITY - position % CAPACITY;
        memcpy(length, ring->data, sizeof *length);
    }
    if (*length > CAPACITY - position % CAPACITY - PREFIX || queued > CAPACITY ||
        position + footprint(*length) - first > queued) {
        PyErr_SetString(PyExc_OSError, "a shared-memory ring is corrupt");
        return NULL;
    }
    *next = position + footprint(*length);
    return ring->data + position % CAPACITY + PREFIX;
}

/* Removes the frames before the position `next`, so that the writer can reuse their space. */
static inline void consume_frames(struct ring *ring, uint64_t next) {
    atomic_store_explicit(&ring->read, next, memory_order_release);
}

/* Returns how many bytes to skip at the end of `data`, which is 0 if the frame fits there. */
static inline uint64_t padding_for(struct ring *ring, uint64_t length) {
    uint64_t to_end = CAPACITY - ring->written / LINE * LINE % CAPACITY;
    return footprint(length) > to_end ? to_end : 0;
}

static inline int has_room(struct ring *ring, uint64_t length) {
    uint64_t end = ring->written + padding_for(ring, length) + footprint(length);
    if (end - ring->cached_read > CAPACITY) ring->cached_read = ring->read;
    return length < CAPACITY / 2 && end - ring->cached_read <= CAPACITY;
}

/* Appends a frame, after `has_room` has allowed it. */
static inline void push_frame(struct ring *ring, const char *head, size_t head_length,
                              const char *body, size_t body_length) {
    uint64_t length = head_length + body_length, wrap = WRAP;
    uint64_t position = ring->written / LINE * LINE, skipped = padding_for(ring, length);
    if (skipped) memcpy(ring->data + position % CAPACITY, &wrap, sizeof wrap);
    char *at = ring->data + (position + skipped) % CAPACITY;
    memcpy(at, &length, sizeof length);
    memcpy(at + PREFIX, head, head_length);
    if (body_length) memcpy(at + PREFIX + head_length, body, body_length);
    ring->written = position + skipped + footprint(length);
}

/* Call this after a push. Both fields are sequentially consistent, so the reader sees the frame or
 * we see it asleep. */
static inline int must_wake_reader(struct ring *ring) {
    return ring->reader_asleep && atomic_exchange(&ring->reader_asleep, 0);
}
