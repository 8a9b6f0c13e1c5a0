#include "summaryd/cli/origin.h"

#include <filesystem>

#include "runtime/base/names.h"
#include "summaryd/cli/admin.h"
#include "summaryd/cli/commands.h"

namespace summaryd::cli {
namespace {

Reads RemoteReads(const std::string& address) {
  return [address](const ReadCall& call) -> absl::StatusOr<std::string> {
    // A page starts with lists, so it soon learns of a daemon that hangs.
    const auto patience =
        std::chrono::seconds(call.method.find("/Read") == std::string::npos ? 15 : 60);
    absl::StatusOr<std::string> answer = CallAsAdmin(
        address, call.method, call.request,
        std::chrono::duration_cast<std::chrono::milliseconds>(call.arrived + patience - Now()));
    if (absl::IsUnavailable(answer.status()) || absl::IsDeadlineExceeded(answer.status()))
      return absl::UnavailableError("no daemon answers at " + address);
    if (absl::IsUnimplemented(answer.status()))
      return absl::UnimplementedError("the daemon at " + address +
                                      " is of a release that serves no reads");
    return answer;
  };
}

}  // namespace

absl::Status Origin::Explained(const absl::Status& status) const {
  if (!is_default || !absl::IsUnavailable(status)) return status;
  return absl::UnavailableError(MessageOf(status) +
                                "; give its --address, or the --logdir of the runs");
}

absl::StatusOr<Origin> OriginOf(const std::string& logdir, const std::string& address) {
  if (!logdir.empty()) {
    SUMMARYD_RETURN_IF_ERROR(ListDirectory(logdir).status());
    return Origin{.name = logdir, .reads = ReadsOf(std::filesystem::canonical(logdir))};
  }
  const std::string chosen =
      ChosenAddress(address.empty() ? GetEnv("SUMMARYD_ADDRESS").value_or("") : address);
  const std::string name = chosen.empty() ? kDefaultAddress : chosen;
  SUMMARYD_RETURN_IF_ERROR(CheckAddress(name));
  return Origin{.name = name, .reads = RemoteReads(name), .is_default = chosen.empty()};
}

}  // namespace summaryd::cli
