# Also builds by itself, against an installed summaryd:
#   cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH=<prefix> && cmake --build build/example
cmake_minimum_required(VERSION 3.25)
project(train_glyphs LANGUAGES CXX)

if(NOT TARGET summaryd::runtime)
  find_package(summaryd REQUIRED)
endif()

add_executable(train_glyphs train_glyphs.cc)
target_link_libraries(train_glyphs PRIVATE summaryd::runtime)
