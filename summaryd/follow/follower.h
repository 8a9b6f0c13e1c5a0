#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>

#include "summaryd/follow/attach_state.h"
#include "summaryd/follow/followed_file.h"

namespace summaryd {

// Follows every event file of a source. Reports to the log. For one thread, as FollowedFile.
class Follower {
 public:
  // `source` and `runs` outlive it.
  Follower(Source& source, RunRegistry& runs, const FollowOptions& options, v1::AttachStart start);
  // Saves the position of each file.
  ~Follower();

  // Looks at the source once, and reads for about a second at most. Returns how long to wait before
  // the next time.
  Duration Poll();

 private:
  struct Entry {
    std::unique_ptr<FollowedFile> file;     // Null after a failure.
    std::unique_ptr<FollowedFile> lookout;  // From a failure until `file` has caught up.
    Instant retry_at;
    Instant listed;
  };
  using Folder = std::vector<const SourceFile*>;

  // Each fails only if the link does.
  absl::Status Read(const Listing& listing);
  absl::Status ReadFolder(const Folder& folder, double modified_unix_seconds,
                          double now_unix_seconds);
  absl::Status Advance(const SourceFile& file, double now_unix_seconds);
  absl::Status LookAhead(const SourceFile& file, double now_unix_seconds);

  void RewindIfMirrorIsGone(const Folder& folder);
  void EndVanished(Instant now);
  absl::StatusOr<std::unique_ptr<FollowedFile>> Open(const std::string& path, bool lookout) const;
  uint64_t BacklogOf(const SourceFile& file) const;
  void ShowProgress(const Listing& listing);
  void WarnOnce(const std::string& text);

  Source* source_;
  RunRegistry* runs_;
  FollowOptions options_;
  v1::AttachStart start_;
  std::map<std::string, Entry> entries_;
  std::set<std::string> warnings_;

  uint64_t backlog_ = 0;
  uint64_t largest_backlog_ = 0;  // Since it was last caught up.
  bool is_behind_ = true;         // What the log last said.
  Instant progress_shown_ = Now();
  Duration backoff_{};
};

}  // namespace summaryd
