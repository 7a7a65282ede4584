# The toolchain and libraries. `./run` creates this environment outside the checkout.
channels:
  - conda-forge
dependencies:
  - gxx_linux-64=14
  - cmake>=3.28
  - ninja
  - ccache
  - mold
  - libtorch=2.13.*=cpu_mkl*
  - libitk-devel=5.4
  - eigen
  - onednn=3.13
  - libhwy=1.4
  - tbb-devel
  - openmpi=5
  - c-blosc2
  - libdeflate
  - libtiff
  - libzip
  - libcurl
  - libabseil
  - libprotobuf
  - zlib
  - nlohmann_json
  - yaml-cpp
  - cxxopts
  - fmt
  - gtest
  - gmock
