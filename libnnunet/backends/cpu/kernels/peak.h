// Measures the CPU's peak FLOP/s, the upper bound for the throughput of the kernels.
#pragma once

namespace nnunet {

// Returns floating-point operations per second, with all threads running multiply-adds on registers.
double measure_peak_flops();

}  // namespace nnunet
