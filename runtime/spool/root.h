// Where spools live: a root holds one directory a job, and a job one directory a stream.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace summaryd::spool {

// Returns the possible roots in order of preference: SUMMARYD_SPOOL if it is set, the default, and
// fallbacks for machines where the default cannot be used.
std::vector<std::string> CandidateRoots();

// Returns the roots that `sync`, `status` and the helpers look in. That is SUMMARYD_SPOOL alone if
// it is set and can be used.
std::vector<std::string> RootsInUse();

// Creates `root` if needed, private to this user. Refuses one that another user could tamper with.
absl::Status PrepareRoot(const std::string& root);

// Fails unless `path` is a directory that this user owns, and not a symlink.
absl::Status CheckOwnDirectory(const std::string& path);

// SUMMARYD_SPOOL_CAP_MB in bytes, or the default.
absl::StatusOr<uint64_t> CapFromEnvironment();

std::string JobPath(const std::string& root, uint64_t job_id);

// The paths of this user's jobs under `root`.
std::vector<std::string> ListJobs(const std::string& root);

// The ids of the streams of a job.
std::vector<uint64_t> ListStreams(const std::string& job_path);

std::string StreamPath(const std::string& job_path, uint64_t stream_id);

}  // namespace summaryd::spool
