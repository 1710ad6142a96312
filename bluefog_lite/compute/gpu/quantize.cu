/* The GPU kernels for the messages of quantizer.py. They give the same bits as quantize.h.

   A warp works on one block of values at a time, and lane l holds the values l, l + 32, l + 64 and
   so on. A byte of codes then belongs to a single lane. The file includes no header, so that NVRTC
   can compile it without a CUDA toolkit. */

#define EACH(k) _Pragma("unroll") for (int k = 0; k < PER_LANE; k++)
#define BLOCK 256
#define PER_LANE 8
#define BLOCKS_PER_WARP 8 /* quantizer.py relies on this value. */
#define HEADER_BYTES 8
#define UPPER_HALF 0xffff0000u
#define MAGNITUDE 0x7fffffffu
#define ALL_LANES 0xffffffffu
#define UNIT_BITS 8 /* This and the next are as in fixed_point.py. */
#define LARGEST_WORD 32766

typedef unsigned long long count_t;

struct Piece { count_t address, start, items, first_block; }; /* As in mix.cu. */

struct Job {
    const Piece *table;
    float *reference;
    unsigned char *own;
    const unsigned char *other;
    count_t pieces, length, size, blocks; /* `size` is the number of values in a block. */
    double weight;
    short *words; /* If this is set, it holds the reference, in the format of fixed_point.py. */
    float *scales; /* This and the rest are for the compressor "sign", which has `count` neighbors. */
    const float *other_scales, *weights;
    count_t count;
};

/* Returns the unit of the block of words that holds an index. */
__device__ inline float unit_at(const Job &job, count_t index) {
    const count_t *fours = (const count_t *)(job.words + index / BLOCK * BLOCK);
    const count_t lowest = 0x0001000100010001ull, bits = (fours[0] & lowest) | (fours[1] & lowest) << 4;
    return __uint_as_float((unsigned)((bits | bits >> 15 | bits >> 30 | bits >> 45) & 0xff) << 23);
}

/* Finds the values in the tensors of the table. It is quick if each is near the one before. */
struct Values {
    count_t base = 0, stop = 0;

    /* Returns the address of a value. The indices must not decrease from call to call. */
    __device__ inline float *at(const Job &job, count_t index) {
        if (index >= stop) {
            unsigned low = 0, high = job.pieces;
            while (high - low > 1) {
                const unsigned middle = (low + high) / 2;
                if (job.table[middle].start <= index) low = middle;
                else high = middle;
            }
            const Piece piece = job.table[low];
            base = piece.address - 4 * piece.start, stop = piece.start + piece.items;
        }
        return (float *)(base + 4 * index);
    }
};

/* One block of values, and the places of its data in a message. */
template <int BITS> struct Place {
    unsigned lane, count;
    count_t start, peak, codes, step;

    __device__ Place(const Job &job, count_t block, count_t size) {
        lane = threadIdx.x % 32, start = block * size;
        count = job.length - start < size ? job.length - start : size;
        peak = HEADER_BYTES + 4 * block;
        codes = HEADER_BYTES + 4 * job.blocks + 32 * BITS * block;
        step = HEADER_BYTES + (4 + 32 * BITS) * job.blocks + 2 * block;
    }
};

/* A lane's share of up to 256 values and of their reference. Places past the block hold zeros. */
struct Share {
    float *addresses[PER_LANE], x[PER_LANE], reference[PER_LANE];

    /* All addresses are found first, so that no branch stands between the loads. */
    template <int BITS, typename Find>
    __device__ Share(const Job &job, const Place<BITS> &at, Find address_of, unsigned first = 0) {
        const unsigned own = first + at.lane;
        EACH(k) addresses[k] = own + 32 * k < at.count ? address_of(own + 32 * k) : 0;
        EACH(k) x[k] = own + 32 * k < at.count ? *addresses[k] : 0;
        if (job.words) {
            const short *words = job.words + at.start + own;
            const float unit = BITS ? unit_at(job, at.start) : 0;
            EACH(k) {
                if (own + 32 * k >= at.count) reference[k] = 0;
                else reference[k] = words[32 * k] * (BITS ? unit : unit_at(job, at.start + own + 32 * k));
            }
        } else {
            EACH(k) reference[k] = own + 32 * k < at.count ? (job.reference + at.start + own)[32 * k] : 0;
        }
    }
};

/* Calls `work` for each of this warp's blocks, with its place and a function that finds its values.
   The compiler drops all checks from the first call, which takes a whole block within one tensor. */
template <int BITS, typename Work> __device__ inline void for_each_block(const Job &job, count_t size, Work work) {
    const count_t first = ((count_t)blockIdx.x * blockDim.x + threadIdx.x) / 32 * BLOCKS_PER_WARP;
    Values values;
    for (count_t block = first; block < first + BLOCKS_PER_WARP && block * size < job.length; block++) {
        Place<BITS> at(job, block, size);
        float *x = values.at(job, at.start);
        if (size == BLOCK && at.start + BLOCK <= values.stop) {
            at.count = BLOCK;
            work(at, [&](unsigned i) { return x + i; });
        } else {
            work(at, [&](unsigned i) { return values.at(job, at.start + i); });
        }
    }
}

template <int BITS> __device__ inline unsigned code_of(float value, float step) {
    if (BITS == 1) return value >= 0;
    const float half = (1 << BITS) / 2, highest = 2 * half - 1;
    float code = value / step + half;
    code = code > 0 ? code : 0;
    return (int)(code < highest ? code : highest);
}

/* Encodes one block, and returns this lane's part of the checksum of its reference. */
template <int BITS, typename Find>
__device__ inline unsigned encode_block(const Job &job, const Place<BITS> &at, Find address_of) {
    /* A key orders values by their magnitude in bfloat16, and then puts the lower index first. Its
       lowest bit carries the sign along. */
    unsigned key = 0, checksum = 0;
    float values[PER_LANE];
    for (unsigned first = 0; first < at.count; first += BLOCK) { /* Codes have only one turn. */
        const Share share(job, at, address_of, first);
        EACH(k) {
            const unsigned i = first + at.lane + 32 * k;
            values[k] = share.x[k] - share.reference[k];
            checksum += __float_as_uint(share.reference[k]) & MAGNITUDE;
            const unsigned bits = __float_as_uint(values[k]);
            const unsigned own = ((bits & UPPER_HALF) | (0xffff - i)) << 1 | bits >> 31;
            key = own > key ? own : key;
        }
    }
    for (int distance = 16; distance; distance /= 2) {
        const unsigned other = __shfl_xor_sync(ALL_LANES, key, distance);
        key = other > key ? other : key;
    }
    const unsigned index = 0xffff - (key >> 1 & 0xffff), magnitude = key >> 1 & UPPER_HALF;
    if (at.lane == 0) *(unsigned *)(job.own + at.peak) = key << 31 | magnitude | index;
    if (!BITS) return checksum;

    float step = __uint_as_float(magnitude) / (float)((1 << BITS) / 2);
    if (BITS <= 2) {
        float sums[PER_LANE];
        EACH(k) sums[k] = at.lane + 32 * k == index ? 0 : __uint_as_float(__float_as_uint(values[k]) & MAGNITUDE);
        float sum = ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]));
        for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        step = sum / at.count * (BITS == 1 ? 2 : 1.25f);
    }
    step = __uint_as_float(__float_as_uint(step) & UPPER_HALF);
    if (at.lane == 0) *(unsigned short *)(job.own + at.step) = __float_as_uint(step) >> 16;
#pragma unroll
    for (int j = 0; j < BITS; j++) {
        unsigned byte = 0;
#pragma unroll
        for (int shift = 0; shift < 8; shift += BITS) byte |= code_of<BITS>(values[j + shift], step) << shift;
        job.own[at.codes + 32 * j + at.lane] = byte;
    }
    return checksum;
}

template <int BITS> __device__ inline void encode(const Job &job) {
    unsigned checksum = 0;
    for_each_block<BITS>(job, BITS ? BLOCK : job.size, [&](const auto &at, auto address_of) {
        checksum += encode_block(job, at, address_of);
    });
    for (int distance = 16; distance; distance /= 2) checksum += __shfl_xor_sync(ALL_LANES, checksum, distance);
    if (threadIdx.x % 32 == 0) atomicAdd((unsigned *)job.own, checksum);
}

/* What one lane needs of a message to decode its share of 256 values. */
template <int BITS> struct Decoder {
    unsigned peak, bytes[BITS];
    float step;

    __device__ Decoder(const Job &, const unsigned char *message, const Place<BITS> &at) {
        peak = *(const unsigned *)(message + at.peak);
        step = __uint_as_float((unsigned)*(const unsigned short *)(message + at.step) << 16);
#pragma unroll
        for (int j = 0; j < BITS; j++) bytes[j] = message[at.codes + 32 * j + at.lane];
    }

    /* Returns the value with the index i among those 256, which is the lane's k-th. */
    __device__ inline float value(unsigned i, int k) const {
        if (i == (peak & 0xffff)) return __uint_as_float(peak & UPPER_HALF);
        const int byte = k % BITS, code = bytes[byte] >> (k - byte) & ((1 << BITS) - 1);
        return (code - ((1 << BITS) / 2 - 0.5f)) * step;
    }
};

/* Without codes, 256 values may belong to any number of the message's blocks. */
template <> struct Decoder<0> {
    const unsigned *peaks;
    unsigned offset, size;

    __device__ Decoder(const Job &job, const unsigned char *message, const Place<0> &at) {
        peaks = (const unsigned *)(message + HEADER_BYTES) + at.start / job.size;
        offset = at.start % job.size, size = job.size;
    }

    __device__ inline float value(unsigned i, int) const {
        const unsigned peak = peaks[(offset + i) / size];
        return (offset + i) % size == (peak & 0xffff) ? __uint_as_float(peak & UPPER_HALF) : 0;
    }
};

__device__ inline float finite_part(float x) { return x - x == 0 ? x : 0; }

/* Stores a lane's share of a block of words. The shuffles wait until all lanes have read theirs. */
template <int BITS> __device__ inline void narrow(const Job &job, const Place<BITS> &at, const float *values) {
    unsigned largest = 0;
    EACH(k) {
        const unsigned each = (__float_as_uint(values[k]) & MAGNITUDE) >> 23;
        largest = each > largest ? each : largest;
    }
    for (int distance = 16; distance; distance /= 2) {
        const unsigned other = __shfl_xor_sync(ALL_LANES, largest, distance);
        largest = other > largest ? other : largest;
    }
    const unsigned exponent = largest > 15 ? (largest < 254 ? largest : 254) - 14 : 1;
    EACH(k) {
        const unsigned i = at.lane + 32 * k;
        float units = values[k] * __uint_as_float((254 - exponent) << 23);
        units = units < LARGEST_WORD ? units : LARGEST_WORD;
        units = units > -LARGEST_WORD ? units : -LARGEST_WORD;
        unsigned word = __float_as_uint(units + 12582912.0f); /* Its low bits are the rounded value. */
        if (i < UNIT_BITS) word = (word & ~1u) | (exponent >> i & 1);
        if (i / UNIT_BITS * UNIT_BITS < at.count) job.words[at.start + i] = word;
    }
}

/* This takes 256 values at a time in any format, so that one warp writes a whole block of words. */
template <int BITS> __device__ inline void apply(const Job &job) {
    if (*(const count_t *)job.own != *(const count_t *)job.other) return; /* The references differ. */
    for_each_block<BITS>(job, BLOCK, [&](const auto &at, auto address_of) {
        const Decoder<BITS> own(job, job.own, at), other(job, job.other, at);
        Share share(job, at, address_of);
        EACH(k) {
            const unsigned i = at.lane + 32 * k;
            if (i >= at.count) continue;
            const float mine = own.value(i, k), theirs = other.value(i, k);
            *share.addresses[k] = share.x[k] + finite_part((theirs - mine) * (float)job.weight);
            share.reference[k] += finite_part((mine + theirs) * 0.5f);
            if (!job.words) job.reference[at.start + i] = share.reference[k];
        }
        if (job.words) narrow(job, at, share.reference);
    });
}

/* The next two kernels are those of sign.py. Eight neighboring values share a byte of signs. */

extern "C" __global__ void encode_sign(const Job job) {
    for_each_block<1>(job, BLOCK, [&](const auto &at, auto address_of) {
        const Share share(job, at, address_of);
        count_t bytes = 0;
        float sum = 0;
        EACH(k) {
            const float value = finite_part(share.x[k] - share.reference[k]);
            bytes |= (count_t)(value > 0) << (8 * k + at.lane % 8);
            sum += value > 0 ? value : -value;
        }
        for (int distance = 4; distance; distance /= 2) bytes |= __shfl_xor_sync(ALL_LANES, bytes, distance);
        for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        const unsigned byte = 4 * (at.lane % 8) + at.lane / 8;
        if (8 * byte < at.count) job.own[at.start / 8 + byte] = bytes >> 8 * (at.lane % 8);
        if (at.lane == 0) job.scales[at.start / BLOCK] = sum / at.count;
    });
}

__device__ inline float with_sign(const unsigned char *signs, count_t index, float scale) {
    return signs[index / 8] >> index % 8 & 1 ? scale : -scale;
}

extern "C" __global__ void apply_sign(const Job job) {
    float *pulls = job.reference + job.length;
    for_each_block<1>(job, BLOCK, [&](const auto &at, auto address_of) {
        const count_t block = at.start / BLOCK;
        const Share share(job, at, address_of);
        float own[PER_LANE], pull[PER_LANE];
        EACH(k) {
            const count_t i = at.start + at.lane + 32 * k;
            if (i < job.length) own[k] = with_sign(job.own, i, job.scales[block]), pull[k] = pulls[i];
        }
        for (count_t peer = 0; peer < job.count; peer++) {
            const unsigned char *signs = job.other + peer * ((job.length + 7) / 8);
            const float scale = job.other_scales[peer * job.blocks + block], weight = job.weights[peer];
            EACH(k) {
                const count_t i = at.start + at.lane + 32 * k;
                if (i < job.length) pull[k] += (with_sign(signs, i, scale) - own[k]) * weight;
            }
        }
        EACH(k) {
            const count_t i = at.start + at.lane + 32 * k;
            if (i >= job.length) continue;
            pulls[i] = pull[k], job.reference[i] = share.reference[k] + own[k];
            *share.addresses[k] = share.x[k] + finite_part(pull[k]) * (float)job.weight;
        }
    });
}

#define KERNELS(BITS)                                                               \
    extern "C" __global__ void encode_##BITS(const Job job) { encode<BITS>(job); } \
    extern "C" __global__ void apply_##BITS(const Job job) { apply<BITS>(job); }

KERNELS(0)
KERNELS(1)
KERNELS(2)
KERNELS(4)
KERNELS(8)
