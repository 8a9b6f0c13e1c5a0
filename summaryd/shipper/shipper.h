#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "runtime/base/clock.h"
#include "summaryd/shipper/job_shipper.h"

namespace summaryd {

// Streams a job's spool to its daemons, along with the spools that earlier helpers left behind.
// It needs one thread, which may be a helper process's or any other.
class Shipper {
 public:
  struct Options {
    // The caller holds this job's Shipper lock.
    std::shared_ptr<spool::JobDir> job;
    // Spools in which to adopt jobs that have neither writers nor a Shipper.
    std::vector<std::string> roots;
    // `wake` is filled in.
    Route route;
    // Once the writers are gone: how long to stay for a new one, and to try without progress.
    Duration linger = std::chrono::milliseconds(500);
    Duration patience = std::chrono::seconds(10);
    // The same for a message that waits for its receiver. It covers the try after 63 s.
    Duration patience_for_receivers = std::chrono::seconds(65);
    // Once this is true, Run() returns when all that was logged is synced, and within 5 s. It stays
    // for a writer that has had a scheduler's notice.
    const std::atomic<bool>* stop = nullptr;
  };

  explicit Shipper(Options options);

  // Returns when the job's writers are gone and all is delivered, or nothing has advanced for
  // `patience`.
  ShippingReport Run();

 private:
  void SurveySpools();
  void PumpAll();
  bool ShouldExit();
  bool HasLostItsJobFile() const;

  Options options_;
  ShippingReport report_;
  std::list<JobShipper> jobs_;  // The first is options_.job.
  std::optional<Instant> stopping_since_;
  Instant writers_seen_ = Now();
  Instant next_survey_;
};

}  // namespace summaryd
