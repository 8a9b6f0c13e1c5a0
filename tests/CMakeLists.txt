find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)
pkg_check_modules(spng REQUIRED IMPORTED_TARGET spng)
include(GoogleTest)

# Test code gains nothing from being optimized hard, and compiles in half the time.
add_compile_options(-O1)

add_library(test_support STATIC support/fake_disk.cc)
target_link_libraries(test_support PUBLIC summaryd_daemon)

add_library(test_main STATIC support/main.cc)
target_link_libraries(test_main PUBLIC test_support summaryd_shipper GTest::gmock)

# Those that are THREADED also run under ThreadSanitizer.
add_custom_target(threaded_tests)
function(add_test_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg THREADED "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  set_target_properties(${name} PROPERTIES UNITY_BUILD ${SUMMARYD_UNITY})
  target_link_libraries(${name} PRIVATE test_main ${arg_LIBRARIES})
  set(label serial)
  if(arg_THREADED)
    set(label threaded)
    add_dependencies(threaded_tests ${name})
  endif()
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
    PROPERTIES LABELS ${label} TIMEOUT 300)
endfunction()

add_test_program(runtime_test
  SOURCES runtime/base/base_test.cc runtime/base/cgroup_test.cc runtime/base/secrets_test.cc
          runtime/findings/skip_gate_test.cc runtime/findings/tracker_test.cc
          runtime/numerics/kernels_test.cc
          runtime/spool/peers_test.cc runtime/spool/spool_test.cc
          runtime/watch/diagnosis_test.cc runtime/watch/facts_test.cc
          runtime/watch/heat_map_test.cc runtime/watch/order_test.cc runtime/watch/spikes_test.cc
          runtime/watch/watcher_test.cc runtime/wire/encode_test.cc
          runtime/writer/alert_wait_test.cc runtime/writer/destination_test.cc
  LIBRARIES runtime_watch runtime_writer Eigen3::Eigen hwy::hwy rapidcheck)
add_test_program(daemon_test
  SOURCES summaryd/alerts/grouping_test.cc summaryd/alerts/incident_book_test.cc
          summaryd/alerts/incident_test.cc summaryd/alerts/journal_test.cc
          summaryd/alerts/render_test.cc summaryd/alerts/recurrence_test.cc
          summaryd/alerts/value_monitor_test.cc summaryd/config/config_file_test.cc
          summaryd/events/event_encoder_test.cc summaryd/events/event_reader_test.cc
          summaryd/notify/pacer_test.cc summaryd/notify/pending_test.cc
          summaryd/provider/sampler_test.cc
          summaryd/server/client_gate_test.cc summaryd/store/folder_test.cc
          summaryd/store/run_names_test.cc summaryd/view/grid_test.cc
  LIBRARIES summaryd_server summaryd_view rapidcheck)
add_test_program(session_test THREADED
  SOURCES summaryd/base/executor_test.cc summaryd/daemon/ship_session_test.cc
          summaryd/notify/receiver_queue_test.cc summaryd/shipper/shipper_test.cc
  LIBRARIES summaryd_server)
add_test_program(writer_test THREADED
  SOURCES runtime/writer/writer_test.cc
  LIBRARIES summaryd::runtime PkgConfig::spng)
add_dependencies(writer_test summaryd)

add_executable(ending_program e2e/ending_program.cc)
target_link_libraries(ending_program PRIVATE summaryd::runtime)

# Always declared, so that clang-tidy knows how to compile them.
add_custom_target(fuzzers)
add_library(fuzz_entry OBJECT EXCLUDE_FROM_ALL fuzz/entry.cc)
target_link_libraries(fuzz_entry PUBLIC test_support runtime_writer summaryd_provider summaryd_shipper)
foreach(name config events names requests spool storage)
  add_executable(${name}_fuzzer EXCLUDE_FROM_ALL fuzz/${name}_fuzzer.cc)
  target_link_libraries(${name}_fuzzer PRIVATE fuzz_entry)
  target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers ${name}_fuzzer)
endforeach()

add_executable(kernels_bench bench/kernels_bench.cc)
target_compile_options(kernels_bench PRIVATE -O3)
target_link_libraries(kernels_bench PRIVATE runtime_numerics Eigen3::Eigen)

add_executable(codecs_bench bench/codecs_bench.cc)
target_link_libraries(codecs_bench PRIVATE summaryd_events PkgConfig::spng)
