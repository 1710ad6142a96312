/* The mixing kernel for GPUs: out = sum(weights[i] * inputs[i]) / divisor, in float32 or wider.

   It adds the inputs in the same order as the CPU kernel. It includes no header, so that NVRTC can
   compile it without a CUDA toolkit. Pointers are 16-byte aligned, and `out` may be an input. */

#define MAX_INPUTS 128 /* gpu.py relies on both of these values. */
#define UNROLL 4        /* Each thread mixes this many vectors, so that its loads overlap. */

typedef unsigned long long count_t;

struct Terms {
    const void *inputs[MAX_INPUTS];
    double weights[MAX_INPUTS];
    double divisor;
    count_t count;
};

struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };

template <typename T> struct alignas(16) Vector { T items[16 / sizeof(T)]; };

#ifdef __CUDACC__
__device__ inline float widen(float16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

__device__ inline void narrow(float16 &to, float x) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(x));
}
#else /* The tests also compile this file for a CPU, and supply these two functions. */
float widen(float16 x);
void narrow(float16 &to, float x);
#endif

__device__ inline float widen(bfloat16 x) { return __uint_as_float((unsigned)x.bits << 16); }
__device__ inline float widen(float x) { return x; }
__device__ inline double widen(double x) { return x; }

__device__ inline void narrow(bfloat16 &to, float x) { /* Round to nearest, ties to even. */
    unsigned bits = __float_as_uint(x);
    to.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
__device__ inline void narrow(float &to, float x) { to = x; }
__device__ inline void narrow(double &to, double x) { to = x; }

/* Mixes RUNS packs that lie `stride` packs apart. A pack is a 16-byte Vector or a Single item. */
template <typename T, typename Wide, typename Pack, int RUNS>
__device__ inline void mix_packs(void *out, const Terms &terms, count_t first, count_t stride) {
    const int ITEMS = sizeof(Pack) / sizeof(T);
    Wide sums[RUNS][ITEMS];
    for (int i = 0; i < (int)terms.count; i++) {
        const Wide weight = (Wide)terms.weights[i];
        Pack packs[RUNS];
#pragma unroll
        for (int run = 0; run < RUNS; run++)
            packs[run] = ((const Pack *)terms.inputs[i])[first + run * stride];
#pragma unroll
        for (int run = 0; run < RUNS; run++)
#pragma unroll
            for (int item = 0; item < ITEMS; item++) {
                const Wide term = widen(packs[run].items[item]) * weight;
                sums[run][item] = i ? sums[run][item] + term : term;
            }
    }
    const Wide divisor = (Wide)terms.divisor;
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
        Pack pack;
        if (divisor != 1)
#pragma unroll
            for (int item = 0; item < ITEMS; item++) sums[run][item] /= divisor;
#pragma unroll
        for (int item = 0; item < ITEMS; item++) narrow(pack.items[item], sums[run][item]);
        ((Pack *)out)[first + run * stride] = pack;
    }
}

template <typename T> struct Single { T items[1]; };

/* Mixes this thread's vectors. Block 0 also mixes the last items, which do not fill a vector. */
template <typename T, typename Wide>
__device__ inline void mix(void *out, const Terms &terms, count_t items) {
    const count_t per_vector = 16 / sizeof(T), vectors = items / per_vector;
    const count_t first = (count_t)blockIdx.x * blockDim.x * UNROLL + threadIdx.x;
    if (first + (UNROLL - 1) * blockDim.x < vectors)
        mix_packs<T, Wide, Vector<T>, UNROLL>(out, terms, first, blockDim.x);
    else
        for (count_t at = first; at < vectors; at += blockDim.x)
            mix_packs<T, Wide, Vector<T>, 1>(out, terms, at, 0);
    if (blockIdx.x == 0 && threadIdx.x < items % per_vector)
        mix_packs<T, Wide, Single<T>, 1>(out, terms, vectors * per_vector + threadIdx.x, 0);
}

#define KERNEL(name, T, Wide)                                                       \
    extern "C" __global__ void name(void *out, const Terms terms, count_t items) { \
        mix<T, Wide>(out, terms, items);                                            \
    }

KERNEL(mix_float32, float, float)
KERNEL(mix_float64, double, double)
KERNEL(mix_float16, float16, float)
KERNEL(mix_bfloat16, bfloat16, float)
