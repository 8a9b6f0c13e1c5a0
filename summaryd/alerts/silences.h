// Silences are files, so they need no running daemon and outlive one. Each mutes the runs at and
// below the folder that it is in.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "summaryd/store/disk.h"
#include "summaryd/v1/status.pb.h"
#include "summaryd/v1/storage.pb.h"

namespace summaryd {

// Does what the request asks in `folder`, and deletes the silences that have run out. `who` is the
// user or the token that asks.
absl::StatusOr<v1::UpdateSilencesResponse> UpdateSilences(const std::string& folder,
                                                          const v1::UpdateSilencesRequest& request,
                                                          const std::string& who);

// Such as `run "sweep/*", tensor "val/*"`, or "everything".
std::string FiltersOf(const v1::Silence& silence);
// One line for a log: what it mutes, until when, and who set it.
std::string Describe(const v1::Silence& silence);

// The silences in force for a run: in its folder and in each above it, up to its root. With
// `past_root` the search goes on, up to the first folder that anyone may write to.
std::vector<v1::Silence> SilencesOver(const Location& run, bool past_root);

bool Mutes(const v1::Silence& silence, const v1::Incident& incident);

}  // namespace summaryd
