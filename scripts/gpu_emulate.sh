#!/usr/bin/env bash
# Builds the CUDA code against tests/gpu_emulation, and runs the GPU tests. Run it through `./run gpu-emulate`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
build_directory=$root/build-emulated

fresh_flag=()
grep -qsF "CMAKE_PREFIX_PATH:PATH=$CONDA_PREFIX" "$build_directory/CMakeCache.txt" || fresh_flag=(--fresh)
cmake -S "$root" -B "$build_directory" --preset default "${fresh_flag[@]}" -DNNUNET_CUDA=1 -DNNUNET_CUDA_EMULATION=1 >/dev/null
cmake --build "$build_directory" --parallel "$(nproc)" --target emulated_tests

unset CUDA_VISIBLE_DEVICES
ctest --test-dir "$build_directory" --output-on-failure --parallel "$(nproc)" --no-tests=error -R Gpu "$@" | tee "$build_directory/ctest.log"
if grep -q Skipped "$build_directory/ctest.log"; then
  echo "Some GPU tests were skipped, although the emulation provides a GPU." >&2
  exit 1
fi
