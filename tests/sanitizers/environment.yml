# Clang, with its sanitizers and libFuzzer, for `./run sanitize` and `./run fuzz`.
channels:
  - conda-forge
dependencies:
  - clangxx=22
  - compiler-rt=22
  - llvm-tools=22
