/* out = (sum of weights[i] * inputs[i]) / divisor, in one pass over memory.
 *
 * Plain C with no Python in it. The loop is written once, in mix_loop.h, and compiled here for
 * each instruction set. All of them add in the order of the inputs and give the same bits. */

#include <stdint.h>
#include <string.h>

#include "kernel.h"

/* Mixes the bytes from start to stop. */
typedef void mix_function(const struct mix *, size_t start, size_t stop);

/* The processor's own prefetcher stops at the end of each page. */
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

struct instruction_set {
    const char *name;
    mix_function *mix;
};

/* Lists what this processor can run, the best last. */
static int find_instruction_sets(struct instruction_set found[3]) {
    int count = 0;
    found[count++] = (struct instruction_set){"portable", mix_portable};
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2")) /* every such processor has F16C too */
        found[count++] = (struct instruction_set){"avx2", mix_avx2};
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw"))
        found[count++] = (struct instruction_set){"avx512", mix_avx512};
#endif
    return count;
}
