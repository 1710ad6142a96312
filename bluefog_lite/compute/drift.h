/* The drift correction's kernels for the host. They give the same bits as gpu/drift.cu. */

#include <stdint.h>

struct row { float *tensors[3]; uint64_t items, first_block; double numbers[3]; };

enum { CORRECT_GRADIENT, CORRECT_PARAMETER, LEARN };

#define DRIFT_INLINE static inline __attribute__((always_inline))

/* Returns x within the limit. What is not finite counts as 0. */
DRIFT_INLINE float within(float x, float limit) {
    x = x - x == 0 ? x : 0;
    return x > limit ? limit : x < -limit ? -limit : x;
}

DRIFT_INLINE void drift_row(int kernel, const struct row *row, float *restrict third) {
    float *restrict first = row->tensors[0], *restrict second = row->tensors[1];
    const float a = row->numbers[0], b = row->numbers[1], c = row->numbers[2];
    const uint64_t items = row->items;
    for (uint64_t i = 0; kernel == CORRECT_GRADIENT && third && i < items; i++) {
        third[i] = within(second[i], b * __builtin_fabsf(first[i]));
        first[i] -= a * third[i];
    }
    for (uint64_t i = 0; kernel == CORRECT_PARAMETER && i < items; i++)
        first[i] += a * within(second[i] - (third ? third[i] : 0), b);
    for (uint64_t i = 0; kernel == LEARN && i < items; i++)
        first[i] = c * first[i] + a * within(second[i] - (third ? third[i] : 0), b);
}

/* The two calls let the compiler drop the tests for a missing third tensor. */
#define DEFINE_DRIFT(name, attributes)                                       \
    attributes static void drift_##name(int kernel, const struct row *row) { \
        if (row->tensors[2]) drift_row(kernel, row, row->tensors[2]);        \
        else drift_row(kernel, row, 0);                                      \
    }

DEFINE_DRIFT(portable, )
#if defined(__x86_64__)
DEFINE_DRIFT(avx2, __attribute__((target("avx2"))))
DEFINE_DRIFT(avx512, __attribute__((target("avx512f,avx512bw"))))
#endif
