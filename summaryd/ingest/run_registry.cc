#include "summaryd/ingest/run_registry.h"

#include <future>

#include "runtime/base/status.h"
#include "summaryd/ingest/requests.h"

namespace summaryd {

RunRegistry::RunRegistry(DaemonOptions options)
    : context_(std::move(options)), names_(*context_.options.disk, context_.options.logdir) {}

RunRegistry::~RunRegistry() {
  context_.workers.Stop();
  context_.policies.Stop();
  // Work that will now never run holds its run, which holds that work.
  for (const std::shared_ptr<Run>& run : Runs()) run->DropPendingWork();
}

absl::StatusOr<std::shared_ptr<Run>> RunRegistry::Find(v1::StreamHeader& header) {
  SUMMARYD_ASSIGN_OR_RETURN(const RunName name, CheckHeader(header));
  header.set_run(name.path());
  const bool embedded = context_.options.embedded();
  if (embedded && !header.log_dir().starts_with('/')) return Invalid("the log_dir is not absolute");
  const Location base =
      embedded ? Location{.root = header.log_dir(), .relative = ""} : names_.Resolve(name, header);
  return RunAt(base, embedded ? name.path() : base.relative);
}

void RunRegistry::Reconfigure(Config config) {
  context_.policies.Set("", std::move(config));
  for (const std::shared_ptr<Run>& run : Runs()) {
    run->strand().Post([run] { run->alerts().OnNewConfig(); });
  }
  ResumeDeliveries();
}

std::vector<std::shared_ptr<Run>> RunRegistry::Runs() {
  std::vector<std::shared_ptr<Run>> runs;
  const MutexLock lock(mutex_);
  for (const auto& [path, weak] : runs_) {
    if (std::shared_ptr<Run> run = weak.lock()) runs.push_back(std::move(run));
  }
  return runs;
}

void RunRegistry::ResumeDeliveries() {
  if (context_.policies.Get("")->couriers.empty()) return;
  context_.workers.Post([this] {
    ForEachFolder(
        {.root = context_.options.logdir, .relative = ""}, [this](const Location& folder) {
          JournalReader reader;
          reader.ReadFolder(*context_.options.disk, folder);
          const auto is_left = [policy = context_.policies.Get("")](const v1::Incident& incident) {
            return IsLeftFor(*policy, incident);
          };
          if (std::ranges::any_of(reader.Incidents(), is_left)) {
            const std::shared_ptr<Run> run = RunAt(folder, folder.relative).value_or(nullptr);
            if (run) run->strand().Post([run] { run->alerts().ResumeDeliveries(); });
          }
          return !context_.draining;
        });
  });
}

absl::StatusOr<std::shared_ptr<Run>> RunRegistry::RunAt(const Location& base,
                                                        const std::string& label) {
  const MutexLock lock(mutex_);
  if (context_.draining) return absl::UnavailableError("the daemon is stopping");
  if (runs_.size() >= sweep_at_) {
    std::erase_if(runs_, [](const auto& entry) { return entry.second.expired(); });
    sweep_at_ = (2 * runs_.size()) + 16;
  }
  std::weak_ptr<Run>& known = runs_[base.path()];
  std::shared_ptr<Run> run = known.lock();
  if (!run) known = run = std::make_shared<Run>(context_, base, label);
  return run;
}

bool RunRegistry::Drain(Duration timeout, bool await_retries) {
  const Instant deadline = Now() + timeout;
  {
    const MutexLock lock(mutex_);
    context_.draining = true;
  }
  context_.policies.Hurry();
  const std::vector<std::shared_ptr<Run>> runs = Runs();
  for (const std::shared_ptr<Run>& run : runs) run->strand().Post([run] { run->Drain(); });
  for (const std::shared_ptr<Run>& run : runs) {
    for (Duration pause{};; pause = std::chrono::milliseconds(20)) {
      const auto quiet = std::make_shared<std::promise<bool>>();
      std::future<bool> answer = quiet->get_future();
      run->strand().PostAfter(
          pause, [=] { quiet->set_value(run->alerts().Quiet(/*or_retrying=*/!await_retries)); });
      if (answer.wait_until(deadline) != std::future_status::ready) return false;
      if (answer.get()) break;
    }
  }
  return true;
}

}  // namespace summaryd
