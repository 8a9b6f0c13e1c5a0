#include "summaryd/daemon/run_registry.h"

#include <climits>
#include <future>

#include "absl/strings/str_cat.h"
#include "runtime/base/checksum.h"
#include "runtime/base/status.h"
#include "summaryd/daemon/requests.h"
#include "summaryd/events/records.h"

namespace summaryd {

namespace {

std::string AttemptKey(const v1::StreamHeader& header) {
  return absl::StrCat(header.attempt_id(), "\n", header.run(), "\n", header.user(), "\n",
                      header.log_dir());
}

}  // namespace

RunRegistry::RunRegistry(DaemonOptions options)
    : context_(std::move(options)), names_(*context_.options.disk, context_.options.logdir) {}

RunRegistry::~RunRegistry() {
  context_.workers.Stop();
  context_.policies.Stop();
  // A pending task and its run keep each other alive, so drop the tasks.
  for (const std::shared_ptr<Run>& run : Runs()) run->DropPendingWork();
  std::vector<std::shared_ptr<Strand>> strands;
  {
    const MutexLock lock(mutex_);
    for (const auto& [name, strand] : look_ups_) strands.push_back(strand.lock());
  }
  for (const std::shared_ptr<Strand>& strand : strands) {
    if (strand) strand->Clear();
  }
}

void RunRegistry::SweepIfDue() {
  if (runs_.size() + attempts_.size() + look_ups_.size() < sweep_at_) return;
  const auto is_gone = [](const auto& entry) { return entry.second.expired(); };
  std::erase_if(runs_, is_gone);
  std::erase_if(attempts_, is_gone);
  std::erase_if(look_ups_, is_gone);
  sweep_at_ = (2 * (runs_.size() + attempts_.size() + look_ups_.size())) + 16;
}

void RunRegistry::PostLookUp(const std::string& name, Task task) {
  const absl::StatusOr<RunName> normal = RunName::Parse(name);
  std::shared_ptr<Strand> strand;
  {
    const MutexLock lock(mutex_);
    SweepIfDue();
    std::weak_ptr<Strand>& known = look_ups_[normal.ok() ? normal->path() : ""];
    strand = known.lock();
    if (!strand) known = strand = std::make_shared<Strand>(context_.workers);
  }
  strand->Post(std::move(task));
}

void RunRegistry::ExpectOpenStreams() {
  if (!context_.open_streams) return;
  for (const v1::OpenStream& stream : context_.open_streams->TakeOver()) {
    const absl::StatusOr<RunName> folder = RunName::Parse(stream.folder());
    if (!folder.ok()) continue;
    const Location base = {.root = context_.options.logdir, .relative = folder->path()};
    const std::shared_ptr<Run> run = RunAt(base, base.relative).value_or(nullptr);
    if (!run) continue;
    run->strand().Post([run, stream] { run->alerts().Expect(stream); });
    const MutexLock lock(mutex_);
    attempts_[AttemptKey(stream.header())] = run;
  }
}

absl::StatusOr<std::shared_ptr<Run>> RunRegistry::Find(v1::StreamHeader& header) {
  SUMMARYD_ASSIGN_OR_RETURN(const RunName name, CheckHeader(header));
  header.set_run(name.path());
  const bool embedded = context_.options.embedded();
  if (embedded && !header.log_dir().starts_with('/')) return Invalid("the log_dir is not absolute");
  if (!embedded) KeepPublicFields(header);  // A client must not choose files of this host.
  std::shared_ptr<Run> run;
  {
    const MutexLock lock(mutex_);
    if (!context_.draining) run = attempts_[AttemptKey(header)].lock();
  }
  if (run) return run;
  Location base = {.root = header.log_dir(), .relative = ""};
  if (!embedded) {
    base = names_.Resolve(name, header);
  } else if (!header.spool_folder().empty()) {
    base.root = ReadSmallFile(RenamedFolderFile(header), PATH_MAX).value_or(base.root);
  }
  SUMMARYD_ASSIGN_OR_RETURN(run, RunAt(base, embedded ? name.path() : base.relative));
  const MutexLock lock(mutex_);
  attempts_[AttemptKey(header)] = run;
  return run;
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
  if (context_.policies.Get("")->queues.empty()) return;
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
  std::shared_ptr<Run> old;
  {
    const MutexLock lock(mutex_);
    old = runs_[base.path()].lock();
  }
  const std::string old_path = old ? old->location().path() : base.path();
  const MutexLock lock(mutex_);
  if (context_.draining) return absl::UnavailableError("the daemon is stopping");
  SweepIfDue();
  std::weak_ptr<Run>& known = runs_[base.path()];
  if (old_path != base.path() && known.lock() == old) {
    // Its folder was renamed, so this path is free for another run.
    known.reset();
    runs_[runs_[old_path].expired() ? old_path : absl::StrCat(old_path, "\n", RandomId())] = old;
  }
  std::shared_ptr<Run> run = known.lock();
  if (!run) known = run = std::make_shared<Run>(context_, base, label);
  return run;
}

bool RunRegistry::Drain(Duration timeout) {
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
      run->strand().PostAfter(pause, [=] { quiet->set_value(run->alerts().IsIdle()); });
      if (answer.wait_until(deadline) != std::future_status::ready) return false;
      if (answer.get()) break;
    }
  }
  return true;
}

}  // namespace summaryd
