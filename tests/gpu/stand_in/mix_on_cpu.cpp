// Runs the CUDA kernel's own source on a CPU, one thread of the grid after another.
#include <cstring>

#define __device__
#define __global__
static thread_local struct { unsigned x; } gridDim, blockIdx, blockDim, threadIdx;

template <typename To, typename From> static To bits_of(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}
#define __uint_as_float bits_of<float>
#define __float_as_uint bits_of<unsigned>

#include "mix.cu"

float widen(float16 x) { return bits_of<_Float16>(x); }
void narrow(float16 &to, float x) { to = bits_of<float16>((_Float16)x); }

extern "C" int size_of_job() { return sizeof(Job); }

extern "C" void run_grid(void (*kernel)(Job), unsigned blocks, unsigned threads, const Job *job) {
    gridDim.x = blocks, blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) kernel(*job);
}
