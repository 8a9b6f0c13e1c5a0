# Every library comes from the system; `./dev deps` installs the Debian packages.
if(SUMMARYD_PYTHON)
  find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
  if(NOT Python_FOUND)
    set(python_package python3-dev)
  endif()
endif()
require_debian_packages(${python_package})

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)

find_package(absl REQUIRED)
find_package(Eigen3 REQUIRED NO_MODULE)
find_package(hwy REQUIRED)
pkg_check_modules(isal REQUIRED IMPORTED_TARGET libisal)

find_package(Protobuf REQUIRED)
find_package(gRPC REQUIRED)
find_package(CLI11 REQUIRED)
find_package(CURL REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(spdlog REQUIRED)
pkg_check_modules(prometheus REQUIRED IMPORTED_TARGET prometheus-cpp-pull)
pkg_check_modules(toml REQUIRED IMPORTED_TARGET tomlplusplus)

if(SUMMARYD_PYTHON)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
endif()
