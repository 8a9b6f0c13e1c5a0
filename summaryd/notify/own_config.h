// A job's own config on its way to a `serve`.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "summaryd/config/config.h"
#include "summaryd/v1/relay.pb.h"

namespace summaryd {

// What a daemon may see of a job's config: its rules, and no URL, secret or command.
v1::OwnConfig PublicPartOf(const Config& config);

// The daemon's side. The result's receivers can only be reached through a Relay, and each has its
// DestinationOf() in place of a URL.
absl::StatusOr<Config> ConfigFrom(const v1::OwnConfig& own);

// A digest that is the same for two receivers that lead to the same place.
std::string DestinationOf(const Receiver& receiver);

}  // namespace summaryd
