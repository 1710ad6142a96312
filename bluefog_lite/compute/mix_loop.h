/* The mixing loop, written with the compiler's vector types. Read it from `mix` at the end upward.
 *
 * mix.h includes this file once for each instruction set. It first defines ISA (a suffix for all
 * names), WIDTH (the bytes in a vector), TARGET (the compiler attribute) and some intrinsics. */

#define NAME(name) JOIN(name, ISA)
#define INLINE static inline __attribute__((always_inline)) TARGET
#define floats NAME(floats)
#define doubles NAME(doubles)
#define words NAME(words)
#define halves NAME(halves)
#define longs NAME(longs)
#define UNROLL 4

typedef float floats __attribute__((vector_size(WIDTH)));
typedef double doubles __attribute__((vector_size(WIDTH)));
typedef uint32_t words __attribute__((vector_size(WIDTH)));
typedef uint64_t longs __attribute__((vector_size(WIDTH)));
typedef uint16_t halves __attribute__((vector_size(WIDTH / 2)));

#define SELECT(test, yes, no) (((words)(test) & (yes)) | (~(words)(test) & (no)))

/* Converts float16 or bfloat16 values to float32. */
INLINE floats NAME(widen)(enum dtype dtype, halves v) {
    words bits = __builtin_convertvector(v, words);
    if (dtype == BFLOAT16) return (floats)(bits << 16);
#ifdef WIDEN_FLOAT16
    return (floats)WIDEN_FLOAT16(v);
#else
    /* Shifted by 13, the bits are a float32 of the value times 2^-112, even if subnormal. */
    words magnitude = bits & 0x7fff, scaled = (words)((floats)(magnitude << 13) * 0x1p112f);
    return (floats)(SELECT(magnitude >= 0x7c00, scaled | 0x7f800000, scaled) | bits >> 15 << 31);
#endif
}

/* Converts float32 values to float16 or bfloat16, rounding to nearest with ties to even. */
INLINE halves NAME(narrow)(enum dtype dtype, floats v) {
    words bits = (words)v, magnitude = bits & 0x7fffffff;
    if (dtype == BFLOAT16) {
        words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        return __builtin_convertvector(SELECT(v != v, 0x7fc0, rounded), halves);
    }
#ifdef NARROW_FLOAT16
    (void)magnitude;
    return (halves)NARROW_FLOAT16(v);
#else
    words normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    words tiny = (words)((floats)magnitude + 0.5f) - 0x3f000000; /* Rounds to steps of 2^-24. */
    words rounded = SELECT(magnitude < 113u << 23, tiny, normal);
    rounded = SELECT(v != v, 0x7e00, SELECT(magnitude >= 143u << 23, 0x7c00, rounded));
    return __builtin_convertvector(rounded | bits >> 31 << 15, halves);
#endif
}

/* Returns how many bytes of input fill one vector. 16-bit types double in size when widened. */
INLINE size_t NAME(vector_bytes)(enum dtype dtype) {
    return dtype == BFLOAT16 || dtype == FLOAT16 ? WIDTH / 2 : WIDTH;
}

/* Loads one vector and multiplies it by its weight. Doubles and raw bytes are cast to `floats`. */
INLINE floats NAME(term)(enum dtype dtype, const char *from, size_t bytes, double weight) {
    floats wide = {0};
    halves narrow = {0};
    if (NAME(vector_bytes)(dtype) == WIDTH) {
        memcpy(&wide, from, bytes);
    } else {
        memcpy(&narrow, from, bytes);
        wide = NAME(widen)(dtype, narrow);
    }
    if (dtype == BYTES) return wide;
    return dtype == FLOAT64 ? (floats)((doubles)wide * weight) : wide * (float)weight;
}

/* Stores one vector as `dtype`. If `stream` is set, the store bypasses the cache. */
INLINE void NAME(store)(enum dtype dtype, char *to, size_t bytes, floats v, int stream) {
    int wide = NAME(vector_bytes)(dtype) == WIDTH;
    halves narrow = wide ? (halves){0} : NAME(narrow)(dtype, v);
#ifdef STREAM
    if (stream) {
        if (wide) STREAM(to, v);
        else STREAM_HALF(to, narrow);
        return;
    }
#endif
    (void)stream;
    if (wide) memcpy(to, &v, bytes);
    else memcpy(to, &narrow, bytes);
}

/* Replaces NaN and infinity with 0. Only for those, v - v is not 0. */
INLINE floats NAME(finite_part)(enum dtype dtype, floats v) {
    if (dtype == FLOAT64) return (floats)((longs)v & (longs)((doubles)v - (doubles)v == 0));
    return (floats)((words)v & (words)(v - v == 0));
}

/* Mixes `vectors` vectors of `bytes` bytes each, keeping the sums in registers.
 *
 * A copy of BYTES also checks for NaN and infinity. Only these have all exponent bits set, so
 * adding 1 to their exponent carries into the sign bit. `carries` collects those bits. */
INLINE void NAME(block)(const struct mix *mix, enum dtype dtype, size_t at, int vectors,
                        size_t bytes, int stream, longs *carries) {
    const uint64_t exponents = mix->exponents, ones = exponents & ~(exponents << 1);
    floats sums[UNROLL];
    for (size_t i = 0; i < mix->count; i++)
        for (size_t line = 0; line < vectors * bytes; line += 64)
            __builtin_prefetch((void *)((uintptr_t)mix->inputs[i] + at + line + PREFETCH_AHEAD));
    for (int v = 0; v < vectors; v++)
        sums[v] = NAME(term)(dtype, mix->inputs[0] + at + v * bytes, bytes, mix->weights[0]);
    for (size_t i = 1; i < mix->count; i++) {
        if (mix->drops_nonfinite && i + 1 == mix->count)
            for (int v = 0; v < vectors; v++) sums[v] = NAME(finite_part)(dtype, sums[v]);
        for (int v = 0; v < vectors; v++) {
            floats term = NAME(term)(dtype, mix->inputs[i] + at + v * bytes, bytes, mix->weights[i]);
            sums[v] = dtype == FLOAT64 ? (floats)((doubles)sums[v] + (doubles)term) : sums[v] + term;
        }
    }
    for (int v = 0; v < vectors; v++) {
        if (mix->divisor != 1)
            sums[v] = dtype == FLOAT64 ? (floats)((doubles)sums[v] / mix->divisor)
                                       : sums[v] / (float)mix->divisor;
        if (dtype == BYTES) *carries |= ((longs)sums[v] & exponents) + ones;
        if (dtype != BYTES || mix->out)
            NAME(store)(dtype, mix->out + at + v * bytes, bytes, sums[v], stream);
    }
}

/* Mixes the short range before or after the main loop, one whole or partial vector at a time. */
INLINE void NAME(edge)(const struct mix *mix, enum dtype dtype, size_t at, size_t stop,
                       longs *carries) {
    const size_t bytes = NAME(vector_bytes)(dtype);
    for (; at < stop; at += bytes)
        NAME(block)(mix, dtype, at, 1, stop - at < bytes ? stop - at : bytes, 0, carries);
}

INLINE void NAME(loop)(const struct mix *shared, enum dtype dtype, size_t at, size_t stop) {
    const struct mix mix = *shared; /* Stores to `out` cannot alias this local copy. */
    const size_t bytes = NAME(vector_bytes)(dtype), step = UNROLL * bytes;
    longs carries = {0};
#ifdef STREAM
    size_t to_line = -((uintptr_t)mix.out + at) % 64; /* Streaming stores must be aligned. */
    if (mix.bypass_cache && to_line % ITEM_SIZE[dtype] == 0 && at + to_line <= stop) {
        NAME(edge)(&mix, dtype, at, at + to_line, &carries);
        for (at += to_line; at + step <= stop; at += step)
            NAME(block)(&mix, dtype, at, UNROLL, bytes, 1, &carries);
        _mm_sfence();
    }
#endif
    for (; at + step <= stop; at += step) NAME(block)(&mix, dtype, at, UNROLL, bytes, 0, &carries);
    NAME(edge)(&mix, dtype, at, stop, &carries);
    const uint64_t signs = mix.exponents << 1 & ~mix.exponents;
    for (int i = 0; dtype == BYTES && i < WIDTH / 8; i++)
        if (carries[i] & signs) __atomic_store_n(mix.found_nonfinite, 1, __ATOMIC_RELAXED);
}

/* The entry point. Passing a constant type makes the compiler generate one loop for each type. */
static TARGET void NAME(mix)(const struct mix *mix, size_t start, size_t stop) {
    switch (mix->dtype) {
    case FLOAT32: NAME(loop)(mix, FLOAT32, start, stop); break;
    case FLOAT64: NAME(loop)(mix, FLOAT64, start, stop); break;
    case BFLOAT16: NAME(loop)(mix, BFLOAT16, start, stop); break;
    case FLOAT16: NAME(loop)(mix, FLOAT16, start, stop); break;
    default: NAME(loop)(mix, BYTES, start, stop);
    }
}

#undef ISA
#undef WIDTH
#undef TARGET
#undef WIDEN_FLOAT16
#undef NARROW_FLOAT16
#undef STREAM
#undef STREAM_HALF
