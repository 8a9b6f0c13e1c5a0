// The incidents that a job raises itself.
#pragma once

#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "runtime/findings/finding.h"

namespace summaryd {

// Checks the arguments of `alert`, and masks the secrets in its text.
absl::StatusOr<CustomAlert> MakeAlert(std::string_view text, std::string_view severity);

// Keeps a call of `alert` in a loop from flooding the receivers. Not thread-safe.
class OwnAlerts {
 public:
  enum class Verdict : uint8_t { kNew, kRepeat, kTooMany };
  static constexpr const char* kTooManyWarning =
      "alert() has had 100 different texts of one severity, so only one more is taken each minute";

  // A text is a repeat unless its severity is higher than before.
  Verdict Admit(const CustomAlert& alert, double now_unix_seconds);

 private:
  struct Tally {
    int texts = 0;
    double latest_unix_seconds = 0;
  };

  absl::flat_hash_map<uint64_t, uint32_t> severities_;  // By the hash of the text.
  absl::flat_hash_map<uint32_t, Tally> tallies_;        // By severity.
};

}  // namespace summaryd
