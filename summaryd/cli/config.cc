// `config check` and `config test`.
#include <algorithm>
#include <future>
#include <iostream>
#include <thread>

#include "runtime/base/checksum.h"
#include "runtime/base/text.h"
#include "summaryd/cli/commands.h"
#include "summaryd/cli/table.h"
#include "summaryd/config/config_file.h"
#include "summaryd/config/words.h"
#include "summaryd/notify/send.h"

namespace summaryd::cli {
namespace {

Message SampleMessage(const Config& config) {
  Message message;
  message.id = RandomId();
  v1::Incident& incident = message.incident;
  incident.set_id(Hex(RandomId()).substr(0, 12));
  incident.set_run("summaryd-config-test");
  incident.set_rule("config-test");
  incident.set_severity(v1::Incident::SEVERITY_WARNING);
  incident.set_step(412);
  incident.set_host(HostName());
  incident.set_opened_unix_seconds(UnixSeconds());
  incident.set_link(config.tensorboard_url);
  v1::Incident::Tensor& first = *incident.mutable_first();
  first.set_name("only_a_test");
  first.set_step(incident.step());
  first.mutable_counts()->set_nan(1);
  first.mutable_counts()->set_size(1);
  return message;
}

Outcome Try(const Receiver& receiver, Message message) {
  const std::atomic<bool> never = false;
  Outcome outcome = Send(receiver, {&message, 1}, never);
  // PagerDuty and Alertmanager keep an alert open, so resolve the sample there.
  if (outcome.status.ok() && (receiver.type == Receiver::Type::kPagerDuty ||
                              receiver.type == Receiver::Type::kAlertmanager)) {
    std::this_thread::sleep_for(RateLimitsOf(receiver.type).spacing);
    message.event = Message::Event::kResolved;
    outcome.status = Send(receiver, {&message, 1}, never).status;
  }
  return outcome;
}

}  // namespace

int ConfigCheck(const std::string& path) {
  const LoadedConfig loaded = LoadConfig(path);
  for (const std::string& error : loaded.errors) std::cerr << error << '\n';
  if (!loaded.errors.empty()) return 2;
  for (const std::string& unset : loaded.unset) {
    std::cerr << unset << " here; it must be where the file is used\n";
  }
  for (const std::string& warning : loaded.warnings) std::cerr << warning << '\n';
  std::vector<std::string> rules;
  rules.reserve(loaded.config.rules.size());
  for (const Rule& rule : loaded.config.rules) rules.push_back(rule.name);
  const auto repeats = std::ranges::unique(rules);
  std::cout << Printable(path, 600)
            << " is valid: " << Plural(loaded.config.receivers.size(), "receiver") << ", "
            << Plural(rules.size() - repeats.size(), "rule") << ".\n";
  return 0;
}

int ConfigTest(const std::string& path, const std::vector<std::string>& receivers) {
  const LoadedConfig loaded = LoadConfig(path);
  for (const std::string& error : loaded.errors) std::cerr << error << '\n';
  if (!loaded.errors.empty()) return 2;
  std::vector<Receiver> chosen = loaded.config.receivers;
  std::vector<std::string_view> names;
  names.reserve(chosen.size());
  for (const Receiver& receiver : loaded.config.receivers) names.emplace_back(receiver.name);
  for (const std::string& name : receivers) {
    if (std::ranges::count(names, name) == 0) {
      return Fail(Invalid("no receiver is named %s; %s", Quoted(name), Suggest(name, names)));
    }
  }
  std::erase_if(chosen, [&](const Receiver& receiver) {
    return !receivers.empty() && std::ranges::count(receivers, receiver.name) == 0;
  });
  if (chosen.empty()) return Fail(Invalid("%s has no receiver to test", Printable(path, 600)));

  std::vector<std::future<Outcome>> tries;
  tries.reserve(chosen.size());
  for (const Receiver& receiver : chosen) {
    tries.push_back(std::async(std::launch::async, Try, receiver, SampleMessage(loaded.config)));
  }
  std::vector<TablePrinter::Row> rows;
  bool all_worked = true;
  for (size_t i = 0; i < chosen.size(); ++i) {
    const Outcome outcome = tries[i].get();
    const std::string error = MessageOf(outcome.status);
    all_worked &= outcome.status.ok();
    rows.push_back(
        {chosen[i].name, WordOf(chosen[i].type), outcome.status.ok() ? "ok" : "FAILED",
         error + (error.empty() || outcome.answer.empty() ? "" : ": ") + outcome.answer});
  }
  TablePrinter().Print(rows);
  return all_worked ? 0 : 1;
}

}  // namespace summaryd::cli
