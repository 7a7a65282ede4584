// NNUNET_VECTORIZED compiles a function with auto-vectorised loops for AVX-512, AVX2 and baseline x86-64. The
// dynamic loader selects the version for the CPU.
#pragma once

#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define NNUNET_VECTORIZED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define NNUNET_VECTORIZED
#endif
