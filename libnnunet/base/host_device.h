// NNUNET_HOST_DEVICE marks an inline function that is compiled for both the CPU and the GPU.
#pragma once

#ifdef __CUDACC__
#define NNUNET_HOST_DEVICE __host__ __device__ inline
#else
#define NNUNET_HOST_DEVICE [[gnu::always_inline]] inline
#endif
