# The tools for `./run lint`. Python is here only to check the comparison scripts.
channels:
  - conda-forge
dependencies:
  - clang-22
  - clang-format=22
  - clang-tools=22
  - python=3.12
  - mypy
  - numpy
  - ruff
