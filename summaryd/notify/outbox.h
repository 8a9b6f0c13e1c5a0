#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "summaryd/alerts/incident_book.h"
#include "summaryd/base/executor.h"
#include "summaryd/notify/owed.h"
#include "summaryd/notify/policies.h"
#include "summaryd/store/disk.h"
#include "summaryd/v1/status.pb.h"

namespace summaryd {

// Hands one run's incidents to their receivers' couriers. Each incident records what each receiver
// has been told and whether a message is on its way, so the journal is the durable queue, and a
// thousand changes to an incident are one message. Use only on the run's strand.
class Outbox {
 public:
  // What the outbox needs of its run.
  class Host {
   public:
    virtual ~Host() = default;
    // Null for a job that this daemon does not notify for.
    virtual std::shared_ptr<const Policy> PolicyOf(uint64_t job_id) const = 0;
    // To the run in TensorBoard. Empty if its URL is not known.
    virtual std::string Link(const Config& config) const = 0;
    virtual std::vector<v1::Silence> Silences() const = 0;
    virtual bool embedded() const = 0;
    virtual bool draining() const = 0;
    // `key` is the same for repeats of one warning.
    virtual void Warn(uint64_t job_id, const std::string& key, const std::string& text) = 0;
    // Gives a function that any thread may call to run a task on the strand after a delay, and then
    // Review(). It keeps the outbox alive.
    virtual std::function<void(Duration, Task)> Scheduler() = 0;
  };

  // How long a job's exit waits for a first try.
  struct Patience {
    Duration to_start;  // One that is further off is not waited for.
    std::optional<Duration> in_all;
  };

  Outbox(Host& host, IncidentBook& book, Patience patience)
      : host_(&host), book_(&book), patience_(patience) {}

  // Takes on incidents that have not changed, as those from a journal.
  void Adopt(const std::vector<v1::Incident*>& incidents);
  // Takes on the book's changed incidents, and submits what is due.
  void Review();
  // After a new config: what a receiver refused of an incident that still fires is owed again.
  void ForgetRefusals();

  // Whether each message that the job should wait for has been tried once.
  bool AllTried(uint64_t job_id) const;
  // Whether nothing is left to send or, with `or_retrying`, nothing but retries.
  bool Quiet(bool or_retrying) const;

 private:
  // A message that is waiting for its time, or is with a courier.
  struct Slot {
    Instant since = Now();
    std::shared_ptr<Courier> courier;  // Null while it waits.
    Instant awaited_until;
    bool tried = false;
  };
  using Slots = std::map<std::string, Slot>;  // By receiver.
  // What the steps of one review share.
  struct Round {
    std::optional<std::vector<v1::Silence>> silences;
    Instant wake;
  };

  // Returns whether the incident needs looking at again.
  bool ReviewIncident(v1::Incident& incident, Slots& slots, Round& round);
  bool IsMuted(v1::Incident& incident, Round& round);
  void Advance(v1::Incident& incident, const Receiver& receiver, Message::Event event,
               const Policy& policy, Slot& slot, Round& round);
  void Cancel(v1::Incident& incident, const std::string& receiver, Slots& slots);
  void OnTried(v1::Incident& incident, const std::string& receiver, const Message& sent,
               const absl::Status& result, bool settled);
  void SetPending(v1::Incident& incident, const std::string& receiver, bool pending);

  Host* host_;
  IncidentBook* book_;
  Patience patience_;
  // In the order in which they opened.
  std::map<std::pair<double, v1::Incident*>, Slots> active_;
  std::optional<Instant> timer_;
};

}  // namespace summaryd
