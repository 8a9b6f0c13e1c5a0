# A folder uses only those above it. Only shipper and server link gRPC.
add_folder_library(summaryd/base USES runtime/base PUBLIC summaryd_proto spdlog::spdlog PRIVATE CURL::libcurl)
add_folder_library(summaryd/config
  USES runtime/base runtime/findings summaryd/base
  PRIVATE nlohmann_json::nlohmann_json tomlplusplus::tomlplusplus)
add_folder_library(summaryd/access
  USES runtime/base summaryd/base
  PRIVATE nlohmann_json::nlohmann_json OpenSSL::Crypto)
add_folder_library(summaryd/events
  USES runtime/base runtime/findings runtime/numerics runtime/wire
  PUBLIC summaryd_proto
  PRIVATE PkgConfig::isal)
add_folder_library(summaryd/store USES runtime/base summaryd/events PRIVATE spdlog::spdlog)
add_folder_library(summaryd/alerts
  USES runtime/base runtime/findings summaryd/config summaryd/events summaryd/store
  PUBLIC nlohmann_json::nlohmann_json)
add_folder_library(summaryd/notify
  USES runtime/base summaryd/alerts summaryd/base summaryd/config
  PRIVATE CURL::libcurl OpenSSL::Crypto)
add_folder_library(summaryd/daemon
  USES runtime/base runtime/findings runtime/wire summaryd/access summaryd/alerts summaryd/base
       summaryd/config summaryd/events summaryd/notify summaryd/store)
add_folder_library(summaryd/shipper
  USES runtime/base runtime/spool summaryd/base summaryd/config summaryd/daemon summaryd/events
       summaryd/notify
  PRIVATE gRPC::grpc++ OpenSSL::SSL)
add_folder_library(summaryd/follow
  USES runtime/base runtime/numerics runtime/wire summaryd/daemon summaryd/events summaryd/store)
add_folder_library(summaryd/view
  USES runtime/base runtime/watch summaryd/alerts summaryd/config summaryd/events summaryd/follow
       summaryd/store)
add_folder_library(summaryd/provider
  USES runtime/base summaryd/access summaryd/alerts summaryd/events summaryd/follow summaryd/view
  PRIVATE spdlog::spdlog)
add_folder_library(summaryd/server
  USES runtime/base summaryd/access summaryd/alerts summaryd/base summaryd/config summaryd/daemon
       summaryd/provider summaryd/shipper
  PRIVATE summaryd_proto_grpc gRPC::grpc++_reflection PkgConfig::prometheus)
add_folder_library(summaryd/cli
  USES runtime/base runtime/spool runtime/wire runtime/writer summaryd/access summaryd/alerts
       summaryd/base summaryd/config summaryd/daemon summaryd/follow summaryd/notify
       summaryd/provider summaryd/server summaryd/shipper summaryd/view
  EXCLUDE main.cc)

add_executable(summaryd cli/main.cc)
target_link_libraries(summaryd PRIVATE summaryd_cli CLI11::CLI11)
