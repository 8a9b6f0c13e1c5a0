#include "summaryd/shipper/job_shipper.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <filesystem>

#include "runtime/base/checksum.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/spool/root.h"

namespace summaryd {

JobShipper::JobShipper(std::shared_ptr<spool::JobDir> job, const Route& route,
                       ShippingReport& report, bool adopted)
    : job_(std::move(job)),
      route_(&route),
      report_(&report),
      adopted_(adopted),
      notices_(job_, [this](uint64_t attempt_id) { return HasReader(attempt_id); }) {}

bool JobShipper::HasReader(uint64_t attempt_id) const {
  return std::ranges::any_of(slots_,
                             [&](const auto& slot) {
                               const Shipment& shipment = *slot.second.shipment;
                               return shipment.header().attempt_id() == attempt_id;
                             }) &&
         job_->HasWriters();
}

void JobShipper::Discover() {
  // The listing is repeated now and then: a writer can be killed before it has counted its stream.
  const uint32_t made = job_->page().streams_made;
  if (std::exchange(streams_made_, made) == made && Now() < next_listing_) return;
  next_listing_ = Now() + std::chrono::seconds(parked_.empty() ? 1 : 10);
  if (job_->Removed()) return;  // A newer job may have a directory of this name by now.
  unreadable_.clear();
  for (const uint64_t id : spool::ListStreams(job_->path())) {
    if (!slots_.contains(id) && !parked_.contains(id)) Open(id);
  }
}

bool JobShipper::DiscoverNow() {
  const size_t known = slots_.size();
  next_listing_ = {};
  Discover();
  return slots_.size() > known;
}

bool JobShipper::HasPredecessorOf(const Shipment& shipment) const {
  return std::ranges::any_of(
             ended_, [&](uint64_t id) { return slots_.at(id).shipment->Precedes(shipment); }) ||
         std::ranges::any_of(
             parked_, [&](const auto& slot) { return slot.second.shipment->Precedes(shipment); });
}

void JobShipper::Open(uint64_t stream_id) {
  absl::StatusOr<spool::StreamReader> stream = spool::StreamReader::Open(job_, stream_id);
  v1::StreamHeader header;
  if (stream.ok() && header.ParseFromString(stream->header())) {
    header.set_spool_folder(job_->path());
    header.set_adopted(adopted_);
    slots_[stream_id].shipment =
        std::make_unique<Shipment>(*std::move(stream), std::move(header), *route_, notices_);
    if (slots_[stream_id].shipment->writer_ended()) ended_.insert(stream_id);
    return;
  }
  const absl::Status status =
      stream.ok() ? absl::DataLossError(stream->path() + " has a bad header") : stream.status();
  // Keep the stream under another name. Its records may be whole, though nothing says which run
  // they belong to.
  const std::string aside =
      std::filesystem::path(job_->path()).replace_filename("damaged-" + Hex(stream_id));
  if (absl::IsDataLoss(status) &&
      rename(spool::StreamPath(job_->path(), stream_id).c_str(), aside.c_str()) == 0) {
    report_->problems.push_back(MessageOf(status) + "; moved to " + aside);
    spdlog::error("{}", report_->problems.back());
  } else {
    unreadable_[stream_id] = status;
  }
}

void JobShipper::Pump(absl::FunctionRef<bool(const Shipment&)> must_wait) {
  const uint32_t retries = job_->page().retry_requests;
  const bool retry = std::exchange(retry_requests_, retries) != retries;
  if (std::exchange(probes_ended_, route_->daemons->probes_ended()) !=
      route_->daemons->probes_ended()) {
    for (auto& [id, slot] : parked_) slot.shipment->RetrySoon();
    slots_.merge(parked_);
  }
  notices_.Pump();
  for (auto& [id, slot] : slots_) StartWaits(slot);
  for (auto& [id, slot] : slots_) {
    // Check every writer before sending anything. A stream that has just ended may have to go
    // before one that has just begun.
    slot.shipment->CheckWriter();
    if (slot.shipment->writer_ended()) ended_.insert(id);
  }
  for (auto& [id, slot] : slots_) {
    if (retry) slot.shipment->RetrySoon();
    Shipment& shipment = *slot.shipment;
    shipment.Pump([&] { return must_wait(shipment); });
  }
  for (auto slot = slots_.begin(); slot != slots_.end();) {
    const auto current = slot++;
    const bool finished = EndWaits(current->second);
    if (!finished && !current->second.shipment->CanPark()) continue;
    ended_.erase(current->first);
    auto removed = slots_.extract(current);
    if (!finished) parked_.insert(std::move(removed));
  }
}

void JobShipper::StartWaits(Slot& slot) {
  const spool::StreamControl& control = slot.shipment->stream().control();
  const uint32_t request = control.flush_requested;
  if (request != (slot.flush_targets ? slot.flush_request : control.flush_done.load())) {
    slot.flush_request = request;
    slot.flush_targets = TargetsFor(*slot.shipment, /*sync=*/false);
  }
  if (control.closed == 1 && !slot.close_targets) {
    slot.close_targets = TargetsFor(*slot.shipment, /*sync=*/true);
  }
}

bool JobShipper::EndWaits(Slot& slot) {
  spool::StreamReader& stream = slot.shipment->stream();
  spool::StreamControl& control = stream.control();
  if (notices_.IsBusy()) return false;  // The writer must print the notices before its wait ends.
  if (slot.flush_targets && Reached(*slot.flush_targets, /*synced=*/false)) {
    slot.flush_targets.reset();
    control.flush_done = slot.flush_request;
    spool::Bump(control.changes);
  }
  if (!slot.shipment->stored()) return false;
  if (slot.close_targets && !Reached(*slot.close_targets, /*synced=*/true)) return false;
  if (slot.shipment->done()) {
    ++report_->streams_delivered;
    report_->records_damaged += slot.shipment->damaged();
    stream.Remove();  // First, so that a process that waited for this leaves nothing behind.
  } else if (control.delivered == 0) {
    stream.RemoveSegments();  // What is left of the stream only stands for a waiting message.
  }
  if (control.delivered.exchange(1) == 0) spool::Bump(control.changes);
  return slot.shipment->done();
}

std::vector<JobShipper::Target> JobShipper::TargetsFor(const Shipment& shipment, bool sync) {
  Discover();  // After the request was read, so that no earlier stream is missed.
  std::vector<Target> targets;
  for (auto& [id, slot] : slots_) {
    if (!slot.shipment->SharesFolderWith(shipment)) continue;
    slot.shipment->Hurry(sync);
    Target& target = targets.emplace_back(Target{.stream_id = id, .sequences = {}});
    for (const spool::Lane lane : spool::kLanes) {
      target.sequences[lane] = slot.shipment->stream().control().committed[lane].Load();
    }
  }
  return targets;
}

bool JobShipper::Reached(const std::vector<Target>& targets, bool synced) const {
  return std::ranges::all_of(targets, [&](const Target& target) {
    const auto slot = slots_.find(target.stream_id);
    if (slot == slots_.end()) return !parked_.contains(target.stream_id);
    if (slot->second.shipment->stored()) return true;
    const spool::StreamControl& control = slot->second.shipment->stream().control();
    return slot->second.shipment->accepted() &&
           std::ranges::all_of(spool::kLanes, [&](spool::Lane lane) {
             return (synced ? control.synced : control.written)[lane].Load() >=
                    target.sequences[lane];
           });
  });
}

bool JobShipper::SyncAll() {
  bool synced = true;
  for (auto& [id, slot] : slots_) {
    const spool::StreamControl& control = slot.shipment->stream().control();
    const bool behind = std::ranges::any_of(spool::kLanes, [&](spool::Lane lane) {
      return control.synced[lane].Load() < control.committed[lane].Load();
    });
    if (behind) slot.shipment->Hurry(/*sync=*/true);
    synced = synced && (slot.shipment->stored() || (!behind && !slot.shipment->writer_ended()));
  }
  return synced;
}

bool JobShipper::Retire() {
  if (!job_->TryExcludeWriters()) return false;
  DiscoverNow();
  if (!has_streams() && unreadable_.empty()) job_->Remove();
  for (const auto& [id, status] : unreadable_) report_->problems.push_back(MessageOf(status));
  for (const Shipment* shipment : shipments()) {
    if (!shipment->waiting_message().empty()) {
      report_->problems.push_back(absl::StrFormat("run %s: %s. It is kept in %s",
                                                  Quoted(shipment->header().run()),
                                                  shipment->waiting_message(), job_->path()));
      continue;
    }
    report_->problems.push_back(absl::StrFormat(
        "run %s: %s still in %s: %s", Quoted(shipment->header().run()),
        Plural(spool::Backlog(shipment->stream().control()), "record"), job_->path(),
        shipment->trouble().ok() ? "out of time" : Printable(MessageOf(shipment->trouble()), 600)));
  }
  return true;
}

std::vector<const Shipment*> JobShipper::shipments() const {
  std::vector<const Shipment*> shipments;
  shipments.reserve(slots_.size() + parked_.size());
  for (const auto* slots : {&slots_, &parked_}) {
    for (const auto& [id, slot] : *slots) shipments.push_back(slot.shipment.get());
  }
  return shipments;
}

}  // namespace summaryd
