#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "summaryd/alerts/ledger.h"
#include "summaryd/base/executor.h"
#include "summaryd/notify/pending.h"
#include "summaryd/notify/policies.h"
#include "summaryd/v1/status.pb.h"

namespace summaryd {

// Hands one run's incidents to their receivers' queues. Each incident records what each receiver
// has been told and whether a message is on its way, so the journal is the durable queue, and a
// thousand changes to an incident are one message. Use only on the run's strand.
class Outbox {
 public:
  // What the outbox needs of its run.
  class Host {
   public:
    virtual ~Host() = default;
    // Null for a job that this daemon cannot notify for.
    virtual std::shared_ptr<const Policy> PolicyOf(uint64_t job_id) const = 0;
    virtual bool HasRanks(uint64_t job_id) const = 0;
    // To the incident in TensorBoard. Empty if its URL is not known.
    virtual std::string Link(const Config& config, const std::string& id) const = 0;
    // As Incident.explain_flags.
    virtual std::string ExplainFlags() const = 0;
    virtual std::vector<v1::Silence> Silences() const = 0;
    // Whether the messages leave from a job's own host, and so cannot count on outliving the job.
    virtual bool leaves_from_job() const = 0;
    // Whether the receiver hears of this incident through another config.
    virtual bool IsToldElsewhere(const v1::Incident& incident, const Receiver& receiver) const = 0;
    virtual bool draining() const = 0;
    // `key` is the same for repeats of one warning.
    virtual void Warn(uint64_t job_id, const std::string& key, const std::string& text) = 0;
    // Gives a function that any thread may call to run a task on the strand after a delay, and then
    // Review(). It keeps the outbox alive.
    virtual std::function<void(Duration, Task)> Scheduler() = 0;
  };

  // How long a job's exit waits for a first try.
  struct ExitWait {
    Duration to_start;  // A try that is further off is not waited for.
    std::optional<Duration> in_all;
  };

  Outbox(Host& host, Ledger& ledger, ExitWait exit_wait)
      : host_(&host), ledger_(&ledger), exit_wait_(exit_wait) {}

  // Notes in the incident where a reader finds more about it.
  void AddLinks(const v1::Incident& incident);

  // Has the next Review() look at an incident that has not changed, such as one from a journal.
  void Include(v1::Incident& incident);
  // Includes every incident that has a message to come, as is needed when a stream has ended.
  void IncludeActive();
  // Submits what is due of the incidents that have changed, were included, or whose time has come.
  void Review();
  // The job's messages that have failed count as new: each gets an early try, which is awaited.
  void RetrySoon(uint64_t job_id);

  // After a new config: what a receiver refused of an incident that still fires is pending again.
  void ForgetRefusals(v1::Incident& incident);

  // Whether each message that the job should wait for has been tried once.
  bool AllTried(uint64_t job_id) const { return !awaited_.contains(job_id); }
  // Whether a message is about to be tried that a logging call of the job should wait for.
  bool HoldsUpCall(uint64_t job_id) const;
  // Says which of the job's messages is still pending, and why. Empty if none is.
  std::string WaitingMessage(uint64_t job_id) const;
  // Whether nothing is left to send but retries.
  bool IsIdle() const;
  uint64_t first_tries() const { return first_tries_; }

 private:
  // A message that is waiting for its time, or is in a receiver's queue.
  struct Slot {
    Instant since = Now();
    std::shared_ptr<ReceiverQueue> queue;  // Null while it waits.
    Instant awaited_until;
    bool holds_up_call = false;
    bool tried = false;
  };
  struct Entry {
    std::map<std::string, Slot> slots;  // By receiver.
    Instant wake = Instant::max();      // When to look at the incident again.
  };

  void ReviewIncident(v1::Incident& incident, Entry& entry);
  void ReviewReceiver(v1::Incident& incident, const Receiver& receiver, const Policy& policy,
                      bool live, Entry& entry);
  bool IsMuted(v1::Incident& incident);
  Duration GroupWait(const v1::Incident& incident, const Config& config, bool live) const;
  void Advance(v1::Incident& incident, const Receiver& receiver, const PendingNotification& pending,
               const Policy& policy, bool live, Entry& entry);
  void Cancel(v1::Incident& incident, const std::string& receiver, Entry& entry, bool keep_pending);
  void OnTried(v1::Incident& incident, const std::string& receiver, const Message& sent,
               const Outcome& outcome, bool settled);
  void SetPending(v1::Incident& incident, const std::string& receiver, bool pending);
  void SetTimer();

  Host* host_;
  Ledger* ledger_;
  ExitWait exit_wait_;
  std::map<v1::Incident*, Entry> active_;
  std::set<std::pair<Instant, v1::Incident*>> wakes_;
  std::set<std::pair<double, v1::Incident*>> to_review_;  // In the order in which they opened.
  std::map<uint64_t, std::set<v1::Incident*>> awaited_;   // By job.
  std::optional<std::vector<v1::Silence>> silences_;      // Read once in a review.
  std::optional<Instant> timer_;
  uint64_t first_tries_ = 0;
};

// Whether the incident is too old for its pending messages to be taken up again.
bool IsStale(const v1::Incident& incident);

}  // namespace summaryd
