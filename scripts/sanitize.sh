#!/usr/bin/env bash
# Builds with Clang's sanitizers in a separate build directory, and runs the tests or the fuzzer. Run it through `./run`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
config_directory=$root/tests/sanitizers
mode=$1
shift

# build_with_sanitizer SANITIZER TARGET FLAG...
build_with_sanitizer() {
  build_directory=$root/build-$1
  # Exported, so that the test that builds an external project uses the same compiler and flags.
  export CC=clang CXX=clang++
  export CFLAGS="--no-default-config --gcc-toolchain=$CONDA_PREFIX --sysroot=$CONDA_PREFIX/x86_64-conda-linux-gnu/sysroot"
  CFLAGS+=" -gline-tables-only -fno-omit-frame-pointer ${*:3}"
  export CXXFLAGS="$CFLAGS -D_GLIBCXX_ASSERTIONS" LDFLAGS="-Wl,-rpath,$CONDA_PREFIX/lib -Wno-unused-command-line-argument"
  cmake -S "$root" -B "$build_directory" --preset default -DNNUNET_SANITIZER="$1" -DCMAKE_CXX_FLAGS_RELEASE=-O2 \
    -DCMAKE_CXX_FLAGS="$CXXFLAGS" -DCMAKE_C_FLAGS="$CFLAGS" -DCMAKE_COMPILE_WARNING_AS_ERROR=OFF >/dev/null
  cmake --build "$build_directory" --parallel "$(nproc)" --target "$2"
}

build_with_asan() {
  build_with_sanitizer address "$1" -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all \
    -fsanitize-coverage-allowlist="$config_directory/fuzzed.txt" -fprofile-instr-generate -fcoverage-mapping
}

# Reports go to files, since a test that expects a command to fail would accept a sanitizer's exit status.
run_tests() {
  local status=0 options=log_path=$build_directory/reports/report
  rm -rf "$build_directory/reports"
  mkdir "$build_directory/reports"
  # Open MPI would otherwise patch the memory functions that the sanitizers intercept.
  OMPI_MCA_memory=^patcher OMPI_MCA_osc=^ucx UCX_MEM_EVENTS=no ASAN_OPTIONS=$options \
    UBSAN_OPTIONS=$options:print_stacktrace=1 LSAN_OPTIONS=suppressions=$config_directory/leaks.txt:print_suppressions=0 \
    TSAN_OPTIONS=$options:suppressions=$config_directory/races.txt \
    ctest --test-dir "$build_directory" --output-on-failure --parallel "$(nproc)" "$@" || status=$?
  if grep -rH SUMMARY "$build_directory/reports"; then status=1; fi
  return $status
}

report_coverage() {
  local objects=()
  for file in "$build_directory"/{tests/*_tests,bin/nnunet_*,lib/*.so}; do objects+=(-object "$file"); done
  llvm-profdata merge -sparse -failure-mode=all "$build_directory"/profiles/* -o "$build_directory/coverage.profdata"
  llvm-cov report -instr-profile "$build_directory/coverage.profdata" "${objects[@]}" -sources "$root/libnnunet" \
    -sources "$build_directory/include" -show-region-summary=false -show-branch-summary=false >"$build_directory/coverage.txt"
  awk '/^TOTAL/ { print "Line coverage of libnnunet: " $NF " of " $(NF - 2) " lines"; exit $NF + 0 < 90 }' "$build_directory/coverage.txt"
}

# fuzz_reader SECONDS READER
fuzz_reader() {
  local data_directory=${NNUNET_TEST_DATA:-$root/../shared} reader_directory=$build_directory/fuzz/$2
  mkdir -p "$reader_directory/corpus"
  # Adds the test data's samples of this format, if any, to the seed corpus that fuzz_readers writes.
  declare -A sample_patterns=([nifti]='*.nii' [picture]='*.png *.tif *.tiff' [text_header]='*.nrrd *.mha' [dicom]='*.dcm'
    [pickle]='*.pkl' [safetensors]='*_properties.json postprocessing.json' [plans]='dataset.json *Plans.json')
  read -ra patterns <<<"${sample_patterns[$2]:-}"
  for pattern in "${patterns[@]}"; do
    [[ ! -d $data_directory ]] || find "$data_directory"/{formats,reference*} -name "$pattern" -size -64k -exec cp {} "$reader_directory/corpus" \;
  done
  NNUNET_FUZZ=$2 NNUNET_FUZZ_SEEDS=$reader_directory/corpus LLVM_PROFILE_FILE=/dev/null UBSAN_OPTIONS=print_stacktrace=1 \
    LSAN_OPTIONS=suppressions=$config_directory/leaks.txt:print_suppressions=0 "$build_directory/tests/fuzz_readers" "$reader_directory/corpus" \
    -max_total_time="$1" -max_len=65536 -timeout=10 -malloc_limit_mb=1024 -close_fd_mask=3 -artifact_prefix="$reader_directory/" \
    2>"$reader_directory/log" || { tail -n 60 "$reader_directory/log"; return 1; }
  echo "$2: $(tail -n 1 "$reader_directory/log")"
}

case $mode in
  address)
    build_with_asan all
    (($# > 0)) || rm -rf "$build_directory/profiles"
    LLVM_PROFILE_FILE=$build_directory/profiles/%m.profraw run_tests "$@"
    (($# > 0)) || report_coverage
    ;;
  thread)
    build_with_sanitizer thread all -fsanitize=thread -fsanitize-ignorelist="$config_directory/not_instrumented.txt"
    # By default, only the concurrency tests: ThreadSanitizer cannot track LibTorch's and oneDNN's threads, and it
    # slows training down.
    (($# > 0)) || set -- -R 'Loader|ForEachCase|TrainingRun\.|Window|TrainingStepIsDeterministic|Preprocess|Fingerprint|MaskDirectories|SlicesAre|TwoModels|InvalidCaseWrites'
    run_tests "$@"
    ;;
  fuzz)
    build_with_asan fuzz_readers
    (($# > 1)) || set -- "${1:-600}" pickle checkpoint legacy_checkpoint safetensors sampling_store zip plans nifti picture text_header dicom
    for reader in "${@:2}"; do fuzz_reader "$1" "$reader"; done
    ;;
  *)
    echo "Unknown sanitizer \"$mode\"; expected address or thread." >&2
    exit 2
    ;;
esac
