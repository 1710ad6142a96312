/* The GPU kernels for the messages of rotation/__init__.py. They give the same bits as rotate.h.

   A warp works on one block at a time, and lane l holds the values l, l + 32, l + 64 and so on. The
   file includes no header, so that NVRTC can compile it without a CUDA toolkit. */

#define EACH(k) _Pragma("unroll") for (int k = 0; k < 8; k++)
#define ACROSS_LANES(distance) for (int distance = 16; distance; distance /= 2)
#define OTHER_LANE(value, distance) __shfl_xor_sync(0xffffffffu, value, distance)
#define WITH_CONSTANT(bits, given, statement) /* The shifts are much faster if `bits` is known. */ \
    if (given == 4) { const int bits = 4; statement; } else if (given == 8) { const int bits = 8; statement; } \
    else if (given == 2) { const int bits = 2; statement; } else { const int bits = 1; statement; }
#define LANE (threadIdx.x % 32)
#define BLOCKS_PER_WARP 4 /* rotation/__init__.py relies on this value. */
#define ALL_GROUPS 0xffffu
#define SIGN 0x80000000u
#define SMALLEST_UNIT __uint_as_float(7u << 23) /* 2^-120 */
#define UNIT_BITS 8 /* This and the next are as in fixed_point.py. */
#define LARGEST_WORD 32766

typedef unsigned long long count_t;
typedef float Share[8]; /* One lane's values of a block. */

struct Piece { count_t address, start, items, first_block; }; /* As in mix.cu. */

struct Job {
    const Piece *table;
    short *reference;
    float *errors;
    const unsigned char *given, *own;
    unsigned char *out;
    count_t pieces, blocks, first, count, given_bits, bits, seed;
    double divisor, spacing;
};

__device__ inline count_t first_block() { return ((count_t)blockIdx.x * blockDim.x + threadIdx.x) / 32 * BLOCKS_PER_WARP; }
__device__ inline count_t row_start(count_t block, count_t bits) { return block * (4 + 32 * bits); }
__device__ inline unsigned header_of(const unsigned char *row) { return *(const unsigned *)row; }
__device__ inline float step_of(unsigned header) { return __uint_as_float(header & ~ALL_GROUPS); }
__device__ inline unsigned group_of(int k) { return 1u << (2 * k + LANE / 16); }
__device__ inline float finite_part(float x) { return x - x == 0 ? x : 0; }

/* Calls `work` for each of this warp's blocks, with its values and the number of those that its
   tensor has. The compiler drops all checks from the first call. */
template <typename Work> __device__ inline void for_each_block(const Job &job, Work work) {
    const count_t first = first_block();
    const Piece *piece = job.table;
    for (unsigned left = job.pieces; left > 1; left -= left / 2)
        if (piece[left / 2].start <= 256 * first) piece += left / 2;
    for (count_t block = first; block < first + BLOCKS_PER_WARP && block < job.blocks; block++) {
        if (256 * block >= piece->start + piece->items) piece++;
        const count_t offset = 256 * block - piece->start, rest = piece->items - offset;
        if (rest >= 256) work(block, (float *)piece->address + offset, 256u);
        else work(block, (float *)piece->address + offset, (unsigned)rest);
    }
}

/* Reads the first `count` values of a block of the reference. The others become zeros. */
__device__ inline void widen(const short *words, unsigned count, Share values) {
    unsigned exponent = LANE < UNIT_BITS ? (words[LANE] & 1) << LANE : 0;
    ACROSS_LANES(distance) exponent |= OTHER_LANE(exponent, distance);
    EACH(k) values[k] = LANE + 32 * k < count ? words[LANE + 32 * k] * __uint_as_float(exponent << 23) : 0;
}

__device__ inline void narrow(const Share values, short *words) {
    float largest = 0;
    EACH(k) largest = fmaxf(largest, fabsf(values[k]));
    ACROSS_LANES(distance) largest = fmaxf(largest, OTHER_LANE(largest, distance));
    const unsigned top = __float_as_uint(largest) >> 23, exponent = top > 15 ? (top < 254 ? top : 254) - 14 : 1;
    EACH(k) {
        const float units = values[k] * __uint_as_float((254 - exponent) << 23);
        const int word = (int)rintf(fmaxf(fminf(units, LARGEST_WORD), -LARGEST_WORD));
        words[LANE + 32 * k] = k == 0 && LANE < UNIT_BITS ? (word & ~1) | (exponent >> LANE & 1) : word;
    }
}

__device__ inline void flip(const Job &job, count_t block, float factor, Share values) {
    unsigned hash = job.seed + 32 * (job.first + block) + LANE;
    hash = (hash ^ hash >> 16) * 0x21f0aaadu;
    hash = (hash ^ hash >> 15) * 0x735a2d97u;
    EACH(k) values[k] = __uint_as_float(__float_as_uint(values[k] * factor) ^ (hash << k & SIGN));
}

__device__ inline void hadamard(Share values) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const float sign = LANE & distance ? -1 : 1; /* The product is exact, so this rounds once. */
        EACH(k) values[k] = fmaf(sign, values[k], OTHER_LANE(values[k], distance));
    }
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2) {
        EACH(k) if (!(k & distance)) {
            const float low = values[k], high = values[k | distance];
            values[k] = low + high, values[k | distance] = low - high;
        }
    }
}

__device__ inline float sum_by_halves(const Share x) {
    float sum = ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]));
    ACROSS_LANES(distance) sum += OTHER_LANE(sum, distance);
    return sum;
}

__device__ inline float level_of(const unsigned char *row, int bits, int k) {
    const int byte = k & (bits - 1), code = row[4 + 32 * byte + LANE] >> (k - byte) & ((1 << bits) - 1);
    return code - ((1 << (bits - 1)) - 0.5f);
}

__device__ inline void unpack_levels(const unsigned char *row, int given, Share levels) {
    WITH_CONSTANT(bits, given, EACH(k) levels[k] = level_of(row, bits, k))
}

/* Writes the row for a rotated block, and leaves in `values` what the row has dropped. */
__device__ inline void write_row(const Job &job, count_t block, int bits, Share values, unsigned groups) {
    const float half = 1 << (bits - 1), highest = 2 * half - 1;
    const bool shrinks = job.reference || job.errors;
    Share products, squares, levels;
    count_t bytes = 0;
    EACH(k) products[k] = __uint_as_float(__float_as_uint(values[k]) & ~SIGN);
    const float unit = sum_by_halves(products) * (float)job.spacing;
    const float inverse = unit < SMALLEST_UNIT ? 0 : 1 / unit;
    EACH(k) {
        const float scaled = values[k] * inverse, place = scaled + half > 0 ? scaled + half : 0;
        const int code = (int)(place < highest ? place : highest), byte = k & (bits - 1);
        bytes |= (count_t)code << (8 * byte + k - byte);
        levels[k] = code - (half - 0.5f);
        products[k] = scaled * levels[k], squares[k] = shrinks ? levels[k] * levels[k] : scaled * scaled;
    }
    const float product = sum_by_halves(products), square = sum_by_halves(squares);
    const float step = unit < SMALLEST_UNIT ? 0 : unit * (shrinks ? product / square : square / product);
    const unsigned rounded = step - step == 0 ? (__float_as_uint(step) + 0x8000) & ~ALL_GROUPS : 0x7fc00000u;
    unsigned char *row = job.out + row_start(block, bits);
    if (LANE == 0) *(unsigned *)row = rounded | groups;
    for (int byte = 0; byte < bits; byte++) row[4 + 32 * byte + LANE] = bytes >> 8 * byte;
    EACH(k) values[k] = finite_part(values[k] - levels[k] * step_of(rounded));
}

__device__ inline void read_row(const Job &job, count_t block, const unsigned char *rows, Share values) {
    const unsigned char *row = rows + row_start(block, job.bits);
    const unsigned header = header_of(row);
    unpack_levels(row, job.bits, values);
    hadamard(values);
    flip(job, block, step_of(header), values);
    EACH(k) values[k] = header & group_of(k) ? values[k] : 0;
}

__device__ inline void encode_block(const Job &job, count_t block, const float *x, unsigned count) {
    unsigned groups = job.reference ? ALL_GROUPS : 0;
    Share values, reference;
    if (job.reference) widen(job.reference + 256 * block, count, reference);
    EACH(k) {
        const unsigned i = LANE + 32 * k;
        values[k] = i < count ? x[i] : 0;
        if (job.reference) values[k] = finite_part(values[k] - reference[k]);
        if (values[k] != 0) groups |= group_of(k);
    }
    ACROSS_LANES(distance) groups |= OTHER_LANE(groups, distance);
    flip(job, block, 1.0f / 256, values);
    hadamard(values);
    WITH_CONSTANT(bits, job.bits, write_row(job, block, bits, values, groups))
}

__device__ inline void average_block(const Job &job, count_t block) {
    unsigned groups = 0;
    Share values = {0}, levels;
    if (job.errors) {
        EACH(k) values[k] = job.errors[256 * block + LANE + 32 * k];
        flip(job, block, 1.0f / 256, values);
        hadamard(values);
    }
    for (count_t sender = 0; sender < job.count; sender++) {
        const unsigned char *row = job.given + row_start(sender * job.blocks + block, job.given_bits);
        const float step = step_of(header_of(row)) / (float)job.divisor;
        unpack_levels(row, job.given_bits, levels);
        EACH(k) values[k] += levels[k] * step;
        groups |= header_of(row) & ALL_GROUPS;
    }
    WITH_CONSTANT(bits, job.bits, write_row(job, block, bits, values, groups))
    if (job.errors) {
        hadamard(values);
        flip(job, block, 1, values);
        EACH(k) job.errors[256 * block + LANE + 32 * k] = values[k];
    }
}

__device__ inline void decode_block(const Job &job, count_t block, float *x, unsigned count) {
    Share mean, own, reference;
    read_row(job, block, job.given, mean);
    if (job.reference) read_row(job, block, job.own, own);
    if (job.reference) widen(job.reference + 256 * block, count, reference);
    EACH(k) {
        const unsigned i = LANE + 32 * k;
        if (i >= count) continue;
        x[i] = job.reference ? x[i] + finite_part(mean[k] - own[k]) : mean[k];
        if (job.reference) reference[k] += finite_part(mean[k]);
    }
    if (job.reference) narrow(reference, job.reference + 256 * block);
}

extern "C" __global__ void encode(const Job job) {
    for_each_block(job, [&](count_t block, float *x, unsigned count) { encode_block(job, block, x, count); });
}

extern "C" __global__ void average(const Job job) {
    const count_t first = first_block();
    for (count_t block = first; block < first + BLOCKS_PER_WARP && block < job.blocks; block++)
        average_block(job, block);
}

extern "C" __global__ void decode(const Job job) {
    for_each_block(job, [&](count_t block, float *x, unsigned count) { decode_block(job, block, x, count); });
}
