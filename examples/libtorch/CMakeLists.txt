cmake_minimum_required(VERSION 3.22)
project(fine_tune LANGUAGES CXX)

# Put LibTorch on CMAKE_PREFIX_PATH. For a GPU, call find_package(Torch REQUIRED) first.
find_package(tensorferry REQUIRED)

add_executable(fine_tune fine_tune.cpp)
target_link_libraries(fine_tune PRIVATE tensorferry::torch)
