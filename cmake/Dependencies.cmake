# Finds fmt, nlohmann_json and zlib: the distribution's, or under pip the ones that pyproject.toml names.

# FERRY_PYPI_PREFIX names a site-packages that has them, for a build without pip. Under pip, scikit-build-core puts
# it on the search path. The wheels unpack one level below it.
if(SKBUILD)
  list(APPEND FERRY_PYPI_PREFIX ${CMAKE_PREFIX_PATH})
endif()
foreach(site IN LISTS FERRY_PYPI_PREFIX)
  list(PREPEND CMAKE_PREFIX_PATH "${site}/cmeel.prefix" "${site}/nlohmann_json")
  if(EXISTS "${site}/cmeel.prefix/include/zlib.h")
    # This copy serves to compile and link. What is installed has no RPATH and loads the host's libz.so.1,
    # which manylinux guarantees. The wheel's libz.a is not position independent, so only a static command uses it.
    set(ZLIB_ROOT "${site}/cmeel.prefix/lib64" "${site}/cmeel.prefix")
  endif()
endforeach()
if(MINGW)
  set(ZLIB_USE_STATIC_LIBS ON)
endif()

# For Findnlohmann_json.cmake.
list(PREPEND CMAKE_MODULE_PATH "${CMAKE_CURRENT_LIST_DIR}")

find_package(Threads REQUIRED)
find_package(ZLIB REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(nlohmann_json MODULE REQUIRED)
message(STATUS "Found fmt: ${fmt_DIR} (found version \"${fmt_VERSION}\")")
