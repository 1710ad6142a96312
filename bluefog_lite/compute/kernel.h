/* The C interface to the mixing kernel. The _kernel module exports a `kernel_function` as a capsule
 * with the name below, so that other C extensions can call it without going through Python. */

#include <stddef.h>
#include <stdint.h>

#define KERNEL_CAPSULE "run"

enum dtype { FLOAT32, FLOAT64, BFLOAT16, FLOAT16, BYTES /* can only be copied */, DTYPES };
static const size_t ITEM_SIZE[DTYPES] = {4, 8, 2, 2, 1};

/* One job for the kernel: out = sum(weights[i] * inputs[i]) / divisor, over `count` inputs. */
struct mix {
    enum dtype dtype;
    char *out; /* It may be one of the inputs, but must not otherwise overlap them. */
    const char **inputs;
    const double *weights;
    size_t count;
    double divisor;
    int bypass_cache; /* Whether to write `out` with non-temporal stores. */
    /* A job of type BYTES can also check for NaN and infinity. If `out` is NULL, it only checks. */
    uint64_t exponents; /* A mask of the exponent bits of all numbers within 8 bytes. */
    int *found_nonfinite;
    int drops_nonfinite; /* Whether the sum of all but the last input counts as 0 unless finite. */
};

/* Runs a job on buffers of `bytes` bytes. The caller holds the GIL, which a long job releases. */
typedef void kernel_function(const struct mix *, size_t bytes, int threads);
