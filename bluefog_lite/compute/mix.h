/* Compiles the mixing loop of mix_loop.h once for each instruction set.
 *
 * The loop computes out = sum(weights[i] * inputs[i]) / divisor in one pass over memory. Every
 * version adds the inputs in the same order, so all versions give exactly the same result. */

#include <string.h>

#include "kernel.h"

/* Runs a job on the bytes from `start` to `stop` of its buffers. */
typedef void mix_function(const struct mix *, size_t start, size_t stop);

/* Prefetch one page ahead, because the processor's own prefetcher stops at each page boundary. */
#define PREFETCH_AHEAD 4096

#define JOIN_(a, b) a##_##b
#define JOIN(a, b) JOIN_(a, b)

#define ISA portable
#define WIDTH 16
#define TARGET
#include "mix_loop.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define ISA avx2
#define WIDTH 32
#define TARGET __attribute__((target("avx2,f16c")))
#define WIDEN_FLOAT16(v) _mm256_cvtph_ps((__m128i)(v))
#define NARROW_FLOAT16(v) _mm256_cvtps_ph((__m256)(v), _MM_FROUND_TO_NEAREST_INT)
#define STREAM(to, v) _mm256_stream_si256((__m256i *)(to), (__m256i)(v))
#define STREAM_HALF(to, v) _mm_stream_si128((__m128i *)(to), (__m128i)(v))
#include "mix_loop.h"

#define ISA avx512
#define WIDTH 64
#define TARGET __attribute__((target("avx512f,avx512bw")))
#define WIDEN_FLOAT16(v) _mm512_cvtph_ps((__m256i)(v))
#define NARROW_FLOAT16(v) _mm512_cvtps_ph((__m512)(v), _MM_FROUND_TO_NEAREST_INT)
#define STREAM(to, v) _mm512_stream_si512((__m512i *)(to), (__m512i)(v))
#define STREAM_HALF(to, v) _mm256_stream_si256((__m256i *)(to), (__m256i)(v))
#include "mix_loop.h"
#endif
