#include "summaryd/notify/own_config.h"

#include <openssl/sha.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/config/words.h"

namespace summaryd {
namespace {

double InSeconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

Duration FromSeconds(double seconds, double least = 0) {
  constexpr double kTenYears = 10 * 365 * 86400.0;
  return std::chrono::round<Duration>(
      std::chrono::duration<double>(seconds > least ? std::min(seconds, kTenYears) : least));
}

void Publish(const Rule& rule, v1::OwnConfig::Rule& out) {
  out.set_name(rule.name);
  out.set_on(rule.on);
  out.mutable_runs()->Add(rule.runs.begin(), rule.runs.end());
  out.mutable_tensors()->Add(rule.tensors.begin(), rule.tensors.end());
  out.set_kinds(rule.kinds);
  if (rule.severity) out.set_severity(*rule.severity);
  out.set_routes(rule.notify.has_value());
  if (rule.notify) out.mutable_notify()->Add(rule.notify->begin(), rule.notify->end());
  out.set_stop(rule.stop);
  out.set_in_a_row(rule.in_a_row);
  if (rule.min) out.set_min(*rule.min);
  if (rule.max) out.set_max(*rule.max);
  out.set_factor(rule.factor);
  out.set_window(rule.window);
  out.set_direction(static_cast<uint32_t>(rule.direction));
  out.set_after_seconds(InSeconds(rule.after));
}

// Any client may send a rule, so each number is kept in the range that a config file allows.
Rule RuleFrom(const v1::OwnConfig::Rule& given) {
  Rule rule;
  rule.name = Printable(given.name(), 100);
  rule.on = given.on();
  rule.runs.assign(given.runs().begin(), given.runs().end());
  rule.tensors.assign(given.tensors().begin(), given.tensors().end());
  rule.kinds = given.kinds();
  if (given.has_severity() && v1::Incident::Severity_IsValid(given.severity()))
    rule.severity = given.severity();
  if (given.routes()) rule.notify.emplace(given.notify().begin(), given.notify().end());
  rule.stop = given.stop();
  rule.in_a_row = std::clamp(given.in_a_row(), 1U, 100U);
  if (given.has_min()) rule.min = given.min();
  if (given.has_max()) rule.max = given.max();
  if (given.factor() > 0 && std::isfinite(given.factor())) rule.factor = given.factor();
  rule.window = std::clamp(given.window(), 5U, 1000U);
  rule.direction = static_cast<Rule::Direction>(std::min(given.direction(), 2U));
  rule.after = FromSeconds(given.after_seconds(), 0.1);
  return rule;
}

Receiver ReceiverFrom(const v1::OwnConfig::Receiver& given) {
  Receiver receiver;
  receiver.name = Printable(given.name(), 100);
  // A type from a later release is paced as a webhook is.
  if (given.type() < ReceiverTypeWords().size())
    receiver.type = static_cast<Receiver::Type>(given.type());
  receiver.is_default = given.is_default();
  receiver.min_severity = given.min_severity();
  receiver.timeout = FromSeconds(given.timeout_seconds());
  receiver.repeat = FromSeconds(given.repeat_seconds(), given.repeat_seconds() > 0 ? 0.1 : 0);
  receiver.hold = FromSeconds(given.hold_seconds());
  receiver.url = given.destination();
  receiver.unusable = Printable(given.awaits_settings(), 600);
  receiver.awaits_settings = !receiver.unusable.empty();
  return receiver;
}

}  // namespace

v1::OwnConfig PublicPartOf(const Config& config) {
  v1::OwnConfig own;
  if (config.group_wait) own.set_group_wait_seconds(InSeconds(*config.group_wait));
  own.set_tensorboard_url(config.tensorboard_url);
  for (const Rule& rule : config.rules) Publish(rule, *own.add_rules());
  for (const Receiver& receiver : config.receivers) {
    v1::OwnConfig::Receiver& out = *own.add_receivers();
    out.set_name(receiver.name);
    out.set_type(static_cast<uint32_t>(receiver.type));
    out.set_is_default(receiver.is_default);
    out.set_min_severity(receiver.min_severity);
    out.set_timeout_seconds(InSeconds(receiver.timeout));
    out.set_repeat_seconds(InSeconds(receiver.repeat));
    out.set_hold_seconds(InSeconds(receiver.hold));
    out.set_destination(DestinationOf(receiver));
    if (receiver.awaits_settings) out.set_awaits_settings(RepairUtf8(receiver.unusable));
  }
  return own;
}

absl::StatusOr<Config> ConfigFrom(const v1::OwnConfig& own) {
  constexpr int kMaxReceivers = 32;
  constexpr size_t kMaxBytes = 32 * size_t{1024};
  if (own.receivers_size() > kMaxReceivers || own.ByteSizeLong() > kMaxBytes) {
    return Invalid("beside a daemon's, a job's config may have %d receivers and 32 KiB of rules",
                   kMaxReceivers);
  }
  Config config;
  if (own.has_group_wait_seconds()) config.group_wait = FromSeconds(own.group_wait_seconds());
  config.tensorboard_url = own.tensorboard_url();
  for (const v1::OwnConfig::Rule& rule : own.rules()) config.rules.push_back(RuleFrom(rule));
  std::set<std::string> names;
  for (const v1::OwnConfig::Receiver& receiver : own.receivers()) {
    if (!names.insert(config.receivers.emplace_back(ReceiverFrom(receiver)).name).second)
      return Invalid("two of the job's receivers have one name");
  }
  return config;
}

std::string DestinationOf(const Receiver& receiver) {
  const std::string all = absl::StrJoin(
      {WordOf(receiver.type), receiver.url, receiver.secret, receiver.body, receiver.working_dir,
       absl::StrJoin(receiver.to, " "), absl::StrJoin(receiver.command, "\t")},
      "\n");
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const unsigned char*>(all.data()), all.size(),
         reinterpret_cast<unsigned char*>(digest.data()));
  return digest;
}

}  // namespace summaryd
