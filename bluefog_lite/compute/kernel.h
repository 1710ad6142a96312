/* What other C modules need to call the mixing kernel, which they find in this capsule. */

#include <stddef.h>
#include <stdint.h>

#define KERNEL_CAPSULE "run"

enum dtype { FLOAT32, FLOAT64, BFLOAT16, FLOAT16, BYTES /* only copied */, DTYPES };
static const size_t ITEM_SIZE[DTYPES] = {4, 8, 2, 2, 1};

struct mix {
    enum dtype dtype;
    char *out; /* may be one of the inputs, but must not otherwise overlap them */
    const char **inputs;
    const double *weights;
    size_t count;
    double divisor;
    int bypass_cache;
    /* A copy of BYTES can look for NaN and infinity as it goes. Without `out` it only looks. */
    uint64_t exponents; /* the exponent bits of the numbers in any 8 bytes */
    int *found_nonfinite;
};

/* Call it with the GIL, which it releases for long work. */
typedef void kernel_function(const struct mix *, size_t bytes, int threads);
