// `summaryd explain`.
#include <filesystem>
#include <iostream>

#include "runtime/base/text.h"
#include "summaryd/cli/commands.h"
#include "summaryd/cli/origin.h"
#include "summaryd/shipper/known_daemons.h"
#include "summaryd/v1/incidents.pb.h"

namespace summaryd::cli {
namespace {

template <typename Response>
absl::StatusOr<Response> Ask(const Origin& origin, const std::string& method,
                             const std::string& request) {
  SUMMARYD_ASSIGN_OR_RETURN(const std::string bytes,
                            origin.reads({.caller = {}, .method = method, .request = request}));
  Response response;
  if (!response.ParseFromString(bytes)) return absl::InternalError("the answer is no summaryd's");
  return response;
}

absl::StatusOr<std::string> LatestGraveId(const Origin& origin) {
  SUMMARYD_ASSIGN_OR_RETURN(const v1::ListIncidentsResponse listed,
                            Ask<v1::ListIncidentsResponse>(origin, kListIncidents, ""));
  std::string id;
  for (const v1::Incident& incident : listed.incidents()) {
    if (incident.severity() >= v1::Incident::SEVERITY_WARNING &&
        incident.reason() != v1::Incident::REASON_FINISHED)
      id = incident.id();
  }
  if (!id.empty()) return id;
  return absl::NotFoundError("no critical or warning incident in " + Printable(origin.name, 1000) +
                             "; `summaryd alerts --all` lists the rest");
}

absl::StatusOr<std::string> StoryAt(const absl::StatusOr<Origin>& origin, const std::string& id) {
  SUMMARYD_RETURN_IF_ERROR(origin.status());
  v1::ExplainRequest request;
  request.set_id(RepairUtf8(id));
  if (id.empty()) {
    SUMMARYD_ASSIGN_OR_RETURN(*request.mutable_id(), LatestGraveId(*origin));
  }
  SUMMARYD_ASSIGN_OR_RETURN(
      const v1::ExplainResponse response,
      Ask<v1::ExplainResponse>(*origin, kExplain, request.SerializeAsString()));
  return response.story();
}

// A message's `More:` line has both flags, and is typed on any host. So each place is tried in
// turn.
absl::StatusOr<std::string> FindStory(const std::string& id, const std::string& logdir,
                                      const std::string& address) {
  absl::StatusOr<std::string> story = absl::NotFoundError("");
  const auto is_final = [&] { return story.ok() || absl::IsInvalidArgument(story.status()); };
  if (!logdir.empty() || address.empty())
    story = StoryAt(OriginOf(logdir.empty() ? "." : logdir, ""), id);
  if (is_final() || (!logdir.empty() && address.empty())) return story;
  const absl::StatusOr<Origin> daemon = OriginOf("", address);
  if (!daemon.ok() || !daemon->is_default) {
    story = StoryAt(daemon, id);
    if (id.empty()) return story;  // Another daemon's latest incident is not the one that is meant.
  }
  for (const Endpoint& known : KnownDaemons()) {
    if (is_final()) break;
    const Reads reads = [&](const ReadCall& call) {
      return CallUnary(known, call.method, call.request, std::chrono::seconds(3));
    };
    if (auto other = StoryAt(Origin{.name = "", .reads = reads}, id); other.ok()) return other;
  }
  return story;
}

}  // namespace

int Explain(const std::string& id, const std::string& logdir, const std::string& address) {
  // In `explain runs`, the word is a folder. A word that could be an id is taken for one.
  std::error_code ignored;
  const bool is_folder = logdir.empty() && address.empty() && !ParseUnsigned(id, 16) &&
                         std::filesystem::is_directory(id, ignored);
  const absl::StatusOr<std::string> story =
      is_folder ? FindStory("", id, "") : FindStory(id, logdir, address);
  if (!story.ok()) return Fail(story.status());
  std::cout << *story;
  return 0;
}

}  // namespace summaryd::cli
