# The daemon without its network, which is what most tests and fuzzers need.
add_library(summaryd_daemon STATIC
  alerts/incident_book.cc alerts/journal.cc alerts/render.cc
  base/executor.cc base/sockets.cc
  ingest/client_gate.cc ingest/requests.cc ingest/run.cc ingest/run_registry.cc
  ingest/ship_session.cc ingest/status_board.cc ingest/stream_sink.cc ingest/write_session.cc
  notify/outbox.cc notify/webhook.cc
  store/disk.cc store/event_encoder.cc store/event_file_name.cc store/folder.cc
  store/folder_index.cc store/framing.cc store/run_folders.cc store/run_names.cc)
target_link_libraries(summaryd_daemon
  PUBLIC summaryd_shipper
  PRIVATE CURL::libcurl nlohmann_json::nlohmann_json)

add_library(summaryd_server STATIC ingest/server.cc ingest/ship_reactor.cc)
target_link_libraries(summaryd_server
  PUBLIC summaryd_daemon
  PRIVATE summaryd_proto_grpc gRPC::grpc++_reflection)

add_executable(summaryd
  cli/alerts.cc cli/helper.cc cli/main.cc cli/serve.cc cli/shipping.cc cli/status.cc cli/sync.cc
  cli/tensorboard.cc)
target_link_libraries(summaryd PRIVATE summaryd_server CLI11::CLI11 nlohmann_json::nlohmann_json)
