// Which rank and which job this process is, from its environment and its ancestry.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace summaryd {

// The rank that a launcher gave this process, if the job shows signs of being distributed.
std::optional<uint32_t> RankFromEnvironment();

// The id that a scheduler gave this job, as its users write it. Empty if there is none.
std::string SchedulerJobFromEnvironment();
// How often the scheduler has started the job again.
uint32_t SchedulerRestartsFromEnvironment();

// The id that this process shares with the rest of its job: an ancestor's, if one has a writer
// open in the spool `root`; else, for a rank, one that its peers arrive at too; else its own.
uint64_t FindJobId(const std::string& root, bool is_rank);

// Whether this process was forked and has not called exec since.
bool IsForkedChild();

}  // namespace summaryd
