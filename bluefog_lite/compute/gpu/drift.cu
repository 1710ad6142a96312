/* The GPU kernels of the drift correction. optim/corrections/drift.py has their equations.

   One launch covers all parameters. Each has a row of three float32 tensors and three numbers. */

#define BLOCK_ITEMS 8192 /* As in mix.cu. */
#define UNROLL 8         /* Each thread loads this many values at once. */

typedef unsigned long long count_t;

struct Row { float *tensors[3]; count_t items, first_block; double numbers[3]; };
struct Job { const Row *table; count_t rows; };

__device__ inline float finite_part(float x) { return x - x == 0 ? x : 0; }
__device__ inline float clamp(float x, float limit) { return x > limit ? limit : x < -limit ? -limit : x; }

/* Lets `work` change the first tensor, and either read or write the third. A missing one is zero. */
template <bool WRITES_THIRD, typename Work> __device__ inline void for_each_value(const Job &job, Work work) {
    const Row *found = job.table;
    for (count_t left = job.rows; left > 1; left -= left / 2)
        if (found[left / 2].first_block <= blockIdx.x) found += left / 2;
    const Row row = *found;
    const float a = row.numbers[0], b = row.numbers[1], c = row.numbers[2];
    const count_t start = (blockIdx.x - row.first_block) * BLOCK_ITEMS;
    const unsigned count = row.items - start < BLOCK_ITEMS ? row.items - start : BLOCK_ITEMS;
#pragma unroll 1
    for (unsigned at = threadIdx.x; at < count; at += UNROLL * blockDim.x) {
        float first[UNROLL], second[UNROLL], third[UNROLL];
#pragma unroll
        for (int k = 0; k < UNROLL; k++) {
            const unsigned i = at + k * blockDim.x;
            if (i >= count) continue;
            first[k] = row.tensors[0][start + i], second[k] = row.tensors[1][start + i];
            third[k] = !WRITES_THIRD && row.tensors[2] ? row.tensors[2][start + i] : 0;
        }
#pragma unroll
        for (int k = 0; k < UNROLL; k++) {
            const unsigned i = at + k * blockDim.x;
            if (i >= count) continue;
            work(first[k], second[k], third[k], a, b, c);
            row.tensors[0][start + i] = first[k];
            if (WRITES_THIRD) row.tensors[2][start + i] = third[k];
        }
    }
}

extern "C" __global__ void correct_gradient(const Job job) {
    for_each_value<true>(job, [](float &gradient, float correction, float &part, float sign, float largest, float) {
        part = clamp(correction, largest * (gradient < 0 ? -gradient : gradient));
        gradient -= sign * part;
    });
}

extern "C" __global__ void correct_parameter(const Job job) {
    for_each_value<false>(job, [](float &x, float correction, float part, float factor, float limit, float) {
        x += factor * clamp(finite_part(correction - part), limit);
    });
}

extern "C" __global__ void learn(const Job job) {
    for_each_value<false>(job, [](float &correction, float now, float old, float factor, float limit, float decay) {
        correction = decay * correction + factor * clamp(finite_part(now - old), limit);
    });
}
