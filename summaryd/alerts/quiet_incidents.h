#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "summaryd/alerts/ledger.h"

namespace summaryd {

// Times how long each job has logged nothing, for each `quiet` rule, and opens and resolves their
// incidents. Reads no clock. Not thread-safe.
class QuietIncidents {
 public:
  using Tags = absl::flat_hash_set<std::string>;
  struct Time {
    Instant steady;
    double unix_seconds = 0;
  };

  explicit QuietIncidents(Ledger& ledger) : ledger_(&ledger), index_(&ledger.index()) {}

  // Whether NoteActivity() has a use for the tags.
  static bool NeedsTags(Rules rules, const std::string& run);

  // A stream has connected, which starts the job's clocks anew.
  void Connect(const v1::StreamHeader& stream, Time now);
  // The stream has logged something. Returns the incidents that this resolves.
  std::vector<const v1::Incident*> NoteActivity(const v1::StreamHeader& stream, int64_t step,
                                                const Tags& tags, Time now, Rules rules);

  struct Review {
    std::vector<const v1::Incident*> news;
    std::optional<Duration> again_in;  // Unset if no rule applies.
  };
  // Looks whether the job of a running stream has been quiet for too long.
  Review Check(const v1::StreamHeader& stream, Time now, Rules rules);

 private:
  using List = IncidentIndex::List;
  struct Clock {
    Time heard;
    int64_t step = 0;
    int spells = 0;  // How often the job was heard from again after being quiet.
  };
  struct Job {
    bool has_ranks = false;
    Clock any_tag;
    std::map<std::string, Clock> by_rule;  // Of the rules that count only some tags.
  };

  // `rule` is one of `applying`.
  static Clock& ClockOf(Job& job, const Rule& rule, const std::vector<const Rule*>& applying);
  const v1::Incident* MarkQuiet(const v1::StreamHeader& stream, const Rule& rule,
                                const Clock& clock, Duration after, Time now);

  Ledger* ledger_;
  IncidentIndex* index_;
  std::map<uint64_t, Job> jobs_;
};

}  // namespace summaryd
