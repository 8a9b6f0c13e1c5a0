#include <filesystem>
#include <iostream>
#include <thread>

#include "runtime/base/checksum.h"
#include "runtime/base/credentials.h"
#include "runtime/base/names.h"
#include "runtime/base/text.h"
#include "runtime/spool/root.h"
#include "summaryd/cli/commands.h"
#include "summaryd/cli/shipping.h"

namespace summaryd::cli {
namespace {

using std::chrono_literals::operator""ms;

// Longer than a helper keeps trying, so a helper that cannot deliver has released its job by then.
constexpr Duration kHelperWait = 12'000ms;

struct Survey {
  std::vector<std::string> running;  // Jobs that have writers.
  std::vector<std::string> held;     // Ended jobs with streams that some helper is working on.
};

// Also has each helper retry now.
Survey SurveyJobs(const std::vector<std::string>& roots) {
  Survey survey;
  for (const std::string& root : roots) {
    for (const std::string& path : spool::ListJobs(root)) {
      const auto job = spool::JobDir::Open(path);
      if (!job.ok()) continue;
      (*job)->RingUrgently();
      if ((*job)->HasWriters()) {
        survey.running.push_back(path);
      } else if ((*job)->HasShipper() && !spool::ListStreams(path).empty()) {
        survey.held.push_back(path);
      }
    }
  }
  return survey;
}

// Makes a job with no streams, since a Shipper needs a job of its own.
absl::StatusOr<std::shared_ptr<spool::JobDir>> MakeEmptyJob() {
  absl::Status error;
  for (const std::string& root : spool::CandidateRoots()) {
    const absl::Status prepared = spool::PrepareRoot(root);
    const std::string path = spool::JobPath(root, RandomId());
    // Count as a writer until the Shipper's lock is taken, so that no helper adopts the job.
    const auto joined = prepared.ok() ? spool::JobDir::Join(path, 0) : prepared;
    auto job = joined.ok() ? spool::JobDir::Open(path) : joined.status();
    if (job.ok() && (*job)->TryBecomeShipper()) return job;
    error.Update(job.ok() ? absl::AbortedError(path + " was taken") : job.status());
  }
  return error;
}

}  // namespace

int Sync(const std::string& address, bool use_environment) {
  Shipper::Options options;
  if (!address.empty()) {
    if (const absl::Status status = CheckAddress(address); !status.ok()) return Fail(status);
    options.route.redirect = AbsoluteAddress(address);
  }
  options.route.credentials_path = CredentialsFromEnvironment();
  options.roots = spool::RootsInUse();
  options.route.trust_environment = use_environment;
  options.linger = {};
  const size_t held_at_first = SurveyJobs(options.roots).held.size();
  for (const Instant deadline = Now() + kHelperWait;
       !SurveyJobs(options.roots).held.empty() && Now() < deadline;) {
    std::this_thread::sleep_for(100ms);
  }
  const std::vector<std::string> roots = options.roots;
  absl::StatusOr<std::shared_ptr<spool::JobDir>> home = MakeEmptyJob();
  if (!home.ok()) return Fail(home.status());
  options.job = *std::move(home);
  ShippingReport report = ShipFromThisProcess(std::move(options));

  const Survey survey = SurveyJobs(roots);
  for (const std::string& path : survey.held) {
    report.problems.push_back(
        path + " is with a running helper, which has not delivered it yet; see `summaryd status`");
  }
  if (report.streams_delivered > 0) {
    std::cout << "Delivered " << Plural(report.streams_delivered, "stream") << ".\n";
  } else if (report.problems.empty()) {
    std::cout << (held_at_first > 0 ? "All is delivered.\n" : "Nothing is waiting.\n");
  }
  if (report.records_damaged > 0) {
    std::cout << "Lost " << Plural(report.records_damaged, "record")
              << " to damage in the spool.\n";
  }
  if (!survey.running.empty()) {
    std::cout << "Left " << Plural(survey.running.size(), "running job")
              << " to deliver by itself.\n";
  }
  for (const std::string& problem : report.problems) Tell("not delivered: " + problem);
  return report.problems.empty() ? 0 : 1;
}

}  // namespace summaryd::cli
