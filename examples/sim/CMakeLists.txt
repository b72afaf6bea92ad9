cmake_minimum_required(VERSION 3.22)
project(train_on_sim LANGUAGES CXX)

# Put LibTorch on CMAKE_PREFIX_PATH. If the project calls find_package(Torch), that goes first.
find_package(tensorferry REQUIRED)

add_executable(train_on_sim train_on_sim.cpp)
target_link_libraries(train_on_sim PRIVATE tensorferry::sim)
