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
#define UNIT_BITS 8 /* This and the next are as in fixed_point.py. */
#define LARGEST_WORD 32766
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
    float *reference, *differences;
    int16_t *words; /* If this is set, it holds the reference, in the format of fixed_point.py. */
    size_t length, block;
    int bits;
    struct message own, other; /* Encoding writes `own`. */
    float weight;
    uint32_t checksum, largest; /* The results of encoding. `largest` is the largest key. */
};

INLINE uint32_t to_bits(float x) { return (union { float f; uint32_t u; }){.f = x}.u; }
INLINE float to_float(uint32_t x) { return (union { uint32_t u; float f; }){.u = x}.f; }
INLINE float magnitude(float x) { return __builtin_fabsf(x); }
INLINE size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

/* Returns the address of the value at an index, and cuts `*count` to what that tensor still holds.
 * The indices must never decrease, because `job->parts` only moves forward. */
INLINE float *values_at(struct job *job, size_t index, size_t *count) {
    while (job->parts->start + job->parts->bytes <= 4 * index) job->parts++;
    size_t offset = 4 * index - job->parts->start;
    *count = smaller(*count, (job->parts->bytes - offset) / 4);
    return (float *)(uintptr_t)(job->parts->address + offset);
}

/* Returns the unit of a block of words. */
INLINE float unit_of(const int16_t *words) {
    uint32_t exponent = 0;
    for (int i = 0; i < UNIT_BITS; i++) exponent |= (words[i] & 1) << i;
    return to_float(exponent << 23);
}

/* Writes `count` values of the reference to `out`. They must lie within one block of words. */
INLINE void widen(const int16_t *words, size_t start, size_t count, float *restrict out) {
    const float unit = unit_of(words + start / BLOCK * BLOCK);
    for (size_t i = 0; i < count; i++) out[i] = words[start + i] * unit;
}

/* Stores a block of the reference. The values past `count` must be zeros. */
INLINE void narrow(int16_t *restrict words, size_t count, const float *restrict values) {
    int32_t largest = 0;
    for (int i = 0; i < BLOCK; i++) {
        const int32_t each = to_bits(values[i]) & MAGNITUDE;
        largest = each > largest ? each : largest;
    }
    const uint32_t exponent = largest >> 23 > 15 ? smaller(largest >> 23, 254) - 14 : 1;
    const float factor = to_float((254 - exponent) << 23);
    for (size_t i = 0; i < (count + UNIT_BITS - 1) / UNIT_BITS * UNIT_BITS; i++) {
        float units = values[i] * factor;
        units = units < LARGEST_WORD ? units : LARGEST_WORD;
        units = units > -LARGEST_WORD ? units : -LARGEST_WORD;
        words[i] = to_bits(units + 0x1.8p23f); /* The sum has the rounded value in its low bits. */
    }
    for (int i = 0; i < UNIT_BITS; i++) words[i] = (words[i] & ~1) | (exponent >> i & 1);
}

/* Keys order values by their magnitude in bfloat16, and then put the lower index first. */
INLINE uint32_t key_of(float value, uint32_t index) {
    return (to_bits(value) & UPPER_HALF & MAGNITUDE) | (0xffff - index);
}

/* Writes `count` differences from the reference to `out`, and returns their checksum. They must lie
 * within one tensor and one block of words. */
INLINE uint32_t subtract_run(const struct job *job, const float *x, size_t start, size_t count,
                             float *restrict out) {
    const float unit = job->words ? unit_of(job->words + start / BLOCK * BLOCK) : 0;
    const int16_t *words = job->words;
    uint32_t checksum = 0;
    for (size_t i = 0; i < count; i++) {
        const float reference = words ? words[start + i] * unit : job->reference[start + i];
        out[i] = x[i] - reference;
        checksum += to_bits(reference) & MAGNITUDE;
    }
    return checksum;
}

INLINE void subtract(struct job *job, size_t start, size_t count, float *restrict out) {
    for (size_t done = 0, run; done < count; done += run) {
        run = smaller(count - done, BLOCK - (start + done) % BLOCK);
        const float *x = values_at(job, start + done, &run);
        job->checksum += subtract_run(job, x, start + done, run, out + done);
    }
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
INLINE float sum_of_the_rest(float *values, uint32_t peak_index) {
    float sums[BLOCK / 4];
    const float peak = values[peak_index];
    values[peak_index] = 0;
    for (int i = 0; i < BLOCK / 4; i++)
        sums[i] = (magnitude(values[i]) + magnitude(values[i + BLOCK / 2])) +
                  (magnitude(values[i + BLOCK / 4]) + magnitude(values[i + 3 * BLOCK / 4]));
    values[peak_index] = peak;
#pragma GCC unroll 8
    for (int half = BLOCK / 8; half; half /= 2)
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

/* Moves the block at `start` of the tensors and of the reference, given two decoded messages. */
INLINE void update(struct job *job, size_t start, const float *own, const float *other) {
    const size_t count = smaller(BLOCK, job->length - start);
    const float weight = job->weight;
    float widened[BLOCK], *restrict reference = job->words ? widened : job->reference + start;
    if (count < BLOCK) memset(widened, 0, sizeof widened);
    if (job->words) widen(job->words, start, count, reference);
    for (size_t done = 0, run; done < count; done += run) {
        run = count - done;
        float *restrict x = values_at(job, start + done, &run);
        for (size_t i = 0; i < run; i++) {
            x[i] += finite_part((other[done + i] - own[done + i]) * weight);
            reference[done + i] += finite_part((own[done + i] + other[done + i]) * 0.5f);
        }
    }
    if (job->words) narrow(job->words + start, count, reference);
}

INLINE void apply_blocks(struct job *job, const int bits) {
    for (size_t b = 0; b * BLOCK < job->length; b++) {
        float own[BLOCK], other[BLOCK];
        decode(job->own, b, own, bits);
        decode(job->other, b, other, bits);
        update(job, b * BLOCK, own, other);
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

/* Decodes the 256 values from `start` on, of a message that has only peaks. */
INLINE void decode_peaks(const struct job *job, const uint32_t *peaks, size_t start, float *values) {
    memset(values, 0, BLOCK * sizeof *values);
    for (size_t b = start / job->block; b * job->block < smaller(start + BLOCK, job->length); b++) {
        const size_t place = b * job->block + (peaks[b] & 0xffff) - start; /* It may wrap around. */
        if (place < BLOCK) values[place] = to_float(peaks[b] & UPPER_HALF);
    }
}

INLINE void apply_peaks(struct job *job) {
    for (size_t start = 0; start < job->length; start += BLOCK) {
        float own[BLOCK], other[BLOCK];
        decode_peaks(job, job->own.peaks, start, own);
        decode_peaks(job, job->other.peaks, start, other);
        update(job, start, own, other);
    }
}

/* Writes the tensors minus the reference to `job->differences`. */
INLINE void subtract_all(struct job *job) { subtract(job, 0, job->length, job->differences); }

/* Adds the finite part of the tensors to a reference of words. */
INLINE void add_all(struct job *job) {
    for (size_t start = 0; start < job->length; start += BLOCK) {
        const size_t count = smaller(BLOCK, job->length - start);
        float sums[BLOCK];
        if (count < BLOCK) memset(sums, 0, sizeof sums);
        widen(job->words, start, count, sums);
        for (size_t done = 0, run; done < count; done += run) {
            run = count - done;
            const float *x = values_at(job, start + done, &run);
            for (size_t i = 0; i < run; i++) sums[done + i] += finite_part(x[i]);
        }
        narrow(job->words + start, count, sums);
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

#define DEFINE_VERSION(name, attributes)                                           \
    attributes static void encode_##name(struct job *job) {                        \
        FOR_THE_BITS(encode_blocks, encode_peaks, job)                             \
    }                                                                              \
    attributes static void apply_##name(struct job *job) {                         \
        FOR_THE_BITS(apply_blocks, apply_peaks, job)                               \
    }                                                                              \
    attributes static void subtract_##name(struct job *job) { subtract_all(job); } \
    attributes static void add_##name(struct job *job) { add_all(job); }
