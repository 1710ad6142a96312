/* A thread that accepts connections, and sends each a byte now and then. It needs no GIL, so it
 * beats for as long as the process runs, however busy that is. pulse.py has the rest. */

#include <Python.h>

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#define MOST_WATCHERS 16384

static struct {
    pthread_t thread;
    int listener, milliseconds, count, watchers[MOST_WATCHERS];
} pulse;

static void beat(void) {
    for (int i = pulse.count - 1; i >= 0; i--) {
        int fd = pulse.watchers[i];
        if (send(fd, ".", 1, MSG_NOSIGNAL | MSG_DONTWAIT) < 0 && errno != EAGAIN && errno != EINTR) {
            pulse.watchers[i] = pulse.watchers[--pulse.count];
            close(fd);
        }
    }
}

static void *run(void *unused) {
    for (struct pollfd listener = {pulse.listener, POLLIN};; beat()) {
        if (poll(&listener, 1, pulse.milliseconds) <= 0) continue;
        if (listener.revents & ~POLLIN) return NULL; /* it has been shut down */
        int fd = pulse.count < MOST_WATCHERS ? accept4(pulse.listener, NULL, NULL, SOCK_CLOEXEC) : -1;
        if (fd >= 0)
            pulse.watchers[pulse.count++] = fd;
        else
            poll(NULL, 0, 10); /* out of descriptors */
    }
}

static PyObject *start(PyObject *module, PyObject *args) {
    if (!PyArg_ParseTuple(args, "ii", &pulse.listener, &pulse.milliseconds)) return NULL;
    if ((errno = pthread_create(&pulse.thread, NULL, run, NULL)))
        return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

static PyObject *finish(PyObject *module, PyObject *has_thread) {
    if (has_thread == Py_True) pthread_join(pulse.thread, NULL);
    while (pulse.count) close(pulse.watchers[--pulse.count]);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"start", start, METH_VARARGS, NULL}, {"finish", finish, METH_O, NULL}, {NULL}};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_heartbeat", NULL, -1, methods};

PyMODINIT_FUNC PyInit__heartbeat(void) { return PyModule_Create(&definition); }
