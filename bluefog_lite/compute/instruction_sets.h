/* Chooses among the versions of a kernel, which is compiled once for each instruction set.
 * A module that includes this file calls `find_instruction_sets` when it is loaded. */

#include <Python.h>

static const char *const INSTRUCTION_SETS[] = {"portable", "avx2", "avx512"};
static int usable_sets; /* This processor can run so many of the first sets. */
static int set_in_use;  /* An index into INSTRUCTION_SETS. */

/* Lists one version of a function for each instruction set, in the same order. */
#if defined(__x86_64__)
#define VERSIONS_OF(function) {function##_portable, function##_avx2, function##_avx512}
#else
#define VERSIONS_OF(function) {function##_portable}
#endif

static void find_instruction_sets(void) {
    usable_sets = 1;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2")) { /* Every processor with AVX2 also has F16C. */
        int has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
        usable_sets = has_avx512 ? 3 : 2;
    }
#endif
    set_in_use = usable_sets - 1;
}

static PyObject *list_instruction_sets(PyObject *module, PyObject *unused) {
    const char *format[] = {"[s]", "[ss]", "[sss]"}, *const *names = INSTRUCTION_SETS;
    return Py_BuildValue(format[usable_sets - 1], names[0], names[1], names[2]);
}

static PyObject *use(PyObject *module, PyObject *name) {
    for (int i = 0; i < usable_sets; i++) {
        if (PyUnicode_Check(name) && !PyUnicode_CompareWithASCIIString(name, INSTRUCTION_SETS[i])) {
            set_in_use = i;
            return Py_NewRef(Py_None);
        }
    }
    return PyErr_Format(PyExc_ValueError, "this processor cannot run %R", name);
}
