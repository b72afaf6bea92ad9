# A wheel takes the component `wheel`. Plain CMake installs `runtime` and `development`.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

if(SKBUILD)
  install(TARGETS ferry DESTINATION "${SKBUILD_SCRIPTS_DIR}" COMPONENT wheel)
else()
  install(TARGETS ferry COMPONENT runtime)
endif()

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/tensorferry")
write_basic_package_version_file(tensorferryConfigVersion.cmake COMPATIBILITY SameMajorVersion)

install(TARGETS ferry_core EXPORT tensorferryTargets
  ARCHIVE COMPONENT development
  INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/tensorferry TYPE INCLUDE COMPONENT development)
install(EXPORT tensorferryTargets NAMESPACE tensorferry:: DESTINATION "${package_dir}" COMPONENT development)
if(TARGET ferry_torch)
  install(TARGETS ferry_torch EXPORT tensorferryTorchTargets ARCHIVE COMPONENT development)
  install(EXPORT tensorferryTorchTargets NAMESPACE tensorferry:: DESTINATION "${package_dir}" COMPONENT development)
endif()
install(DIRECTORY sim DESTINATION "${package_dir}" COMPONENT development)
install(FILES cmake/tensorferryConfig.cmake cmake/tensorferrySim.cmake "${PROJECT_BINARY_DIR}/tensorferryConfigVersion.cmake"
  DESTINATION "${package_dir}" COMPONENT development)
