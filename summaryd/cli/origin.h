#pragma once

#include <string>

#include "summaryd/provider/reads.h"

namespace summaryd::cli {

// The folder or the daemon from which a command reads.
struct Origin {
  // Adds what the user can do about an error.
  absl::Status Explained(const absl::Status& status) const;

  std::string name;
  Reads reads;  // Each call to a daemon has a deadline.
  bool is_default = false;
};

// The folder if there is one. Else the address, that of the environment, or the default.
absl::StatusOr<Origin> OriginOf(const std::string& logdir, const std::string& address);

}  // namespace summaryd::cli
