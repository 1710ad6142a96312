/* The loops for the messages that __init__.py describes. Each passes over memory once.
 *
 * They are plain loops over one block, which the compiler turns into vector instructions. */

#include "../quantize.h"

#define GROUP 16
#define ALL_GROUPS 0xffffu
#define NOT_A_NUMBER 0x7fc00000u
#define EACH(i) for (int i = 0; i < BLOCK; i++)

/* One tensor of many. Its `start` counts the values before it, with their padding. */
struct piece {
    float *values;
    uint64_t start, items;
};

/* This is `_JOB` of __init__.py, which explains the fields. */
struct rotation {
    const struct piece *table;
    int16_t *reference;
    float *errors;
    const uint8_t *given, *own;
    uint8_t *out;
    uint64_t pieces, blocks, first, count, given_bits, bits, seed;
    double divisor, spacing;
};

INLINE size_t row_bytes(int bits) { return 4 + 32 * bits; }
INLINE uint32_t header_of(const uint8_t *row) { return *(const uint32_t *)row; }
INLINE float step_of(const uint8_t *row) { return to_float(header_of(row) & UPPER_HALF); }

/* Multiplies a block by its random signs, and by a factor. */
INLINE void flip(const struct rotation *job, size_t block, float factor, const float *restrict in,
                 float *restrict out) {
    const uint32_t base = job->seed + 32 * (job->first + block);
    for (uint32_t lane = 0; lane < 32; lane++) {
        uint32_t hash = base + lane;
        hash = (hash ^ hash >> 16) * 0x21f0aaadu;
        hash = (hash ^ hash >> 15) * 0x735a2d97u;
#pragma GCC unroll 8
        for (int k = 0; k < 8; k++)
            out[lane + 32 * k] = to_float(to_bits(in[lane + 32 * k] * factor) ^ (hash << k & ~MAGNITUDE));
    }
}

INLINE void butterflies(const float *restrict in, float *restrict out) {
    for (int i = 0; i < BLOCK / 2; i++) {
        out[i] = in[2 * i] + in[2 * i + 1];
        out[i + BLOCK / 2] = in[2 * i] - in[2 * i + 1];
    }
}

/* In this form all eight stages are alike, so those within a vector need no code of their own. */
INLINE void hadamard(float *values) {
    float between[BLOCK];
    for (int turn = 0; turn < 4; turn++) butterflies(values, between), butterflies(between, values);
}

/* Returns the sum of a block, which it overwrites. */
INLINE float sum_by_halves(float *terms) {
#pragma GCC unroll 8
    for (int half = BLOCK / 2; half; half /= 2)
        for (int i = 0; i < half; i++) terms[i] += terms[i + half];
    return terms[0];
}

INLINE uint32_t groups_in_use(const float *values) {
    union { uint8_t flags[BLOCK]; uint64_t words[BLOCK / 8]; } used;
    EACH(i) used.flags[i] = values[i] != 0;
    uint32_t groups = 0;
#pragma GCC unroll 16
    for (int g = 0; g < BLOCK / GROUP; g++) groups |= !!(used.words[2 * g] | used.words[2 * g + 1]) << g;
    return groups;
}

INLINE void pack_codes(const int32_t *restrict codes, uint8_t *restrict bytes, const int bits) {
    for (int j = 0; j < 32 * bits; j++) {
        int32_t byte = 0;
#pragma GCC unroll 8
        for (int k = 0; k < 8 / bits; k++) byte |= codes[j + k * 32 * bits] << (k * bits);
        bytes[j] = byte;
    }
}

INLINE void unpack_levels(const uint8_t *restrict bytes, float *restrict levels, const int bits) {
    const float middle = (1 << (bits - 1)) - 0.5f;
    for (int j = 0; j < 32 * bits; j++) {
        const int32_t byte = bytes[j];
#pragma GCC unroll 8
        for (int k = 0; k < 8 / bits; k++)
            levels[j + k * 32 * bits] = (byte >> (k * bits) & ((1 << bits) - 1)) - middle;
    }
}

/* Each number of bits gets its own copy of a loop, in which that number is a constant. */
#define WITH_CONSTANT(bits, loop, in, out) \
    (bits == 1 ? loop(in, out, 1) : bits == 2 ? loop(in, out, 2) : bits == 4 ? loop(in, out, 4) : loop(in, out, 8))

/* Writes the row for a rotated block. */
INLINE void write_row(const struct rotation *job, const float *values, uint32_t groups, uint8_t *row) {
    const float half = 1 << (job->bits - 1), highest = 2 * half - 1, middle = half - 0.5f;
    const int shrinks = job->reference || job->errors;
    float products[BLOCK], squares[BLOCK];
    int32_t codes[BLOCK];
    EACH(i) products[i] = to_float(to_bits(values[i]) & MAGNITUDE);
    const float unit = sum_by_halves(products) * (float)job->spacing;
    const float inverse = unit < 0x1p-120f ? 0 : 1 / unit;
    EACH(i) {
        const float scaled = values[i] * inverse, place = scaled + half > 0 ? scaled + half : 0;
        codes[i] = (int32_t)(place < highest ? place : highest);
        const float level = codes[i] - middle, squared = shrinks ? level : scaled;
        products[i] = scaled * level, squares[i] = squared * squared;
    }
    const float product = sum_by_halves(products), square = sum_by_halves(squares);
    const float step = unit < 0x1p-120f ? 0 : unit * (shrinks ? product / square : square / product);
    const uint32_t rounded = step - step == 0 ? (to_bits(step) + 0x8000) & UPPER_HALF : NOT_A_NUMBER;
    *(uint32_t *)row = rounded | groups;
    WITH_CONSTANT(job->bits, pack_codes, codes, row + 4);
}

/* Writes the values that a row stands for. */
INLINE void read_row(const struct rotation *job, size_t block, const uint8_t *rows, float *values) {
    const uint8_t *row = rows + block * row_bytes(job->bits);
    float levels[BLOCK];
    WITH_CONSTANT(job->bits, unpack_levels, row + 4, levels);
    hadamard(levels);
    flip(job, block, step_of(row), levels, values);
    for (uint32_t unused = ~header_of(row) & ALL_GROUPS; unused; unused &= unused - 1)
        memset(values + GROUP * __builtin_ctz(unused), 0, GROUP * sizeof *values);
}

INLINE void encode_block(const struct rotation *job, size_t block, const float *x, size_t count) {
    float padded[BLOCK], values[BLOCK];
    if (count < BLOCK) memset(padded, 0, sizeof padded);
    if (job->reference) {
        widen(job->reference, block * BLOCK, count, padded);
        for (size_t i = 0; i < count; i++) padded[i] = finite_part(x[i] - padded[i]);
        x = padded;
    } else if (count < BLOCK) {
        x = memcpy(padded, x, count * sizeof *x);
    }
    const uint32_t groups = job->reference ? ALL_GROUPS : groups_in_use(x);
    flip(job, block, 1.0f / BLOCK, x, values);
    hadamard(values);
    write_row(job, values, groups, job->out + block * row_bytes(job->bits));
}

INLINE void decode_block(const struct rotation *job, size_t block, float *restrict x, size_t count) {
    float mean[BLOCK], own[BLOCK];
    read_row(job, block, job->given, !job->reference && count == BLOCK ? x : mean);
    if (job->reference) {
        float reference[BLOCK];
        if (count < BLOCK) memset(reference, 0, sizeof reference);
        widen(job->reference, block * BLOCK, count, reference);
        read_row(job, block, job->own, own);
        for (size_t i = 0; i < count; i++) {
            x[i] += finite_part(mean[i] - own[i]);
            reference[i] += finite_part(mean[i]);
        }
        narrow(job->reference + block * BLOCK, BLOCK, reference);
    } else if (count < BLOCK) {
        memcpy(x, mean, count * sizeof *x);
    }
}

INLINE void average_block(const struct rotation *job, size_t block) {
    float values[BLOCK] = {0}, levels[BLOCK];
    float *errors = job->errors ? job->errors + block * BLOCK : NULL;
    uint8_t *out = job->out + block * row_bytes(job->bits);
    uint32_t groups = 0;
    if (errors) flip(job, block, 1.0f / BLOCK, errors, values), hadamard(values);
    for (size_t sender = 0; sender < job->count; sender++) {
        const uint8_t *row = job->given + (sender * job->blocks + block) * row_bytes(job->given_bits);
        const float step = step_of(row) / (float)job->divisor;
        WITH_CONSTANT(job->given_bits, unpack_levels, row + 4, levels);
        EACH(i) values[i] += levels[i] * step;
        groups |= header_of(row) & ALL_GROUPS;
    }
    write_row(job, values, groups, out);
    if (errors) {
        WITH_CONSTANT(job->bits, unpack_levels, out + 4, levels);
        EACH(i) values[i] = finite_part(values[i] - levels[i] * step_of(out));
        hadamard(values);
        flip(job, block, 1, values, errors);
    }
}

#define FOR_THE_TENSORS(function, job)                                                \
    for (const struct piece *x = job->table; x < job->table + job->pieces; x++)       \
        for (size_t at = 0; at < x->items; at += BLOCK)                               \
            function(job, (x->start + at) / BLOCK, x->values + at, smaller(BLOCK, x->items - at));

#define DEFINE_ROTATIONS(name, attributes)                                                   \
    attributes static void encode_##name(const struct rotation *restrict job) {              \
        FOR_THE_TENSORS(encode_block, job)                                                   \
    }                                                                                        \
    attributes static void decode_##name(const struct rotation *restrict job) {              \
        FOR_THE_TENSORS(decode_block, job)                                                   \
    }                                                                                        \
    attributes static void average_##name(const struct rotation *restrict job) {             \
        for (size_t block = 0; block < job->blocks; block++) average_block(job, block);      \
    }
