// `summaryd explain`.
#include <iostream>

#include "runtime/base/text.h"
#include "summaryd/cli/commands.h"
#include "summaryd/cli/origin.h"
#include "summaryd/shipper/known_daemons.h"
#include "summaryd/v1/incidents.pb.h"

namespace summaryd::cli {

// A message's `More:` line has both flags, and is typed on any host. So each place is tried in
// turn.
int Explain(const std::string& id, const std::string& logdir, const std::string& address) {
  v1::ExplainRequest request;
  request.set_id(RepairUtf8(id));
  const auto ask = [&](const absl::StatusOr<Origin>& origin) -> absl::StatusOr<std::string> {
    SUMMARYD_RETURN_IF_ERROR(origin.status());
    return origin->reads(
        {.caller = {}, .method = kExplain, .request = request.SerializeAsString()});
  };
  absl::StatusOr<std::string> answer = absl::NotFoundError("");
  if (!logdir.empty() || address.empty()) answer = ask(OriginOf(logdir.empty() ? "." : logdir, ""));
  if (!answer.ok() && !absl::IsInvalidArgument(answer.status()) &&
      (logdir.empty() || !address.empty())) {
    const absl::StatusOr<Origin> daemon = OriginOf("", address);
    if (!daemon.ok() || !daemon->is_default) answer = ask(daemon);
    for (const Endpoint& known : KnownDaemons()) {
      if (answer.ok() || absl::IsInvalidArgument(answer.status())) break;
      auto other = CallUnary(known, kExplain, request.SerializeAsString(), std::chrono::seconds(3));
      if (other.ok()) answer = std::move(other);
    }
  }
  if (!answer.ok()) return Fail(answer.status());
  v1::ExplainResponse response;
  if (!response.ParseFromString(*answer))
    return Fail(absl::InternalError("the answer is no summaryd's"));
  std::cout << response.story();
  return 0;
}

}  // namespace summaryd::cli
