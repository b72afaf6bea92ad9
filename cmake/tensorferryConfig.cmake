# tensorferry::core is a static library, so a program links what it calls. It needs none of their headers.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
find_dependency(ZLIB)

include("${CMAKE_CURRENT_LIST_DIR}/tensorferryTargets.cmake")
