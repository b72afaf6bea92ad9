# Defines nlohmann_json::nlohmann_json from the headers alone, since PyPI's copy has no CMake files.

if(TARGET nlohmann_json::nlohmann_json)
  set(nlohmann_json_FOUND TRUE)
  return()
endif()

find_path(nlohmann_json_INCLUDE_DIR nlohmann/json.hpp)
mark_as_advanced(nlohmann_json_INCLUDE_DIR)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(nlohmann_json
  REQUIRED_VARS nlohmann_json_INCLUDE_DIR
  REASON_FAILURE_MESSAGE "Install nlohmann-json3-dev (Debian, Ubuntu) or json-devel (Fedora).")

if(nlohmann_json_FOUND)
  add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED)
  target_include_directories(nlohmann_json::nlohmann_json INTERFACE "${nlohmann_json_INCLUDE_DIR}")
endif()
