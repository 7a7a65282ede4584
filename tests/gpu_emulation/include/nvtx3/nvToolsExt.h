// NVTX ranges, which do nothing without a profiler.
#pragma once

inline void nvtxRangePushA(const char* /*name*/) {}
inline void nvtxRangePop() {}
