#include "summaryd/daemon/job_config.h"

#include <spdlog/spdlog.h>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "runtime/base/checksum.h"
#include "runtime/base/limits.h"
#include "runtime/base/status.h"
#include "summaryd/config/config_file.h"

namespace summaryd {
namespace {

std::string SettingsPath(const v1::StreamHeader& stream) {
  return stream.spool_folder() + "/receivers-" + Hex(StableHash(stream.config()));
}

void Save(const v1::StreamHeader& stream, const LoadedConfig& loaded) {
  v1::ReceiverSettings settings;
  settings.set_config(loaded.text);
  for (const auto& [name, value] : loaded.used_variables)
    settings.add_environment(absl::StrCat(name, "=", value));
  const std::string bytes = settings.SerializeAsString();
  if (ReadSmallFile(SettingsPath(stream), 16 * kMiB).value_or("") == bytes) return;
  if (const absl::Status status = WritePrivateFile(SettingsPath(stream), bytes); !status.ok())
    spdlog::warn("the job's receiver settings were not saved: {}", MessageOf(status));
}

LoadedConfig LoadWithoutSettings(const std::string& path) {
  // Pass on PATH, so that a command receiver can still be found.
  LoadedConfig loaded = LoadConfig(path, {{"PATH", GetEnv("PATH").value_or("/usr/bin:/bin")}});
  if (!loaded.errors.empty()) {
    // The job's receivers are unknown, so add a placeholder that keeps its alerts pending.
    Receiver& unknown = loaded.config.receivers.emplace_back();
    unknown.name = "SUMMARYD_CONFIG";
    unknown.unusable = loaded.errors.front();
    loaded.errors.clear();
  }
  for (Receiver& receiver : loaded.config.receivers)
    receiver.awaits_settings = !receiver.unusable.empty();
  loaded.unset.clear();
  return loaded;
}

std::optional<LoadedConfig> LoadSaved(const v1::StreamHeader& stream) {
  const absl::StatusOr<std::string> bytes = ReadSmallFile(SettingsPath(stream), 16 * kMiB);
  v1::ReceiverSettings settings;
  if (!bytes.ok() || !settings.ParseFromString(*bytes)) return std::nullopt;
  Environment environment;
  for (const std::string& variable : settings.environment())
    environment.insert(
        std::pair<std::string, std::string>(absl::StrSplit(variable, absl::MaxSplits('=', 1))));
  return ParseConfig(settings.config(), stream.config(), environment);
}

LoadedConfig LoadFileOf(const v1::StreamHeader& stream, bool trust_environment) {
  if (stream.config().empty()) return {};
  if (!stream.adopted()) {
    LoadedConfig loaded = LoadConfig(stream.config());
    if (loaded.errors.empty() && !stream.spool_folder().empty()) Save(stream, loaded);
    return loaded;
  }
  if (std::optional<LoadedConfig> saved = LoadSaved(stream)) return *std::move(saved);
  return trust_environment ? LoadConfig(stream.config()) : LoadWithoutSettings(stream.config());
}

std::string ProblemOf(const LoadedConfig& loaded, bool keep_old) {
  if (loaded.errors.empty()) {
    return loaded.unset.empty() ? ""
                                : absl::StrJoin(loaded.unset, "; ") + ", so that receiver is OFF";
  }
  return absl::StrCat(
      "SUMMARYD_CONFIG is NOT in force, so ",
      keep_old ? "this job goes on with the config that it had: "
               : "its rules and receivers are off and the default rules hold: ",
      loaded.errors[0],
      loaded.errors.size() == 1 ? "" : ". `summaryd config check` lists the other errors");
}

}  // namespace

JobConfig LoadJobConfig(const v1::StreamHeader& stream, bool trust_environment) {
  LoadedConfig loaded = LoadFileOf(stream, trust_environment);
  const std::optional<LoadedConfig> old = loaded.errors.empty() ? std::nullopt : LoadSaved(stream);
  if (old) loaded.config = old->config;
  AddDefaultWebhook(stream.webhook(), loaded.config);
  return {.config = loaded.config, .problem = ProblemOf(loaded, /*keep_old=*/old.has_value())};
}

JobPolicy SetJobPolicy(const v1::StreamHeader& stream, bool trust_environment, Policies& policies) {
  LoadedConfig loaded = LoadFileOf(stream, trust_environment);
  // Adopted jobs may name one file, and yet have different values for its variables.
  std::string key = stream.config() + "\n" + stream.webhook();
  if (stream.adopted()) {
    std::string settings = loaded.text;
    for (const auto& [name, value] : loaded.used_variables)
      absl::StrAppend(&settings, "\n", name, "=", value);
    absl::StrAppend(&key, "\n", StableHash(settings), loaded.unset.size());
  }
  const bool keep_old = !loaded.errors.empty() && policies.Has(key);
  AddDefaultWebhook(stream.webhook(), loaded.config);
  JobPolicy policy = {.key = key, .problem = ProblemOf(loaded, keep_old)};
  if (!keep_old) policies.Set(key, std::move(loaded.config));
  return policy;
}

}  // namespace summaryd
