// What a config file says; docs/config.md describes each key.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "runtime/base/clock.h"
#include "runtime/base/posix.h"
#include "summaryd/v1/storage.pb.h"

namespace summaryd {

using Reason = v1::Incident::Reason;
// SEVERITY_UNSPECIFIED stands for "ignore".
using Severity = v1::Incident::Severity;

// The receiver that --webhook or SUMMARYD_WEBHOOK makes.
inline constexpr const char* kDefaultWebhook = "default-webhook";

struct Receiver {
  enum class Type : uint8_t {
    kWebhook,
    kSlack,
    kDiscord,
    kPagerDuty,
    kAlertmanager,
    kEmail,
    kCommand
  };

  std::string name;
  Type type = Type::kWebhook;
  bool is_default = true;  // It gets the incidents that no rule routes elsewhere.
  Severity min_severity = v1::Incident::SEVERITY_WARNING;
  Duration timeout = std::chrono::seconds(5);
  Duration repeat = std::chrono::hours(4);  // Zero: never.
  // Why nothing can be sent, as when an environment variable is not set.
  std::string unusable;
  // The job's own settings for it are missing, so its messages stay pending and do not fail.
  bool awaits_settings = false;

  std::string url;
  std::string ca_file;
  std::vector<std::pair<std::string, std::string>> headers;
  std::string body;  // A webhook's template. Empty: it is sent the incident.
  // A webhook's signing key, PagerDuty's routing key, or the mail server's password.
  std::string secret;

  Duration hold = std::chrono::minutes(2);  // For Alertmanager.

  std::string from;
  std::vector<std::string> to;
  std::string user;
  bool tls = true;

  std::vector<std::string> command;
  std::string working_dir;
  Environment environment;

  bool operator==(const Receiver&) const = default;
};

struct Rule {
  enum class Direction : uint8_t { kUp, kDown, kBoth };

  std::string name;
  Reason on = v1::Incident::REASON_NONFINITE;
  std::vector<std::string> runs;     // Empty: all.
  std::vector<std::string> tensors;  // Empty: all.
  unsigned kinds = ~0U;              // Of kNan, kPosInf and kNegInf.

  std::optional<Severity> severity;
  std::optional<std::vector<std::string>> notify;
  bool stop = false;
  uint64_t in_a_row = 1;

  // For a bound.
  std::optional<double> min;
  std::optional<double> max;
  // For a spike.
  double factor = 10;
  size_t window = 50;
  Direction direction = Direction::kUp;
  // For quiet.
  Duration after = std::chrono::minutes(10);

  bool operator==(const Rule&) const = default;
};

struct Config {
  std::optional<Duration> group_wait;  // The default depends on whether a job has ranks.
  Duration repeat = Receiver().repeat;
  std::string tensorboard_url;
  std::vector<Receiver> receivers;
  std::vector<Rule> rules;

  bool operator==(const Config&) const = default;
};

}  // namespace summaryd
