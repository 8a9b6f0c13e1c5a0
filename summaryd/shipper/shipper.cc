#include "summaryd/shipper/shipper.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <filesystem>
#include <set>
#include <span>
#include <thread>

#include "runtime/spool/root.h"

namespace summaryd {
namespace {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;

// Writers wake the Shipper only for findings and flushes, since a system call costs more than
// logging a scalar. So it polls for the rest.
constexpr Duration kPollTime = 25ms;

// Beats from a thread of its own, so that one huge PNG does not pass for a hang. It stops when the
// process is frozen, or when the loop has not come round for a minute.
class Heartbeat {
 public:
  explicit Heartbeat(spool::JobPage& page)
      : thread_([this, &page](const std::stop_token& stop) {
          std::mutex mutex;
          std::unique_lock lock(mutex);
          std::condition_variable_any timer;
          while (!stop.stop_requested()) {
            if (Now() < loop_seen_.load() + 60s) ++page.heartbeat;
            timer.wait_for(lock, stop, 250ms, [] { return false; });
          }
        }) {}

  void LoopCameRound() { loop_seen_ = Now(); }

 private:
  std::atomic<Instant> loop_seen_ = Now();
  std::jthread thread_;
};

}  // namespace

Shipper::Shipper(Options options) : options_(std::move(options)) {
  options_.route.wake = [job = options_.job] { job->Ring(); };
  jobs_.emplace_back(options_.job, options_.route, report_, /*adopted=*/false);
}

ShippingReport Shipper::Run() {
  spool::JobPage& page = options_.job->page();
  Heartbeat heartbeat(page);
  while (true) {
    const uint32_t doorbell = page.doorbell;
    heartbeat.LoopCameRound();
    if (Now() >= next_survey_) {
      report_.needs_successor = HasLostItsJobFile();
      if (report_.needs_successor) break;
      SurveySpools();
    }
    PumpAll();
    if (ShouldExit()) break;
    spool::WaitForBump(page.doorbell, doorbell, kPollTime);
  }
  jobs_.pop_front();
  for (JobShipper& adopted : jobs_) adopted.Retire();
  jobs_.clear();
  return report_;
}

void Shipper::SurveySpools() {
  const bool is_first = std::exchange(next_survey_, Now() + 2s) == Instant();
  const std::string home_root = std::filesystem::path(options_.job->path()).parent_path();
  int64_t other_jobs_bytes = 0;
  std::set<std::string> held;
  for (auto job = jobs_.begin(); job != jobs_.end();) {
    const std::string& path = job->job().path();
    // An adopted job that has a writer again goes back to it, and gets a helper of its own.
    if (job != jobs_.begin() && job->job().HasWriters()) {
      job = jobs_.erase(job);
      continue;
    }
    if (job != jobs_.begin() && path.starts_with(home_root + "/"))
      other_jobs_bytes += std::max<int64_t>(job->job().page().used_bytes, 0);
    held.insert(path);
    ++job;
  }
  for (const std::string& root : options_.roots) {
    for (const std::string& path : spool::ListJobs(root)) {
      if (held.contains(path)) continue;
      const absl::StatusOr<std::shared_ptr<spool::JobDir>> job = spool::JobDir::Open(path);
      if (!job.ok()) continue;
      if (root == home_root) other_jobs_bytes += std::max<int64_t>((*job)->page().used_bytes, 0);
      if ((*job)->HasWriters()) continue;
      if ((*job)->TryBecomeShipper()) {
        jobs_.emplace_back(*job, options_.route, report_, /*adopted=*/true);
      } else if (is_first) {
        (*job)->RingUrgently();  // A new job is a reason for its helper to try again.
      }
    }
  }
  options_.job->page().other_jobs_bytes = other_jobs_bytes;
}

bool Shipper::HasLostItsJobFile() const {
  return options_.job->Removed() &&
         std::ranges::any_of(jobs_.front().shipments(), [](const Shipment* shipment) {
           return access(shipment->stream().path().c_str(), F_OK) == 0;
         });
}

void Shipper::PumpAll() {
  std::vector<std::list<JobShipper>::iterator> awake;
  for (auto job = jobs_.begin(); job != jobs_.end(); ++job) {
    if (job == jobs_.begin() || !job->IsAsleep()) awake.push_back(job);
  }
  for (const auto& job : awake) job->Discover();
  const auto must_wait = [this](const Shipment& shipment) {
    return std::ranges::any_of(
        jobs_, [&](const JobShipper& job) { return job.HasPredecessorOf(shipment); });
  };
  for (const auto& job : awake) job->Pump(must_wait);
  for (const auto& job : std::span(awake).subspan(1)) {
    if (job->job().HasWriters() || (!job->has_streams() && job->Retire())) jobs_.erase(job);
  }
}

bool Shipper::ShouldExit() {
  JobShipper& home = jobs_.front();
  const Instant now = Now();
  // A job that got the same signal may be saving a checkpoint, and its end is still to be told.
  const auto is_winding_up = [](const Shipment* shipment) {
    return !shipment->writer_ended() && shipment->header().notice_signal() != 0;
  };
  if (options_.stop != nullptr && *options_.stop &&
      std::ranges::none_of(home.shipments(), is_winding_up)) {
    if (!stopping_since_) stopping_since_ = now;
    // The same signal may be ending the writers, so wait briefly to deliver their exits.
    const bool drained = home.SyncAll() && now > *stopping_since_ + 1s;
    if (drained || now > *stopping_since_ + 5s) {
      home.Retire();
      return true;
    }
  }
  if (home.HasWriters()) {
    writers_seen_ = now;
    return false;
  }
  if (now < writers_seen_ + options_.linger) return false;
  for (const JobShipper& job : jobs_) {
    for (const Shipment* shipment : job.shipments()) {
      // An adopted stream has been retried by its own helper, so it gets only one try.
      const bool waits_for_receiver = !shipment->waiting_message().empty();
      const bool hopeful = &job == &home || (shipment->trouble().ok() && !waits_for_receiver);
      const Instant end = waits_for_receiver ? writers_seen_ + options_.patience_for_receivers
                                             : std::max(writers_seen_, shipment->last_progress()) +
                                                   options_.patience;
      if (hopeful && now < end) return false;
    }
  }
  return !home.DiscoverNow() && home.Retire();
}

}  // namespace summaryd
