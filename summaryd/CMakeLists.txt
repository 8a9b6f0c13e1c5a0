# The daemon without its network, which is what most tests and fuzzers need.
add_library(summaryd_daemon STATIC
  access/access.cc access/certificate.cc access/local_listener.cc access/tokens.cc
alerts/grouping.cc alerts/incident.cc alerts/incident_book.cc alerts/incident_index.cc
  alerts/incident_json.cc alerts/journal.cc
  alerts/remedies.cc alerts/render.cc alerts/silences.cc alerts/story.cc alerts/value_monitor.cc alerts/verdict.cc
  base/executor.cc base/sockets.cc base/url.cc
  config/config_file.cc config/receiver_section.cc config/rule_section.cc config/table.cc
  config/words.cc
  follow/attach_state.cc follow/audit.cc follow/event_reader.cc follow/file_judge.cc
  follow/followed_file.cc follow/follower.cc follow/source.cc follow/ssh_source.cc
  ingest/client_gate.cc ingest/record_checks.cc ingest/requests.cc ingest/run.cc ingest/run_alerts.cc
  ingest/run_registry.cc ingest/ship_session.cc ingest/status_board.cc ingest/stream_sink.cc
  ingest/job_config.cc ingest/open_streams.cc ingest/stderr_follow_ups.cc ingest/value_judge.cc
  ingest/write_session.cc
  notify/command.cc notify/receiver_queue.cc notify/network.cc notify/outbox.cc notify/pending.cc
  notify/payloads.cc notify/policies.cc notify/send.cc
  store/disk.cc store/event_encoder.cc store/event_file_name.cc store/folder.cc
  store/folder_index.cc store/framing.cc store/run_folders.cc store/run_location.cc
  store/run_names.cc
  view/folder_grids.cc view/grid.cc view/logdir_view.cc view/rebuilt_incidents.cc)
target_link_libraries(summaryd_daemon
  PUBLIC summaryd_shipper nlohmann_json::nlohmann_json
  PRIVATE CURL::libcurl OpenSSL::Crypto PkgConfig::toml)

add_library(summaryd_server STATIC ingest/server.cc ingest/ship_reactor.cc)
target_link_libraries(summaryd_server
  PUBLIC summaryd_daemon
  PRIVATE summaryd_proto_grpc gRPC::grpc++_reflection)

add_executable(summaryd
  cli/admin.cc cli/alerts.cc cli/attach.cc cli/check.cc cli/child.cc cli/config.cc cli/daemon.cc
  cli/helper.cc cli/main.cc cli/run.cc cli/serve.cc cli/shipping.cc cli/silence.cc cli/status.cc
  cli/sync.cc cli/table.cc cli/tensorboard.cc cli/token.cc cli/view.cc ingest/metrics.cc)
target_link_libraries(summaryd PRIVATE summaryd_server CLI11::CLI11 PkgConfig::prometheus)
