cmake_minimum_required(VERSION 3.22)
project(without_torch LANGUAGES CXX)

# Or, with a copy of the source in your tree: add_subdirectory(tensorferry)
find_package(tensorferry REQUIRED)

add_executable(to_cpu to_cpu.cpp)
target_link_libraries(to_cpu PRIVATE tensorferry::core)

add_executable(run_mlp run_mlp.cpp)
target_link_libraries(run_mlp PRIVATE tensorferry::core)
