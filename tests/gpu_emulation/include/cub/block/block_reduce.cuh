// CUB's block-wide reduction.
#pragma once

namespace cub {

template <class T, int kThreadCount>
class BlockReduce {
 public:
  struct TempStorage {
    T values[kThreadCount];
  };

  explicit BlockReduce(TempStorage& storage) : storage_(storage) {}

  // As in CUB, only thread 0 gets the result, and the storage needs a barrier before it is used again.
  template <class Operation>
  T Reduce(T value, Operation operation) {
    storage_.values[threadIdx.x] = value;
    __syncthreads();
    for (int i = 1; i < kThreadCount && threadIdx.x == 0; ++i) value = operation(value, storage_.values[i]);
    return value;
  }

 private:
  TempStorage& storage_;
};

}  // namespace cub
