#include <algorithm>
#include <array>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "runtime/base/names.h"
#include "runtime/base/posix.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "summaryd/base/url.h"
#include "summaryd/config/body_template.h"
#include "summaryd/config/sections.h"

namespace summaryd {
namespace {

using enum Receiver::Type;

std::vector<std::string_view> KeysOf(Receiver::Type type) {
  std::vector<std::string_view> keys = {"name",         "type",    "default",
                                        "min_severity", "timeout", "repeat"};
  const auto add = [&](std::initializer_list<std::string_view> more) {
    keys.insert(keys.end(), more);
  };
  if (type != kCommand) add({"url", "url_env", "ca_file"});
  if (type == kWebhook || type == kAlertmanager) add({"headers", "headers_env"});
  if (type == kWebhook) add({"secret", "secret_env", "body"});
  if (type == kPagerDuty) add({"routing_key", "routing_key_env"});
  if (type == kAlertmanager) add({"hold"});
  if (type == kEmail) add({"from", "to", "user", "password", "password_env", "tls"});
  if (type == kCommand) add({"command"});
  return keys;
}

bool IsVariableName(const std::string& name) {
  return !name.empty() && !absl::ascii_isdigit(name[0]) &&
         std::ranges::all_of(name, [](char c) { return absl::ascii_isalnum(c) || c == '_'; });
}

bool IsMailAddress(const std::string& address) {
  const size_t at = address.find('@');
  return at != 0 && at < address.size() - 1 && address.size() <= 254 &&
         address.find_first_of("<>(),;:\"\\") == std::string::npos &&
         std::ranges::all_of(address, absl::ascii_isgraph);
}

class ReceiverReader {
 public:
  ReceiverReader(const Table& table, std::string folder, Variables& variables)
      : table_(&table), folder_(std::move(folder)), variables_(&variables) {}

  Receiver Read(const Config& config) && {
    const std::optional<int> type = table_->Keyword("type", ReceiverTypeWords(), "receiver type");
    receiver_.type = static_cast<Receiver::Type>(type.value_or(0));
    receiver_.name = table_->String("name").value_or(WordOf(receiver_.type));
    if (!type) {
      CheckUntyped();
      return receiver_;
    }
    table_->AllowOnly(KeysOf(receiver_.type), "in a receiver of type " + WordOf(receiver_.type));
    ReadCommonKeys(config);
    if (receiver_.type == kCommand) {
      ReadCommand();
    } else if (receiver_.type == kEmail) {
      ReadEmail();
    } else {
      ReadHttp();
    }
    return receiver_;
  }

 private:
  void CheckUntyped() const {
    std::vector<std::string_view> keys;
    for (const Receiver::Type type : {kWebhook, kPagerDuty, kAlertmanager, kEmail, kCommand}) {
      for (const std::string_view key : KeysOf(type)) {
        if (std::ranges::find(keys, key) == keys.end()) keys.push_back(key);
      }
    }
    table_->AllowOnly(keys, "in a receiver");
    if (!table_->Has("type")) {
      table_->Complain("type", "this receiver needs a type; " + Suggest("", ReceiverTypeWords()));
    }
  }

  void ReadCommonKeys(const Config& config) {
    if (receiver_.name == kDefaultWebhook) {
      table_->Complain("name", "that name belongs to --webhook and SUMMARYD_WEBHOOK");
    }
    receiver_.is_default = table_->Bool("default").value_or(true);
    receiver_.min_severity = static_cast<Severity>(
        table_->Keyword("min_severity", SeverityWords().subspan(2), "min_severity").value_or(0) +
        2);
    // A mail server may take minutes to confirm, and each try that gives up earlier leaves a copy.
    // RFC 5321 asks a sender to wait 10 minutes.
    if (receiver_.type == kEmail) receiver_.timeout = std::chrono::minutes(10);
    receiver_.timeout = table_->Time("timeout").value_or(receiver_.timeout);
    if (receiver_.timeout < std::chrono::milliseconds(10) ||
        receiver_.timeout > std::chrono::minutes(10)) {
      table_->Complain("timeout", R"(timeout must be from "10ms" to "10m")");
    }
    receiver_.repeat = ReadRepeat(*table_, config.repeat);
    if (const auto path = table_->String("ca_file")) {
      receiver_.ca_file = std::filesystem::path(folder_) / *path;
    }
  }

  // The value of the environment variable that `key` names.
  std::optional<std::string> FromEnvironment(const Table& table, const std::string& key) {
    const std::optional<std::string> name = table.String(key);
    if (!name) return std::nullopt;
    if (!IsVariableName(*name)) {
      table.Complain(
          key, Printable(key) + " must be the name of an environment variable, not its value");
      return std::nullopt;
    }
    if (const auto found = variables_->available->find(*name);
        found != variables_->available->end() && !found->second.empty()) {
      variables_->used.insert(*found);
      return std::string(absl::StripAsciiWhitespace(found->second));
    }
    // A secret that was pasted here by mistake would not look like NAME_OF_IT.
    const bool conventional = (absl::StrContains(*name, "_") || name->size() < 16) &&
                              std::ranges::none_of(*name, absl::ascii_islower);
    receiver_.unusable = "the environment variable " +
                         (conventional ? Printable(*name) : "that " + Printable(key) + " names") +
                         " is not set";
    variables_->unset.push_back({.line = table.LineOf(key), .text = receiver_.unusable});
    return std::nullopt;
  }

  // From `key`, or from the variable that `key`_env names.
  std::optional<std::string> Secret(const std::string& key, bool required) {
    const std::string env_key = key + "_env";
    if (table_->Has(key) && table_->Has(env_key)) {
      table_->Complain(env_key, absl::StrFormat("give %s or %s, not both", key, env_key));
    } else if (required && !table_->Has(key) && !table_->Has(env_key)) {
      table_->Complain(key, absl::StrFormat("this receiver needs %s or %s", key, env_key));
    }
    return table_->Has(key) ? table_->String(key) : FromEnvironment(*table_, env_key);
  }

  void ComplainOfSecret(const std::string& key, const std::string& text) const {
    const bool inline_value = table_->Has(key);
    table_->Complain(inline_value ? key : key + "_env",
                     (inline_value ? key : "the value of " + key + "_env's variable") + " " + text);
  }

  void ReadHttp() {
    const bool pagerduty = receiver_.type == kPagerDuty;
    const std::optional<std::string> url = Secret("url", /*required=*/!pagerduty);
    if (url && !ParseHttpUrl(*url)) ComplainOfSecret("url", "is not an http:// or https:// URL");
    receiver_.url = url.value_or(pagerduty ? "https://events.pagerduty.com/v2/enqueue" : "");
    const auto secret = Secret(pagerduty ? "routing_key" : "secret", /*required=*/pagerduty);
    if (pagerduty && secret && secret->size() != 32) {
      ComplainOfSecret("routing_key", "is not 32 characters long, as PagerDuty's keys are");
    }
    receiver_.secret = secret.value_or("");
    receiver_.hold = table_->Time("hold").value_or(receiver_.hold);
    if (const std::optional<std::string> body = table_->String("body")) {
      if (const absl::Status status = CheckBody(*body); !status.ok())
        table_->Complain("body", MessageOf(status));
      receiver_.body = *body;
    }
    ReadHeaders("headers");
    ReadHeaders("headers_env");
  }

  void ReadHeaders(std::string_view key) {
    for (const Table* headers : table_->Tables(key)) {
      for (const std::string& name : headers->Keys()) {
        const std::string lower = absl::AsciiStrToLower(name);
        const auto value =
            key == "headers" ? headers->String(lower) : FromEnvironment(*headers, lower);
        if (name.empty() || !std::ranges::all_of(name, [](char c) {
              return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.';
            })) {
          headers->Complain(lower, "a header's name may hold letters, digits, -, _ and . only");
        } else if (value && std::ranges::any_of(*value, absl::ascii_iscntrl)) {
          headers->Complain(lower, "the header " + name + " holds a control character");
        } else if (value) {
          receiver_.headers.emplace_back(name, *value);
        }
      }
    }
  }

  void ReadEmail() {
    const std::optional<std::string> text = Secret("url", /*required=*/true);
    const std::optional<Url> url = text ? ParseUrl(*text) : std::nullopt;
    if (text && (!url || (url->scheme != "smtp" && url->scheme != "smtps"))) {
      ComplainOfSecret("url", "is not smtp://HOST:PORT or smtps://HOST:PORT");
    }
    receiver_.url = text.value_or("");
    receiver_.tls = table_->Bool("tls").value_or(true);
    receiver_.user = table_->String("user").value_or("");
    receiver_.secret = Secret("password", /*required=*/table_->Has("user")).value_or("");
    if (!receiver_.secret.empty() && !table_->Has("user")) {
      table_->Complain("password", "a password needs a user");
    }
    if (!receiver_.tls && url && url->scheme == "smtp" && !IsLoopback(url->host) &&
        (table_->Has("user") || !url->password.empty())) {
      table_->Complain("tls", "with tls = false the password would cross the network in the clear");
    }
    receiver_.from = table_->String("from").value_or("");
    receiver_.to = table_->Strings("to").value_or(std::vector<std::string>());
    if (!IsMailAddress(receiver_.from)) {
      table_->Complain("from",
                       R"(this receiver needs from = "name@example.org", with no more to it)");
    }
    if (receiver_.to.empty() || !std::ranges::all_of(receiver_.to, IsMailAddress)) {
      table_->Complain("to", R"(this receiver needs to = ["name@example.org"], one address each)");
    }
  }

  void ReadCommand() {
    receiver_.working_dir = folder_;
    variables_->used = receiver_.environment = *variables_->available;
    receiver_.command = table_->Strings("command").value_or(std::vector<std::string>());
    if (receiver_.command.empty() || receiver_.command[0].empty()) {
      table_->Complain("command", R"(this receiver needs command = ["program", "argument"])");
      return;
    }
    const std::string& program = receiver_.command[0];
    std::error_code ignored;
    if (absl::StrContains(program, " ") &&
        !std::filesystem::exists(std::filesystem::path(folder_) / program, ignored)) {
      table_->Complain("command",
                       R"(no shell splits a command, so write it as ["program", "argument"])");
    }
  }

  const Table* table_;
  std::string folder_;
  Variables* variables_;
  Receiver receiver_;
};

}  // namespace

Receiver ReadReceiver(const Table& table, const Config& config, const std::string& folder,
                      Variables& variables) {
  return ReceiverReader(table, folder, variables).Read(config);
}

Duration ReadRepeat(const Table& table, Duration otherwise) {
  const Duration repeat = table.Time("repeat").value_or(otherwise);
  if (repeat != Duration() && repeat < std::chrono::milliseconds(100)) {
    table.Complain("repeat", R"(repeat must be at least "100ms", or "0s" for no reminders)");
  }
  return repeat;
}

}  // namespace summaryd
