cmake_minimum_required(VERSION 4.4)
project(nnunet VERSION 0.1.0 LANGUAGES C CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "GCC 16 is required, but ${CMAKE_CXX_COMPILER} is version ${CMAKE_CXX_COMPILER_VERSION}. ./run installs GCC 16.")
endif()

set(CMAKE_C_STANDARD 23)
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
# Otherwise CMake pads the RPATH with empty entries, which make the loader search the working directory.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
# `./run install` puts the third-party libraries in the second directory.
set(CMAKE_INSTALL_RPATH $ORIGIN/../lib $ORIGIN/../lib/nnunet/environment/lib)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
# Designated initialisers leave fields at their defaults on purpose.
add_compile_options($<$<COMPILE_LANGUAGE:C,CXX>:-Wall$<SEMICOLON>-Wextra$<SEMICOLON>-Wno-missing-field-initializers>)
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fno-math-errno$<SEMICOLON>-fno-trapping-math$<SEMICOLON>-fopenmp-simd>)
add_link_options(LINKER:--as-needed)

option(NNUNET_CUDA "Build the GPU engine, with CUDA 13 and cuDNN 9" OFF)
option(NNUNET_CUDA_EMULATION "With NNUNET_CUDA, run the GPU engine on an emulation of CUDA, for tests" OFF)
set(NNUNET_SANITIZER "" CACHE STRING "The sanitizer whose flags scripts/sanitize.sh has set")

include(cmake/dependencies.cmake)
include(cmake/module.cmake)
include(CTest)
if(BUILD_TESTING)
  include(tests/gpu_emulation/emulation.cmake)
endif()

add_subdirectory(libnnunet)
add_subdirectory(apps)
add_subdirectory(benchmark_tables)
add_subdirectory(examples)
include(cmake/install.cmake)
if(BUILD_TESTING)
  add_subdirectory(tests)
endif()
