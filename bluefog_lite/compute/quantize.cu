/* The GPU kernels for the messages of quantizer.py. They give the same bits as quantize.h.

   One warp works on one block of values, and lane l holds the values l, l + 32, l + 64 and so on.
   A byte of codes then belongs to a single lane. The file includes no header, so that NVRTC can
   compile it without a CUDA toolkit. */

#define BLOCK 256
#define PER_LANE 8
#define HEADER_BYTES 8
#define UPPER_HALF 0xffff0000u
#define MAGNITUDE 0x7fffffffu
#define ALL_LANES 0xffffffffu

typedef unsigned long long count_t;

/* The block that this thread's warp works on, and the places of its data in a message. */
template <int BITS> struct Place {
    unsigned lane, count;
    count_t start, peak, codes, step;

    __device__ Place(count_t length, unsigned size) {
        const count_t block = ((count_t)blockIdx.x * blockDim.x + threadIdx.x) / 32;
        const count_t blocks = (length + size - 1) / size;
        lane = threadIdx.x % 32, start = block * size;
        count = start >= length ? 0 : length - start < size ? length - start : size;
        peak = HEADER_BYTES + 4 * block;
        codes = HEADER_BYTES + 4 * blocks + 32 * BITS * block;
        step = HEADER_BYTES + (4 + 32 * BITS) * blocks + 2 * block;
    }
};

template <int BITS> __device__ inline unsigned code_of(float value, float step) {
    if (BITS == 1) return value >= 0;
    const float half = (1 << BITS) / 2, highest = 2 * half - 1;
    float code = value / step + half;
    code = code > 0 ? code : 0;
    return (int)(code < highest ? code : highest);
}

template <int BITS>
__device__ inline void encode(const float *x, const float *reference, unsigned char *message,
                              count_t length, unsigned size) {
    const Place<BITS> at(length, size);
    if (!at.count) return;
    /* A key orders values by their magnitude in bfloat16, and then puts the lower index first. Its
       lowest bit carries the sign along. */
    count_t key = 0;
    unsigned checksum = 0;
    float values[PER_LANE];
    for (unsigned first = 0; first < at.count; first += BLOCK) { /* Codes have only one turn. */
#pragma unroll
        for (int k = 0; k < PER_LANE; k++) {
            const unsigned i = first + at.lane + 32 * k;
            const float old = i < at.count ? reference[at.start + i] : 0;
            values[k] = i < at.count ? x[at.start + i] - old : 0;
            checksum += __float_as_uint(old) & MAGNITUDE;
            const unsigned bits = __float_as_uint(values[k]);
            const count_t own = (count_t)((bits & UPPER_HALF & MAGNITUDE) | (0xffff - i)) << 1 | bits >> 31;
            key = own > key ? own : key;
        }
    }
    for (int distance = 16; distance; distance /= 2) {
        const count_t other = __shfl_xor_sync(ALL_LANES, key, distance);
        key = other > key ? other : key;
        checksum += __shfl_xor_sync(ALL_LANES, checksum, distance);
    }
    const unsigned index = 0xffff - (key >> 1 & 0xffff), magnitude = key >> 1 & UPPER_HALF;
    if (at.lane == 0) {
        *(unsigned *)(message + at.peak) = (unsigned)(key & 1) << 31 | magnitude | index;
        atomicAdd((unsigned *)message, checksum);
    }
    if (!BITS) return;

    float step = __uint_as_float(magnitude) / (float)((1 << BITS) / 2);
    if (BITS <= 2) {
        float sums[PER_LANE];
#pragma unroll
        for (int k = 0; k < PER_LANE; k++)
            sums[k] = at.lane + 32 * k == index ? 0 : __uint_as_float(__float_as_uint(values[k]) & MAGNITUDE);
        float sum = ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]));
        for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        step = sum / at.count * (BITS == 1 ? 2 : 1.25f);
    }
    step = __uint_as_float(__float_as_uint(step) & UPPER_HALF);
    if (at.lane == 0) *(unsigned short *)(message + at.step) = __float_as_uint(step) >> 16;
#pragma unroll
    for (int j = 0; j < BITS; j++) {
        unsigned byte = 0;
#pragma unroll
        for (int shift = 0; shift < 8; shift += BITS) byte |= code_of<BITS>(values[j + shift], step) << shift;
        message[at.codes + 32 * j + at.lane] = byte;
    }
}

/* Returns the value with an index in this warp's block. */
template <int BITS>
__device__ inline float decode(const unsigned char *message, const Place<BITS> &at, unsigned i) {
    const unsigned peak = *(const unsigned *)(message + at.peak), width = BITS ? 32 * BITS : 1;
    if (i == (peak & 0xffff)) return __uint_as_float(peak & UPPER_HALF);
    if (!BITS) return 0;
    const float step = __uint_as_float((unsigned)*(const unsigned short *)(message + at.step) << 16);
    const int code = message[at.codes + i % width] >> (i / width * BITS) & ((1 << BITS) - 1);
    return (code - ((1 << BITS) / 2 - 0.5f)) * step;
}

template <int BITS>
__device__ inline void apply(float *change, float *reference, const unsigned char *own,
                             const unsigned char *other, count_t length, unsigned size, float weight) {
    const Place<BITS> at(length, size);
    for (unsigned i = at.lane; i < at.count; i += 32) {
        const float mine = decode(own, at, i), theirs = decode(other, at, i);
        change[at.start + i] = (theirs - mine) * weight;
        reference[at.start + i] += (mine + theirs) * 0.5f;
    }
}

#define KERNELS(BITS)                                                                              \
    extern "C" __global__ void encode_##BITS(const float *x, const float *reference,               \
                                             unsigned char *message, count_t length,               \
                                             unsigned size, float) {                               \
        encode<BITS>(x, reference, message, length, size);                                         \
    }                                                                                              \
    extern "C" __global__ void apply_##BITS(float *change, float *reference,                       \
                                            const unsigned char *own, const unsigned char *other,  \
                                            count_t length, unsigned size, float weight) {         \
        apply<BITS>(change, reference, own, other, length, size, weight);                          \
    }

KERNELS(0)
KERNELS(1)
KERNELS(2)
KERNELS(4)
KERNELS(8)
