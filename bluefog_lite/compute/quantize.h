/* The loops that encode and apply the messages of quantizer.py, in one pass over memory each.
 *
 * They are plain loops over blocks of a fixed size, which the compiler turns into vector
 * instructions. _quantize.c compiles them once for each instruction set. */

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define BLOCK 256
#define HEADER_BYTES 8
#define UPPER_HALF 0xffff0000u
#define MAGNITUDE 0x7fffffffu
#define INFINITE 0x7f800000u
#define INLINE static inline __attribute__((always_inline))

/* One tensor of many: its address, its offset among all values, and its size, both in bytes. */
struct part {
    uint64_t address, start, bytes;
};

/* The sections of a message. */
struct message {
    uint32_t *peaks;
    uint8_t *codes;
    uint16_t *steps;
};

struct job {
    const struct part *parts;
    float *reference;
    size_t length, block;
    int bits;
    struct message own, other; /* Encoding writes `own`. */
    float weight;
    uint32_t checksum, largest; /* The results of encoding. `largest` is the largest key. */
};

INLINE uint32_t to_bits(float x) { return (union { float f; uint32_t u; }){.f = x}.u; }
INLINE float to_float(uint32_t x) { return (union { uint32_t u; float f; }){.u = x}.f; }
INLINE size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

/* Returns the address of the value at an index, and cuts `*count` to what that tensor still holds.
 * The indices must never decrease, because `job->parts` only moves forward. */
INLINE float *values_at(struct job *job, size_t index, size_t *count) {
    while (job->parts->start + job->parts->bytes <= 4 * index) job->parts++;
    size_t offset = 4 * index - job->parts->start;
    *count = smaller(*count, (job->parts->bytes - offset) / 4);
    return (float *)(uintptr_t)(job->parts->address + offset);
}

/* Keys order values by their magnitude in bfloat16, and then put the lower index first. */
INLINE uint32_t key_of(float value, uint32_t index) {
    return (to_bits(value) & UPPER_HALF & MAGNITUDE) | (0xffff - index);
}

/* Writes `count` differences from the reference to `out`, and adds to the checksum. */
INLINE void subtract(struct job *job, size_t start, size_t count, float *restrict out) {
    uint32_t checksum = 0;
    for (size_t done = 0, run; done < count; done += run) {
        run = count - done;
        const float *x = values_at(job, start + done, &run);
        const float *reference = job->reference + start + done;
        for (size_t i = 0; i < run; i++) {
            out[done + i] = x[i] - reference[i];
            checksum += to_bits(reference[i]) & MAGNITUDE;
        }
    }
    job->checksum += checksum;
}

/* Returns the peak of some values, in the format of a message. `first` is the first index. */
INLINE uint32_t peak_of(struct job *job, const float *values, uint32_t count, uint32_t first) {
    uint32_t key = 0;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t each = key_of(values[i], first + i);
        key = each > key ? each : key;
    }
    if (key > job->largest) job->largest = key;
    uint32_t index = 0xffff - (key & 0xffff);
    return (to_bits(values[index - first]) & UPPER_HALF) | index;
}

/* Returns the sum of a block's magnitudes without its peak, by adding halves. */
INLINE float sum_of_the_rest(const float *values, uint32_t peak_index) {
    float sums[BLOCK];
    for (uint32_t i = 0; i < BLOCK; i++)
        sums[i] = to_float(to_bits(values[i]) & (i == peak_index ? 0 : MAGNITUDE));
#pragma GCC unroll 8
    for (int half = BLOCK / 2; half; half /= 2)
        for (int i = 0; i < half; i++) sums[i] += sums[i + half];
    return sums[0];
}

INLINE uint32_t code_of(float value, float step, const int bits) {
    if (bits == 1) return value >= 0;
    const float half = 1 << (bits - 1), highest = 2 * half - 1;
    float code = value / step + half;
    code = code > 0 ? code : 0; /* This also catches the NaN of a block that is all zeros. */
    return (int32_t)(code < highest ? code : highest);
}

INLINE void encode_blocks(struct job *job, const int bits) {
    const int width = 32 * bits;
    for (size_t b = 0; b * BLOCK < job->length; b++) {
        const size_t count = smaller(BLOCK, job->length - b * BLOCK);
        float values[BLOCK];
        if (count < BLOCK) memset(values, 0, sizeof values);
        subtract(job, b * BLOCK, count, values);
        const uint32_t peak = job->own.peaks[b] = peak_of(job, values, BLOCK, 0);
        float step = to_float(peak & UPPER_HALF & MAGNITUDE) / (1 << (bits - 1));
        if (bits <= 2) step = sum_of_the_rest(values, peak & 0xffff) / count * (bits == 1 ? 2 : 1.25f);
        step = to_float(to_bits(step) & UPPER_HALF);
        job->own.steps[b] = to_bits(step) >> 16;
        uint8_t *codes = job->own.codes + b * width;
        for (int j = 0; j < width; j++) {
            uint32_t byte = 0;
#pragma GCC unroll 8
            for (int k = 0; k < 8 / bits; k++)
                byte |= code_of(values[j + k * width], step, bits) << (k * bits);
            codes[j] = byte;
        }
    }
}

INLINE void decode(struct message message, size_t b, float *restrict values, const int bits) {
    const int width = 32 * bits;
    const float step = to_float((uint32_t)message.steps[b] << 16);
    const float middle = (1 << (bits - 1)) - 0.5f;
    const uint8_t *codes = message.codes + b * width;
    for (int j = 0; j < width; j++) {
        const int32_t byte = codes[j];
#pragma GCC unroll 8
        for (int k = 0; k < 8 / bits; k++)
            values[j + k * width] = ((byte >> (k * bits) & ((1 << bits) - 1)) - middle) * step;
    }
    values[message.peaks[b] % BLOCK] = to_float(message.peaks[b] & UPPER_HALF);
}

INLINE float finite_part(float x) { return x - x == 0 ? x : 0; }

/* Moves `count` values of the tensors and of the reference, given the two decoded messages. */
INLINE void update(struct job *job, size_t start, size_t count, const float *own, const float *other) {
    const float weight = job->weight;
    for (size_t done = 0, run; done < count; done += run) {
        run = count - done;
        float *restrict x = values_at(job, start + done, &run);
        float *restrict reference = job->reference + start + done;
        for (size_t i = 0; i < run; i++) {
            x[i] += finite_part((other[done + i] - own[done + i]) * weight);
            reference[i] += finite_part((own[done + i] + other[done + i]) * 0.5f);
        }
    }
}

INLINE void apply_blocks(struct job *job, const int bits) {
    for (size_t b = 0; b * BLOCK < job->length; b++) {
        float own[BLOCK], other[BLOCK];
        decode(job->own, b, own, bits);
        decode(job->other, b, other, bits);
        update(job, b * BLOCK, smaller(BLOCK, job->length - b * BLOCK), own, other);
    }
}

INLINE void encode_peaks(struct job *job) {
    for (size_t b = 0, start = 0; start < job->length; b++, start += job->block) {
        const size_t count = smaller(job->block, job->length - start);
        uint32_t best = 0;
        for (size_t first = 0; first < count; first += BLOCK) {
            float values[BLOCK];
            const size_t run = smaller(BLOCK, count - first);
            subtract(job, start + first, run, values);
            const uint32_t peak = peak_of(job, values, run, first), mask = UPPER_HALF & MAGNITUDE;
            if (!first || (peak & mask) > (best & mask)) best = peak;
        }
        job->own.peaks[b] = best;
    }
}

INLINE void apply_peaks(struct job *job) {
    for (size_t b = 0, start = 0; start < job->length; b++, start += job->block) {
        const uint32_t own = job->own.peaks[b], other = job->other.peaks[b];
        const size_t i = own & 0xffff, j = other & 0xffff, places[] = {smaller(i, j), i + j - smaller(i, j)};
        for (int k = 0; k < 1 + (i != j); k++) {
            const float mine = places[k] == i ? to_float(own & UPPER_HALF) : 0;
            const float theirs = places[k] == j ? to_float(other & UPPER_HALF) : 0;
            if (places[k] < smaller(job->block, job->length - start))
                update(job, start + places[k], 1, &mine, &theirs);
        }
    }
}

/* Each number of bits gets its own copy of the loops, in which that number is a constant. */
#define FOR_THE_BITS(blocks, peaks, job) \
    switch ((job)->bits) {               \
    case 1: blocks(job, 1); break;       \
    case 2: blocks(job, 2); break;       \
    case 4: blocks(job, 4); break;       \
    case 8: blocks(job, 8); break;       \
    default: peaks(job);                 \
    }

#define DEFINE_VERSION(name, attributes)                    \
    attributes static void encode_##name(struct job *job) { \
        FOR_THE_BITS(encode_blocks, encode_peaks, job)      \
    }                                                       \
    attributes static void apply_##name(struct job *job) {  \
        FOR_THE_BITS(apply_blocks, apply_peaks, job)        \
    }
