cmake_minimum_required(VERSION 3.25)
include(cmake/Missing.cmake)
require_debian_packages()
project(summaryd VERSION 0.1.0 LANGUAGES C CXX)

option(SUMMARYD_PYTHON "Build the Python module" OFF)
option(SUMMARYD_TESTS "Build the tests, examples and benchmarks" OFF)
set(SUMMARYD_SANITIZE "" CACHE STRING "address (with UBSan and the fuzzers) or thread; needs Clang")

include(GNUInstallDirs)
include(cmake/Settings.cmake)
include(cmake/Dependencies.cmake)

add_subdirectory(proto)
add_subdirectory(runtime)
add_subdirectory(summaryd)
if(SUMMARYD_TESTS)
  enable_testing()
  add_subdirectory(examples/cpp)
  add_subdirectory(tests)
endif()

include(cmake/Install.cmake)
