#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "runtime/spool/job_dir.h"
#include "summaryd/shipper/notice_board.h"
#include "summaryd/shipper/shipment.h"

namespace summaryd {

// What became of the streams that a Shipper took on.
struct ShippingReport {
  uint64_t streams_delivered = 0;
  uint64_t records_damaged = 0;
  // The job's file was deleted while its streams are still there, so a new Shipper must take over.
  bool needs_successor = false;
  std::vector<std::string> problems;  // One line for each stream that was not delivered.
};

// Ships the streams of one job, and answers its writers' flushes. Not thread-safe.
class JobShipper {
 public:
  // The caller holds the job's Shipper lock. `route` and `report` outlive this object. An `adopted`
  // job is one that this helper was not started for.
  JobShipper(std::shared_ptr<spool::JobDir> job, const Route& route, ShippingReport& report,
             bool adopted);

  // Takes on streams that have appeared.
  void Discover();
  // The same, without trusting the writers' count. Returns whether there were any.
  bool DiscoverNow();

  // Whether a stream of this job must be delivered before the data of `shipment`.
  bool HasPredecessorOf(const Shipment& shipment) const;

  // `must_wait` says whether a shipment's data has to wait for another's.
  void Pump(absl::FunctionRef<bool(const Shipment&)> must_wait);

  // Whether every stream is parked, and none has a reason to try again.
  bool IsAsleep() const {
    return slots_.empty() && !parked_.empty() && probes_ended_ == route_->daemons->probes_ended();
  }
  bool has_streams() const { return !slots_.empty() || !parked_.empty(); }
  // A writer holds the job's file, or the control file of its stream.
  bool HasWriters() const { return slots_.size() > ended_.size() || job_->HasWriters(); }

  // Has every stream synced up to its present end, and reports whether that is so.
  bool SyncAll();

  // Lets go of a job that has no writers: deletes its directory if nothing is left in it, and else
  // reports what is. False if the job has a writer after all.
  bool Retire();

  spool::JobDir& job() const { return *job_; }
  std::vector<const Shipment*> shipments() const;

 private:
  // A point that a stream must reach.
  struct Target {
    uint64_t stream_id;
    spool::PerLane<uint64_t> sequences;
  };
  struct Slot {
    std::unique_ptr<Shipment> shipment;
    uint32_t flush_request = 0;
    std::optional<std::vector<Target>> flush_targets;
    std::optional<std::vector<Target>> close_targets;
  };

  void Open(uint64_t stream_id);
  // The present ends of the streams that write to the folder of `shipment`, its own among them.
  // Forked children write streams of their own, which their parent's flush has to cover.
  std::vector<Target> TargetsFor(const Shipment& shipment, bool sync);
  bool Reached(const std::vector<Target>& targets, bool synced) const;
  // Whether a writer of that attempt may still print notices.
  bool HasReader(uint64_t attempt_id) const;
  void StartWaits(Slot& slot);
  // Returns whether the stream is finished with.
  bool EndWaits(Slot& slot);

  std::shared_ptr<spool::JobDir> job_;
  const Route* route_;
  ShippingReport* report_;
  bool adopted_;
  NoticeBoard notices_;
  std::map<uint64_t, Slot> slots_;
  // Ended streams that wait for an absent daemon, at no cost; see DaemonState.
  std::map<uint64_t, Slot> parked_;
  uint64_t probes_ended_ = 0;
  std::set<uint64_t> ended_;  // Those of slots_ whose writer is gone.
  std::map<uint64_t, absl::Status> unreadable_;
  uint32_t streams_made_ = 0;
  uint32_t retry_requests_ = 0;
  Instant next_listing_;
};

}  // namespace summaryd
