// Runs drift.cu on a CPU, with the warps of quantize_on_cpu.cpp.
#define KERNELS_FILE "drift.cu"
#include "quantize_on_cpu.cpp"
