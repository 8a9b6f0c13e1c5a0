# All that clang-tidy needs built.
add_custom_target(generated_sources)

# Generates C++ for `names` into a library. With GRPC, it generates their services instead.
function(add_proto_library target)
  cmake_parse_arguments(PARSE_ARGV 1 arg GRPC "" NAMES)
  set(out ${CMAKE_CURRENT_BINARY_DIR})
  set(suffix pb)
  set(flags --cpp_out=${out})
  if(arg_GRPC)
    set(suffix grpc.pb)
    set(flags --grpc_out=${out} --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>)
  endif()
  foreach(name IN LISTS arg_NAMES)
    set(generated ${out}/summaryd/${name}.${suffix}.cc ${out}/summaryd/${name}.${suffix}.h)
    add_custom_command(
      OUTPUT ${generated}
      COMMAND protobuf::protoc -I. ${flags} summaryd/${name}.proto
      DEPENDS summaryd/${name}.proto
      WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
    list(APPEND sources ${generated})
  endforeach()
  add_custom_target(${target}_sources DEPENDS ${sources})
  add_dependencies(generated_sources ${target}_sources)
  add_library(${target} STATIC ${sources})
  add_dependencies(${target} ${target}_sources)
  target_include_directories(${target} SYSTEM PUBLIC ${out})
  target_compile_options(${target} PRIVATE -w)
endfunction()

add_proto_library(summaryd_proto
  NAMES v1/records v1/ingest v1/relay v1/status v1/storage v1/incidents tb/event tb/data_provider)
target_link_libraries(summaryd_proto PUBLIC protobuf::libprotobuf)

add_proto_library(summaryd_proto_grpc GRPC NAMES v1/ingest v1/status)
target_link_libraries(summaryd_proto_grpc PUBLIC summaryd_proto gRPC::grpc++)
