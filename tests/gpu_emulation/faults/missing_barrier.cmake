# A block sums its threads' statistics before all of them are in shared memory.
set(source backends/cuda/kernels/norm.cu)
set(correct "__syncthreads();")
set(faulty "")
set(test_filter Engine/Gpu.LogitsMatchTheCpu/2)
