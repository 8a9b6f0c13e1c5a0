#include "runtime/writer/own_alerts.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/ascii.h"
#include "runtime/base/checksum.h"
#include "runtime/base/limits.h"
#include "runtime/base/secrets.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"

namespace summaryd {

absl::StatusOr<CustomAlert> MakeAlert(std::string_view text, std::string_view severity) {
  constexpr std::array<std::string_view, 3> kSeverities = {"info", "warning", "critical"};
  const auto* found = std::ranges::find(kSeverities, absl::AsciiStrToLower(std::string(severity)));
  if (found == kSeverities.end())
    return Invalid(R"(the severity is %s, not "info", "warning" or "critical")", Quoted(severity));
  if (std::ranges::all_of(text, absl::ascii_isspace)) return Invalid("the alert has no text");
  return CustomAlert{.text = RepairUtf8(MaskOwnSecrets(text.substr(0, 64 * kKiB)), kMaxAlertBytes),
                     .severity = static_cast<uint32_t>(found - kSeverities.begin()) + 1};
}

OwnAlerts::Verdict OwnAlerts::Admit(const CustomAlert& alert, double now_unix_seconds) {
  const uint64_t text = StableHash(alert.text);
  if (const auto known = severities_.find(text);
      known != severities_.end() && known->second >= alert.severity) {
    return Verdict::kRepeat;
  }
  Tally& tally = tallies_[alert.severity];
  if (tally.texts >= 100 && std::abs(now_unix_seconds - tally.latest_unix_seconds) < 60)
    return Verdict::kTooMany;
  tally = {.texts = tally.texts + 1, .latest_unix_seconds = now_unix_seconds};
  severities_[text] = alert.severity;
  return Verdict::kNew;
}

}  // namespace summaryd
