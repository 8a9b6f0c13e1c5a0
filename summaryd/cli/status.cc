#include <unistd.h>

#include <iostream>

#include "runtime/base/names.h"
#include "runtime/base/text.h"
#include "runtime/spool/root.h"
#include "runtime/spool/stream_reader.h"
#include "summaryd/alerts/incident_json.h"
#include "summaryd/cli/admin.h"
#include "summaryd/cli/commands.h"
#include "summaryd/cli/table.h"
#include "summaryd/v1/records.pb.h"
#include "summaryd/v1/status.pb.h"

namespace summaryd::cli {
namespace {

absl::StatusOr<Json> AskDaemon(const std::string& address) {
  SUMMARYD_ASSIGN_OR_RETURN(
      const std::string bytes,
      CallAsAdmin(address, "/summaryd.v1.Status/GetStatus", "", std::chrono::seconds(3)));
  v1::GetStatusResponse response;
  if (!response.ParseFromString(bytes)) return absl::InternalError("the answer is no summaryd's");
  Json runs = Json::array();
  for (const v1::RunStatus& run : response.runs()) {
    runs.push_back({{"run", run.run()},
                    {"open_streams", run.open_streams()},
                    {"written", run.written()},
                    {"backlog", run.backlog()},
                    {"dropped", run.dropped()},
                    {"refused", run.refused()},
                    {"last_error", OrNull(run.last_error())}});
  }
  Json receivers = Json::array();
  for (const v1::ReceiverStatus& receiver : response.receivers()) {
    receivers.push_back({{"name", receiver.name()},
                         {"type", receiver.type()},
                         {"pending", receiver.pending()},
                         {"delivered", receiver.delivered()},
                         {"failed", receiver.failed()},
                         {"error", OrNull(receiver.error())}});
  }
  return Json{{"address", address},
              {"version", response.version()},
              {"logdir", response.logdir()},
              {"runs", std::move(runs)},
              {"receivers", std::move(receivers)},
              {"last_error", OrNull(response.last_error())}};
}

Json DescribeStream(const std::shared_ptr<spool::JobDir>& job, uint64_t id) {
  const absl::StatusOr<spool::StreamReader> stream = spool::StreamReader::Open(job, id);
  if (absl::IsNotFound(stream.status())) return {};  // It was just delivered.
  v1::StreamHeader header;
  const bool readable = stream.ok() && header.ParseFromString(stream->header());
  return {{"run", header.run()},
          {"rank", header.rank()},
          {"address", OrNull(header.address())},
          {"running", readable && !stream->WriterEnded()},
          {"backlog", readable ? spool::Backlog(stream->control()) : 0},
          {"dropped", readable ? stream->control().dropped.load() : 0},
          {"last_error",
           OrNull(readable ? stream->control().last_error.Load() : MessageOf(stream.status()))},
          {"path", spool::StreamPath(job->path(), id)}};
}

Json DescribeSpools() {
  Json streams = Json::array();
  for (const std::string& root : spool::RootsInUse()) {
    for (const std::string& path : spool::ListJobs(root)) {
      const auto job = spool::JobDir::Open(path);
      for (const uint64_t id : job.ok() ? spool::ListStreams(path) : std::vector<uint64_t>()) {
        if (Json stream = DescribeStream(*job, id); !stream.is_null())
          streams.push_back(std::move(stream));
      }
    }
  }
  return streams;
}

// The daemons inside the helpers of jobs with no address.
Json AskHelpers() {
  Json helpers = Json::array();
  for (const std::string& root : spool::RootsInUse()) {
    for (const std::string& path : spool::ListJobs(root)) {
      // By way of a descriptor, since the path may be too long for a socket's address.
      const Fd folder(open(path.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
      if (faccessat(folder.get(), "socket", F_OK, 0) != 0) continue;
      const absl::StatusOr<Json> daemon = AskDaemon(absl::StrFormat(
          "unix:/proc/self/fd/%d/../%s/socket", folder.get(), path.substr(path.rfind('/') + 1)));
      if (!daemon.ok()) continue;
      helpers.push_back({{"path", path},
                         {"receivers", (*daemon)["receivers"]},
                         {"last_error", (*daemon)["last_error"]}});
    }
  }
  return helpers;
}

std::string Cell(const Json& value) {
  if (value.is_null()) return "-";
  if (value.is_boolean()) return value.get<bool>() ? "yes" : "no";
  return value.is_string() ? Printable(value.get<std::string>(), 1100) : value.dump();
}

void PrintTable(const Json& rows, const std::vector<std::string>& columns) {
  std::vector<TablePrinter::Row> lines = {columns};
  for (const Json& row : rows) {
    lines.emplace_back();
    for (const std::string& column : columns) lines.back().push_back(Cell(row[column]));
  }
  TablePrinter("  ").Print(lines);
}

void PrintReceivers(const Json& daemon) {
  if (!daemon["receivers"].empty()) {
    std::cout << "Receivers:\n";
    PrintTable(daemon["receivers"], {"name", "type", "pending", "delivered", "failed", "error"});
  }
  std::cout << "Last error: "
            << (daemon["last_error"].is_null() ? "none" : Cell(daemon["last_error"])) << '\n';
}

void PrintDaemon(const Json& daemon) {
  std::cout << "Daemon at " << Cell(daemon["address"]) << " (" << Cell(daemon["version"])
            << "), writing to " << Cell(daemon["logdir"]) << ": "
            << Plural(daemon["runs"].size(), "run") << '\n';
  if (!daemon["runs"].empty()) {
    PrintTable(daemon["runs"],
               {"run", "open_streams", "written", "backlog", "dropped", "refused", "last_error"});
  }
  PrintReceivers(daemon);
}

}  // namespace

int Status(const std::string& given_address, bool json) {
  const std::string address = ChosenAddress(given_address);
  const std::string target = address.empty() ? kDefaultAddress : address;
  if (const absl::Status status = CheckAddress(target); !status.ok()) return Fail(status);
  const absl::StatusOr<Json> daemon = AskDaemon(target);
  const Json streams = DescribeSpools();
  const Json helpers = AskHelpers();
  const bool refused =
      absl::IsUnauthenticated(daemon.status()) || absl::IsPermissionDenied(daemon.status());
  if (json) {
    const Json all = {
        {"daemon", daemon.value_or(Json())}, {"spool", streams}, {"helpers", helpers}};
    std::cout << Dump(all, 2) << '\n';
  } else {
    if (daemon.ok()) {
      PrintDaemon(*daemon);
    } else if (!refused) {
      std::cout << "No daemon answers at " << target << ".\n";
    }
    std::cout << "Spool " << spool::RootsInUse().front() << ": " << Plural(streams.size(), "stream")
              << '\n';
    if (!streams.empty())
      PrintTable(streams,
                 {"run", "rank", "address", "running", "backlog", "dropped", "last_error"});
    for (const Json& helper : helpers) {
      if (helper["receivers"].empty() && helper["last_error"].is_null()) continue;
      std::cout << "Helper of " << Cell(helper["path"]) << '\n';
      PrintReceivers(helper);
    }
  }
  // Jobs with no address need no daemon, so its absence is only a fault if the user named one.
  if (refused) return Fail(daemon.status());
  if (daemon.ok() || address.empty()) return 0;
  Tell(absl::StrFormat("cannot reach the daemon at %s: %s", target, daemon.status().message()));
  return 1;
}

}  // namespace summaryd::cli
