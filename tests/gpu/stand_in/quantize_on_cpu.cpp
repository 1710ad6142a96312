// Runs quantize.cu on a CPU. The 32 lanes of a warp are coroutines that take turns at each shuffle.
#include <ucontext.h>

#include <cmath>
#include <cstring>
#include <functional>
#include <vector>

#define __device__
#define __global__
static thread_local struct { unsigned x; } blockIdx, blockDim, threadIdx;
static thread_local ucontext_t scheduler, lanes[32];
static thread_local unsigned long long offered[32];
static thread_local std::function<void()> call_kernel;
static thread_local int running;

static float __uint_as_float(unsigned x) { float y; std::memcpy(&y, &x, 4); return y; }
static unsigned __float_as_uint(float x) { unsigned y; std::memcpy(&y, &x, 4); return y; }
static void atomicAdd(unsigned *address, unsigned value) { *address += value; }

template <typename T> static T __shfl_xor_sync(unsigned, T value, int distance) {
    const unsigned lane = threadIdx.x % 32;
    std::memcpy(&offered[lane], &value, sizeof value);
    swapcontext(&lanes[lane], &scheduler);  // Until all lanes have written.
    std::memcpy(&value, &offered[lane ^ distance], sizeof value);
    swapcontext(&lanes[lane], &scheduler);  // Until all lanes have read.
    return value;
}

#ifndef KERNELS_FILE
#define KERNELS_FILE "quantize.cu"
#endif
#include KERNELS_FILE

extern "C" int size_of_job() { return sizeof(Job); }

extern "C" void run_grid(void (*kernel)(Job), unsigned blocks, unsigned threads, const Job *job) {
    call_kernel = [=] { kernel(*job); };
    std::vector<char> stacks(32 << 14);
    blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        for (unsigned first = 0; first < threads; first += 32) {
            for (int lane = 0; lane < 32; lane++) {
                getcontext(&lanes[lane]);
                lanes[lane].uc_stack.ss_sp = &stacks[lane << 14], lanes[lane].uc_stack.ss_size = 1 << 14;
                lanes[lane].uc_link = &scheduler;
                makecontext(&lanes[lane], [] { call_kernel(), running--; }, 0);
            }
            for (running = 32; running;) {
                if (running != 32) __builtin_trap();  // A lane has left while others shuffle.
                for (threadIdx.x = first; threadIdx.x < first + 32; threadIdx.x++)
                    swapcontext(&scheduler, &lanes[threadIdx.x % 32]);
            }
        }
    }
}
