/* The GPU kernels that mix, gather, scatter and scan. kernels.py describes their arguments.

   They add the inputs in the same order as the CPU kernel, in float32 or wider. The file includes no
   header, so that NVRTC can compile it without a CUDA toolkit. */

#define MAX_INPUTS 128   /* kernels.py relies on these two values. */
#define BLOCK_ITEMS 8192 /* One block of threads handles this many values of one tensor. */
#define UNROLL 4         /* Each thread handles this many vectors at once, so that its loads overlap. */

typedef unsigned long long count_t;

/* One of several tensors that count as one flat array, in which it begins at `start`. */
struct Piece { count_t address, start, items, first_block; };

struct Job {
    const void *inputs[MAX_INPUTS];
    double weights[MAX_INPUTS];
    double divisor;
    count_t count;     /* The number of inputs. */
    count_t addresses; /* The bitwise OR of their addresses, which shows their alignment. */
    count_t adds;      /* Whether the result is added to the output, wherever it is finite. */
    count_t flat, items;
    const Piece *table;
    count_t pieces;
};

struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };
typedef float float32;
typedef double float64;

template <typename T, int ITEMS> struct alignas(ITEMS * sizeof(T)) Vector { T items[ITEMS]; };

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

template <typename Wide> __device__ inline bool is_finite(Wide x) { return x - x == 0; }

/* Each of the structs below handles RUNS vectors of ITEMS values, which lie a block's width
   apart. `at` is the index of the first vector. */

template <typename Out, typename In> struct Mixer {
    const Job &job;
    Out *out;
    count_t offset; /* Where `out` begins in the inputs. */

    template <int ITEMS, int RUNS> __device__ inline void run(count_t at) const {
        typedef decltype(widen(*out)) Wide;
        Vector<Out, ITEMS> *outs = (Vector<Out, ITEMS> *)out + at, results[RUNS];
        Wide sums[RUNS][ITEMS];
        if (job.adds)
#pragma unroll
            for (int run = 0; run < RUNS; run++) results[run] = outs[run * blockDim.x];
        for (int i = 0; i < (int)job.count; i++) {
            const Vector<In, ITEMS> *input = (const Vector<In, ITEMS> *)((const In *)job.inputs[i] + offset) + at;
            const Wide weight = (Wide)job.weights[i];
            Vector<In, ITEMS> vectors[RUNS];
#pragma unroll
            for (int run = 0; run < RUNS; run++) vectors[run] = input[run * blockDim.x];
#pragma unroll
            for (int run = 0; run < RUNS; run++)
#pragma unroll
                for (int item = 0; item < ITEMS; item++) {
                    const Wide term = widen(vectors[run].items[item]) * weight;
                    sums[run][item] = i ? sums[run][item] + term : term;
                }
        }
        const Wide divisor = (Wide)job.divisor;
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            if (divisor != 1)
#pragma unroll
                for (int item = 0; item < ITEMS; item++) sums[run][item] /= divisor;
            if (job.adds)
#pragma unroll
                for (int item = 0; item < ITEMS; item++) {
                    const Wide change = is_finite(sums[run][item]) ? sums[run][item] : 0;
                    sums[run][item] = change + widen(results[run].items[item]);
                }
#pragma unroll
            for (int item = 0; item < ITEMS; item++) narrow(results[run].items[item], sums[run][item]);
            outs[run * blockDim.x] = results[run];
        }
    }
};

template <typename Out, typename In> struct Copier {
    Out *out;
    const In *in;

    template <int ITEMS, int RUNS> __device__ inline void run(count_t at) const {
        Vector<In, ITEMS> vectors[RUNS];
#pragma unroll
        for (int run = 0; run < RUNS; run++) vectors[run] = ((const Vector<In, ITEMS> *)in)[at + run * blockDim.x];
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            Vector<Out, ITEMS> result;
#pragma unroll
            for (int item = 0; item < ITEMS; item++) narrow(result.items[item], widen(vectors[run].items[item]));
            ((Vector<Out, ITEMS> *)out)[at + run * blockDim.x] = result;
        }
    }
};

template <typename T> struct Scanner {
    const T *in;
    float *flag;

    template <int ITEMS, int RUNS> __device__ inline void run(count_t at) const {
        Vector<T, ITEMS> vectors[RUNS];
        bool are_finite = true;
#pragma unroll
        for (int run = 0; run < RUNS; run++) vectors[run] = ((const Vector<T, ITEMS> *)in)[at + run * blockDim.x];
#pragma unroll
        for (int run = 0; run < RUNS; run++)
#pragma unroll
            for (int item = 0; item < ITEMS; item++) are_finite &= is_finite(widen(vectors[run].items[item]));
        if (!are_finite) *flag = 1; /* All threads write the same value, so their order is of no concern. */
    }
};

template <typename T> struct Clearer {
    T *out;

    template <int ITEMS, int RUNS> __device__ inline void run(count_t at) const {
#pragma unroll
        for (int run = 0; run < RUNS; run++) ((Vector<T, ITEMS> *)out)[at + run * blockDim.x] = {};
    }
};

/* Runs the work on this thread's share of the vectors from `start` to `stop`. */
template <int ITEMS, typename Work> __device__ inline void run_range(const Work &work, count_t start, count_t stop) {
    count_t at = start + threadIdx.x;
#pragma unroll 1
    for (; at + (UNROLL - 1) * blockDim.x < stop; at += UNROLL * blockDim.x) work.template run<ITEMS, UNROLL>(at);
#pragma unroll 1
    for (; at < stop; at += blockDim.x) work.template run<ITEMS, 1>(at);
}

/* Runs the work on this block's values of a tensor: in vectors, as far as the addresses allow. */
template <typename Out, typename In, typename Work>
__device__ inline void run_block(const Work &work, const Piece &piece, count_t out, count_t in) {
    const int ITEMS = 16 / (sizeof(Out) > sizeof(In) ? sizeof(Out) : sizeof(In));
    count_t start = (blockIdx.x - piece.first_block) * BLOCK_ITEMS;
    const count_t stop = start + BLOCK_ITEMS < piece.items ? start + BLOCK_ITEMS : piece.items;
    if (out % (ITEMS * sizeof(Out)) == 0 && in % (ITEMS * sizeof(In)) == 0) {
        run_range<ITEMS>(work, start / ITEMS, stop / ITEMS);
        start = stop - stop % ITEMS;
    }
    run_range<1>(work, start, stop);
}

/* Returns the tensor that this block works on. Without a table, that is the flat array. */
__device__ inline Piece piece_of_block(const Job &job) {
    if (!job.pieces) return Piece{job.flat, 0, job.items, 0};
    unsigned low = 0, high = job.pieces;
    while (high - low > 1) {
        const unsigned middle = (low + high) / 2;
        if (job.table[middle].first_block <= blockIdx.x) low = middle;
        else high = middle;
    }
    return job.table[low];
}

template <typename Out, typename In> __device__ inline void mix(const Job &job) {
    const Piece piece = piece_of_block(job);
    const Mixer<Out, In> mixer = {job, (Out *)piece.address, piece.start};
    run_block<Out, In>(mixer, piece, piece.address, job.addresses | piece.start * sizeof(In));
}

template <typename Out, typename In> __device__ inline void gather(const Job &job) {
    const Piece piece = piece_of_block(job);
    const Copier<Out, In> copier = {(Out *)job.flat + piece.start, (const In *)piece.address};
    run_block<Out, In>(copier, piece, (count_t)copier.out, piece.address);
}

/* For these two kernels, `job.flat` is the address of a flag. */

template <typename T> __device__ inline void scan(const Job &job) {
    const Piece piece = piece_of_block(job);
    run_block<T, T>(Scanner<T>{(const T *)piece.address, (float *)job.flat}, piece, 0, piece.address);
}

template <typename T> __device__ inline void clear(const Job &job) {
    if (!*(const float *)job.flat) return;
    const Piece piece = piece_of_block(job);
    run_block<T, T>(Clearer<T>{(T *)piece.address}, piece, piece.address, 0);
}

/* The first input is a flag. If it is set, the flat bytes become the second input, or zeros. */
extern "C" __global__ void replace_uint8_uint8(const Job job) {
    if (!*(const float *)job.inputs[0]) return;
    const unsigned char *substitute = (const unsigned char *)job.inputs[1];
    for (count_t at = blockIdx.x * blockDim.x + threadIdx.x; at < job.items; at += gridDim.x * blockDim.x)
        ((unsigned char *)job.flat)[at] = substitute ? substitute[at] : 0;
}

#define FLAG_KERNELS(T)                                                        \
    extern "C" __global__ void scan_##T##_##T(const Job job) { scan<T>(job); } \
    extern "C" __global__ void clear_##T##_##T(const Job job) { clear<T>(job); }

FLAG_KERNELS(float32)
FLAG_KERNELS(float64)
FLAG_KERNELS(float16)
FLAG_KERNELS(bfloat16)

#define KERNELS(Out, In)                                                                      \
    extern "C" __global__ void mix_##Out##_##In(const Job job) { mix<Out, In>(job); }         \
    extern "C" __global__ void gather_##Out##_##In(const Job job) { gather<Out, In>(job); }

KERNELS(float32, float32)
KERNELS(float64, float64)
KERNELS(float16, float16)
KERNELS(bfloat16, bfloat16)
KERNELS(float32, float16)
KERNELS(float32, bfloat16)
KERNELS(float16, float32)
KERNELS(bfloat16, float32)
