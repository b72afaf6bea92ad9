# The extension tensorferry._core. It links no PyTorch, so one build serves every version.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(NOT SKBUILD)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS python/bindings/*.cpp)
# From Python 3.12 on it uses the stable ABI, so one wheel serves every later Python too.
nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
ferry_own_target(_core)
target_link_libraries(_core PRIVATE ferry_command)
target_compile_definitions(_core PRIVATE FERRY_VERSION="${PROJECT_VERSION}")
install(TARGETS _core LIBRARY DESTINATION tensorferry COMPONENT wheel)

install(FILES python/tensorferry.pth DESTINATION . COMPONENT wheel)

# tensorferry.sim compiles these at first use.
install(DIRECTORY sim/ DESTINATION tensorferry/sim/source COMPONENT wheel)
install(FILES include/tensorferry/error.h include/tensorferry/sim.h
  DESTINATION tensorferry/sim/source/tensorferry COMPONENT wheel)
