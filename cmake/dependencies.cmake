# The dependencies of the modules above the back ends.
find_package(Blosc2 CONFIG REQUIRED)
find_package(BZip2 REQUIRED)
find_package(CURL REQUIRED)
find_package(cxxopts CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(protobuf CONFIG REQUIRED)
find_package(PNG REQUIRED)
find_package(TIFF REQUIRED)
find_package(yaml-cpp CONFIG REQUIRED)
find_package(ZLIB REQUIRED)
find_package(ITK 5.4 CONFIG REQUIRED COMPONENTS ITKIOBMP ITKIOGIPL ITKIOMeta ITKIONRRD ITKIOPNG ITKIOTIFF
  ITKNIFTI)

# ITK's own copy of GDCM, kept out of ITK_LIBRARIES so that only the DICOM plug-in loads it.
add_library(gdcm INTERFACE)
target_include_directories(gdcm SYSTEM INTERFACE ${ITK_INCLUDE_DIRS})
target_link_libraries(gdcm INTERFACE gdcmMSFF gdcmDICT gdcmDSED gdcmCommon)

# libzip's package file requires command-line tools that distributions omit.
find_library(LIBZIP_LIBRARY zip REQUIRED)

list(APPEND library_versions "ITK ${ITK_VERSION}" "Blosc2 ${Blosc2_VERSION}")

if(NNUNET_ONNX)
  find_package(ONNX CONFIG REQUIRED)
  list(APPEND library_versions "ONNX ${ONNX_VERSION}")
endif()
