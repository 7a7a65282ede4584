# The conda package, without CUDA. `./run package` builds it. The libraries are those of environment.yml.
package:
  name: nnunet-cpp
  version: 0.1.0

source:
  path: ..

build:
  script:
    - cmake -G Ninja -B package-build $CMAKE_ARGS -DCMAKE_BUILD_TYPE=Release -DBUILD_TESTING=OFF
    - cmake --build package-build --parallel $CPU_COUNT --target apps
    - cmake --install package-build --prefix $PREFIX

requirements:
  build: [gxx_linux-64 16.*, gcc_linux-64 16.*, sysroot_linux-64 2.28.*, cmake >=4.4, ninja, libprotobuf]
  host:
    - libtorch 2.14.* cpu_mkl*
    - libitk-devel 5.4.*
    - eigen
    - onednn 3.13.*
    - libhwy 1.4.*
    - tbb-devel
    - openmpi 5.*
    - c-blosc2
    - libdeflate
    - libpng
    - libtiff
    - bzip2
    - libzip
    - libcurl
    - openssl
    - libabseil
    - libprotobuf
    - libonnx
    - zlib
    - nlohmann_json
    - yaml-cpp
    - cxxopts
    - fmt
  run:
    - llvm-openmp
    - ${{ pin_compatible('libitk', upper_bound='x.x') }}
    - ${{ pin_compatible('onednn', upper_bound='x.x') }}

tests:
  - script:
      - nnunet_doctor
      - nnunet_make_phantoms phantoms
      - nnunet_run phantoms --time 20s
      - nnunet_predict -m nnunet_phantoms/model -i phantoms/imagesTs -o masks

about:
  summary: nnU-Net as native commands and a library, without Python
  license: Apache-2.0
  license_file: [LICENSE, NOTICE]
