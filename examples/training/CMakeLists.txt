# A project that trains with the installed library: cmake -B build -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 4.4)
project(training_examples LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(nnunet 0.1 REQUIRED)
endif()
foreach(name observer own_loop new_architecture)
  add_executable(example_${name} ${name}.cpp)
  target_compile_features(example_${name} PRIVATE cxx_std_17)
  target_link_libraries(example_${name} PRIVATE nnunet::nnunet)
endforeach()
