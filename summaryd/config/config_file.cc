#include "summaryd/config/config_file.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "runtime/base/limits.h"
#include "runtime/base/posix.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/base/url.h"
#include "summaryd/config/glob_advice.h"
#include "summaryd/config/sections.h"

namespace summaryd {
namespace {

using std::string_view_literals::operator""sv;

absl::StatusOr<std::string> ReadSmallFile(const std::string& path) {
  // Without O_NONBLOCK, a FIFO with no writer would hang the caller.
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file.valid()) return SystemError("read", Printable(path, 600));
  fcntl(file.get(), F_SETFL, 0);
  std::string text(kMiB + 1, '\0');
  size_t size = 0;
  for (ssize_t count = 1; count != 0 && size < text.size(); size += count) {
    count = read(file.get(), &text[size], text.size() - size);
    if (count < 0) return SystemError("read", Printable(path, 600));
  }
  if (size > kMiB)
    return Invalid("%s is over 1 MiB, so it is no config file", Printable(path, 600));
  return text.substr(0, size);
}

std::vector<std::string> Lines(const std::vector<Complaint>& complaints, const std::string& path) {
  std::multimap<uint32_t, std::string> by_line;
  for (const Complaint& complaint : complaints) by_line.emplace(complaint.line, complaint.text);
  std::vector<std::string> lines;
  std::set<std::pair<uint32_t, std::string_view>> seen;
  for (const auto& [line, text] : by_line) {
    if (seen.emplace(line, text).second)
      lines.push_back(absl::StrFormat("%s:%d: %s", Printable(path, 600), line, text));
  }
  return lines;
}

// Whether `wide` matches everything that `narrow` does. It returns false for any case that is not
// obvious.
bool Covers(const Rule& wide, const Rule& narrow) {
  const auto covers = [](const std::vector<std::string>& outer,
                         const std::vector<std::string>& inner) {
    const auto within = [&](const std::string& glob) { return AnyGlobMatches(outer, glob); };
    return inner.empty() ? AnyGlobMatches(outer, "") : std::ranges::all_of(inner, within);
  };
  // Quiet rules that name tensors apply side by side, unless one ignores its tensors.
  const bool shares_its_tags = wide.on == v1::Incident::REASON_QUIET && !wide.tensors.empty() &&
                               wide.severity != v1::Incident::SEVERITY_UNSPECIFIED;
  return !shares_its_tags && wide.on == narrow.on && (narrow.kinds & ~wide.kinds & 7U) == 0 &&
         covers(wide.runs, narrow.runs) && covers(wide.tensors, narrow.tensors);
}

// Rules and receivers each need names of their own, since incidents refer to them.
void CheckNames(const std::vector<const Table*>& tables, std::string_view what) {
  std::map<std::string, uint32_t> lines;
  for (const Table* table : tables) {
    const std::optional<std::string> name = table->String("name");
    if (!name) continue;
    const auto [first, is_new] = lines.emplace(*name, table->LineOf("name"));
    if (!is_new) {
      table->Complain("name", absl::StrFormat("line %d already has a %s named %s", first->second,
                                              what, Quoted(*name)));
    } else if (name->empty() || Printable(*name, 100) != *name) {
      table->Complain("name", "a name is 1 to 100 bytes of text on one line");
    }
  }
}

void WarnOfGlobs(const Table& table, std::string_view key, const std::vector<std::string>& globs,
                 std::vector<Complaint>& warnings) {
  for (const std::string& glob : globs) {
    if (const std::string advice = AdviceOnGlob(glob); !advice.empty()) {
      warnings.push_back({.line = table.LineOf(key),
                          .text = absl::StrFormat("%s in %s %s", Quoted(glob), key, advice)});
    }
  }
}

// A Discord URL that ends in /slack takes Slack's format. One that ends in /github takes neither
// service's, and nor does a trigger of a Slack workflow.
Receiver::Type TypeOfWebhook(const std::string& text) {
  const Url url = ParseHttpUrl(text).value_or(Url());
  std::string host = absl::AsciiStrToLower(url.host);
  if (host.ends_with('.')) host.pop_back();
  if (AnyGlobMatches(std::vector<std::string>{"hooks.slack.com", "hooks.slack-gov.com"}, host))
    return url.path.starts_with("/services/") ? Receiver::Type::kSlack : Receiver::Type::kWebhook;
  const bool is_discord =
      AnyGlobMatches(std::vector<std::string>{"discord.com", "*.discord.com", "discordapp.com",
                                              "*.discordapp.com"},
                     host) &&
      AnyGlobMatches(std::vector<std::string>{"/api/webhooks/*", "/api/v*/webhooks/*"}, url.path);
  const std::string path(absl::StripSuffix(url.path, "/"));
  if (!is_discord || path.ends_with("/github")) return Receiver::Type::kWebhook;
  return path.ends_with("/slack") ? Receiver::Type::kSlack : Receiver::Type::kDiscord;
}

}  // namespace

LoadedConfig ParseConfig(std::string_view text, const std::string& path,
                         const Environment& environment) {
  std::vector<Complaint> errors;
  Variables variables = {.available = &environment, .used = {}, .unset = {}};
  std::vector<Complaint> warnings;
  const Table top = Table::Parse(text, errors);
  top.AllowOnly(std::array{"group_wait"sv, "repeat"sv, "tensorboard_url"sv, "receiver"sv, "rule"sv},
                "at the top");
  Config config;
  config.group_wait = top.Time("group_wait");
  config.repeat = ReadRepeat(top, config.repeat);
  config.tensorboard_url = top.String("tensorboard_url").value_or("");
  if (top.Has("tensorboard_url") && !ParseHttpUrl(config.tensorboard_url)) {
    top.Complain("tensorboard_url", "tensorboard_url is not an http:// or https:// URL");
  }

  std::error_code ignored;
  const std::string folder = std::filesystem::absolute(path, ignored).parent_path();
  const std::vector<const Table*> receivers = top.Tables("receiver");
  const std::vector<const Table*> rules = top.Tables("rule");
  CheckNames(receivers, "receiver");
  CheckNames(rules, "rule");
  for (const Table* table : receivers) {
    const Receiver& receiver =
        config.receivers.emplace_back(ReadReceiver(*table, config, folder, variables));
    if (std::ranges::count(config.receivers, receiver.name, &Receiver::name) > 1 &&
        !table->Has("name")) {
      table->Complain("name", "two receivers of one type need names");
    }
  }
  for (size_t i = 0; i < rules.size(); ++i) {
    for (Rule& rule : ReadRules(*rules[i], i + 1, config)) {
      WarnOfGlobs(*rules[i], "runs", rule.runs, warnings);
      WarnOfGlobs(*rules[i], "tensors", rule.tensors, warnings);
      const auto wider = std::ranges::find_if(
          config.rules, [&](const Rule& earlier) { return Covers(earlier, rule); });
      if (wider != config.rules.end()) {
        warnings.push_back(
            {.line = rules[i]->LineOf("name"),
             .text = absl::StrFormat("rule %s never matches on %s, since rule %s comes first and "
                                     "takes all that it would",
                                     Quoted(rule.name), WordOf(rule.on), Quoted(wider->name))});
      }
      config.rules.push_back(std::move(rule));
    }
  }
  LoadedConfig loaded;
  loaded.errors = Lines(errors, path);
  if (!errors.empty()) return loaded;
  loaded.config = std::move(config);
  loaded.unset = Lines(variables.unset, path);
  loaded.warnings = Lines(warnings, path);
  loaded.text = text;
  loaded.used_variables = std::move(variables.used);
  return loaded;
}

LoadedConfig LoadConfig(const std::string& path, const Environment& environment) {
  const absl::StatusOr<std::string> text = ReadSmallFile(path);
  if (text.ok()) return ParseConfig(*text, path, environment);
  LoadedConfig failed;
  failed.errors = {MessageOf(text.status())};
  return failed;
}

void AddDefaultWebhook(const std::string& url, Config& config) {
  const bool known = std::ranges::any_of(config.receivers, [&](const Receiver& receiver) {
    return receiver.url == url && receiver.is_default;
  });
  if (url.empty() || known) return;
  Receiver& receiver = config.receivers.emplace_back();
  receiver.name = kDefaultWebhook;
  receiver.type = TypeOfWebhook(url);
  receiver.url = url;
  receiver.repeat = config.repeat;
}

}  // namespace summaryd
