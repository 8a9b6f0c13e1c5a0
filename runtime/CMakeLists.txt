# All that runs inside a training process. It must not link gRPC or libprotobuf.
add_folder_library(runtime/base
  PUBLIC absl::cleanup absl::flat_hash_map absl::flat_hash_set absl::statusor absl::str_format
         absl::time Threads::Threads
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::isal)
add_folder_library(runtime/numerics USES runtime/base PRIVATE Eigen3::Eigen hwy::hwy)
# Highway includes this file again for each instruction set.
set_source_files_properties(numerics/kernels.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
add_folder_library(runtime/findings USES runtime/base runtime/numerics)
add_folder_library(runtime/watch USES runtime/base runtime/findings)
add_folder_library(runtime/wire USES runtime/base runtime/findings runtime/numerics)
add_folder_library(runtime/spool USES runtime/base)
add_folder_library(runtime/writer
  USES runtime/base runtime/findings runtime/numerics runtime/spool runtime/wire
  PRIVATE ${CMAKE_DL_LIBS} nlohmann_json::nlohmann_json
  EXCLUDE cpp_endings.cc writer.cc)

# The public C++ library. It exports summaryd::Writer alone.
add_library(summaryd_runtime SHARED writer/cpp_endings.cc writer/writer.cc)
add_library(summaryd::runtime ALIAS summaryd_runtime)
set_target_properties(summaryd_runtime PROPERTIES
  OUTPUT_NAME summaryd EXPORT_NAME runtime VERSION ${PROJECT_VERSION} SOVERSION 0)
file(RELATIVE_PATH bin_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_BINDIR})
target_compile_definitions(summaryd_runtime PRIVATE SUMMARYD_BIN_FROM_LIB="${bin_from_lib}")
target_compile_features(summaryd_runtime PUBLIC cxx_std_20)
target_include_directories(summaryd_runtime PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(summaryd_runtime PUBLIC Eigen3::Eigen PRIVATE runtime_writer)
# nodelete: its exit and fork handlers must outlive a dlclose().
target_link_options(summaryd_runtime PRIVATE LINKER:--exclude-libs,ALL LINKER:-z,nodelete)

if(SUMMARYD_PYTHON)
  # STABLE_ABI has effect only in a wheel that asks for it, through wheel.py-api.
  nanobind_add_module(_native STABLE_ABI NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS NB_DOMAIN summaryd
                      python/add_scalar.cc python/arguments.cc python/endings.cc python/media.cc
                      python/module.cc python/nested.cc python/notices.cc python/relay.cc
                      python/tape.cc python/torch_tensors.cc python/torch_weights.cc
                      python/watching.cc)
  target_link_libraries(_native PRIVATE runtime_watch runtime_writer)
  target_link_options(_native PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/python/exports.map)
endif()
