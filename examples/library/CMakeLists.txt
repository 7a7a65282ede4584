# A project that uses the installed library: cmake -B build -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 4.4)
project(segment LANGUAGES C CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(nnunet 0.1 REQUIRED)
endif()
add_executable(segment_raw segment_raw.c)
target_link_libraries(segment_raw PRIVATE nnunet::nnunet)

find_package(ITK REQUIRED COMPONENTS ITKIONIFTI)
add_executable(segment_itk segment_itk.cpp)
target_compile_features(segment_itk PRIVATE cxx_std_17)
target_include_directories(segment_itk SYSTEM PRIVATE ${ITK_INCLUDE_DIRS})
target_link_libraries(segment_itk PRIVATE nnunet::nnunet ${ITK_LIBRARIES})
