# The tool for `./run package`.
channels:
  - conda-forge
dependencies:
  - rattler-build
