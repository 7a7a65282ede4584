# Installs the library, its package files for find_package(nnunet), the presets and the documentation.
include(CMakePackageConfigHelpers)

install(TARGETS nnunet EXPORT nnunet LIBRARY DESTINATION lib FILE_SET HEADERS DESTINATION include)
install(EXPORT nnunet NAMESPACE nnunet:: FILE nnunetConfig.cmake DESTINATION lib/cmake/nnunet)
write_basic_package_version_file(nnunetConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/nnunetConfigVersion.cmake DESTINATION lib/cmake/nnunet)

# The presets are compiled in. These copies are for reference, and as templates for custom presets.
install(DIRECTORY plans DESTINATION share/nnunet)
install(DIRECTORY docs DESTINATION share/doc/nnunet)
install(FILES README.md CHANGELOG.md LICENSE NOTICE CITATION.cff DESTINATION share/doc/nnunet)
