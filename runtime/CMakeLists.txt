# All that runs inside a training process. It must not link gRPC or libprotobuf.
add_library(summaryd_core STATIC
  base/checksum.cc base/credentials.cc base/names.cc base/posix.cc base/secrets.cc base/spawn.cc
  base/text.cc
  findings/skip_gate.cc findings/tracker.cc
  numerics/audio.cc numerics/blocks.cc numerics/default_buckets.cc numerics/histogram.cc
  numerics/image.cc numerics/kernels.cc numerics/pr_curve.cc numerics/stats.cc
  spool/format.cc spool/job_dir.cc spool/lane_reader.cc spool/lane_writer.cc spool/root.cc
  spool/roster.cc spool/shared_memory.cc spool/stream_reader.cc spool/stream_writer.cc
  watch/diagnosis.cc watch/heat_map.cc watch/watcher.cc
  wire/encode.cc wire/plugins.cc
  writer/destination.cc writer/identity.cc writer/job_link.cc writer/open_stream.cc
writer/process.cc writer/stop_signals.cc writer/tag_checker.cc writer/writer_core.cc)
target_include_directories(summaryd_core PUBLIC ${PROJECT_SOURCE_DIR} include)
target_link_libraries(summaryd_core
  PUBLIC absl::cleanup absl::flat_hash_map absl::flat_hash_set absl::statusor absl::str_format
         absl::time Threads::Threads
  PRIVATE Eigen3::Eigen hwy::hwy nlohmann_json::nlohmann_json PkgConfig::isal ${CMAKE_DL_LIBS})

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
target_link_libraries(summaryd_runtime PUBLIC Eigen3::Eigen PRIVATE summaryd_core)
# nodelete: its exit and fork handlers must outlive a dlclose().
target_link_options(summaryd_runtime PRIVATE LINKER:--exclude-libs,ALL LINKER:-z,nodelete)

add_library(summaryd_shipper STATIC
  shipper/batch.cc shipper/grpc_transport.cc shipper/job_shipper.cc shipper/png.cc
  shipper/shipment.cc shipper/shipper.cc shipper/tls_probe.cc)
target_link_libraries(summaryd_shipper
  PUBLIC summaryd_core summaryd_proto spdlog::spdlog
  PRIVATE gRPC::grpc++ OpenSSL::SSL PkgConfig::isal)

if(SUMMARYD_PYTHON)
  nanobind_add_module(_native NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS NB_DOMAIN summaryd
                      python/add_scalar.cc python/arguments.cc python/media.cc python/module.cc
                      python/watching.cc)
  target_link_libraries(_native PRIVATE summaryd_core)
  target_link_options(_native PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/python/exports.map)
endif()
