/* The native thread behind Heartbeat in heartbeat.py. It accepts connections, and sends one byte on
 * each at every interval. It never takes the GIL, so a rank that is busy does not look dead. */

#include <Python.h>

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#define MAX_RECEIVERS 16384

static struct {
    pthread_t thread;
    int listener, milliseconds, count, receivers[MAX_RECEIVERS];
} state;

static void send_heartbeats(void) {
    for (int i = state.count - 1; i >= 0; i--) {
        int fd = state.receivers[i];
        if (send(fd, ".", 1, MSG_NOSIGNAL | MSG_DONTWAIT) < 0 && errno != EAGAIN && errno != EINTR) {
            state.receivers[i] = state.receivers[--state.count];
            close(fd);
        }
    }
}

static void *run(void *unused) {
    struct pollfd listener = {state.listener, POLLIN};
    for (;; send_heartbeats()) { /* a new receiver gets its first heartbeat at once */
        if (poll(&listener, 1, state.milliseconds) <= 0) continue;
        if (listener.revents & ~POLLIN) return NULL; /* the listener has been shut down */
        int fd = state.count < MAX_RECEIVERS ? accept4(state.listener, NULL, NULL, SOCK_CLOEXEC) : -1;
        if (fd >= 0)
            state.receivers[state.count++] = fd;
        else
            poll(NULL, 0, 10); /* out of file descriptors: wait instead of spinning */
    }
}

static PyObject *start(PyObject *module, PyObject *args) {
    if (!PyArg_ParseTuple(args, "ii", &state.listener, &state.milliseconds)) return NULL;
    if ((errno = pthread_create(&state.thread, NULL, run, NULL)))
        return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

static PyObject *finish(PyObject *module, PyObject *has_thread) {
    if (has_thread == Py_True) pthread_join(state.thread, NULL);
    while (state.count) close(state.receivers[--state.count]);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"start", start, METH_VARARGS, NULL}, {"finish", finish, METH_O, NULL}, {NULL}};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_heartbeat", NULL, -1, methods};

PyMODINIT_FUNC PyInit__heartbeat(void) { return PyModule_Create(&definition); }
