#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "summaryd/daemon/run_registry.h"
#include "summaryd/daemon/stream_sink.h"
#include "summaryd/events/event_reader.h"
#include "summaryd/follow/file_judge.h"
#include "summaryd/follow/source.h"

namespace summaryd {

struct FollowOptions {
  bool mirror = false;
  // A file that has not grown for this long belongs to a job that has ended.
  Duration alive_for = std::chrono::minutes(10);
  // The time of the first attach, by the clock of the source's host.
  double attached_unix_seconds = 0;
  // Stores nothing and only looks for non-finite values, while the logdir cannot be written.
  bool lookout = false;
};

// Takes one event file of a source into its run, as a stream whose sequence numbers are the file's
// offsets. So the store and the journal skip what they have, as they do for a Shipper. For one
// thread, which is none of the daemon's.
class FollowedFile {
 public:
  // `past_bytes` is the file's size at the first attach. `source` and `runs` outlive this object.
  static absl::StatusOr<std::unique_ptr<FollowedFile>> Open(Source& source, RunRegistry& runs,
                                                            const FollowOptions& options,
                                                            const std::string& path,
                                                            uint64_t past_bytes);
  // Saves nothing, so only what Save() has kept survives.
  ~FollowedFile() { Close(/*silent=*/false); }

  // Reads one piece of what is new, if anything is. `now` is the time on the source's host. After
  // an error other than Unavailable or Cancelled, only a new object can go on.
  absl::Status Advance(const SourceFile& file, double now_unix_seconds);
  // Sets how much later than this file another file of its folder was written.
  void set_outlived_seconds(double by) { outlived_seconds_ = by; }
  // What Advance() has yet to read of it.
  uint64_t Backlog(const SourceFile& file) const;
  bool has_begun() const { return position_.offset_bytes() > 0; }

  // Syncs, and then notes the position.
  absl::Status Save();
  // Its job has ended, or the file is gone.
  absl::Status End();
  // The link is down. The host counts as lost unless the link comes back soon.
  void Lose();

 private:
  FollowedFile(Source& source, RunRegistry& runs, const FollowOptions& options, std::string path,
               uint64_t past_bytes, v1::AttachPosition position);

  absl::Status ReadPiece(const SourceFile& file);
  void NoteFirstEvent(const SourceFile& file, std::string_view bytes);
  // Decides whether a file that has shrunk is an older copy of the same file, or another file.
  absl::Status CheckShorter(const SourceFile& file);
  absl::Status StartOver();
  absl::Status ReviewLife(const SourceFile& file, double now_unix_seconds);
  Duration IdleLimit() const;

  // Runs `work` on the run's strand, with the sink open, and waits for it.
  absl::Status WithSink(const std::function<absl::Status(StreamSink&)>& work);
  absl::Status Take(StreamSink& sink, std::string_view bytes);
  absl::Status AddFacts(StreamSink& sink, std::vector<v1::Record> facts) const;
  void Close(bool silent);
  v1::StreamHeader Header() const;
  void Warn(uint64_t offset, std::string_view what);

  Source* source_;
  RunRegistry* runs_;
  FollowOptions options_;
  std::string path_;
  Location location_;
  uint64_t past_bytes_;

  v1::AttachPosition position_;  // Without its tags, which the judge has.
  FileJudge judge_;
  FrameScanner scanner_;
  std::optional<SourceFile> read_through_;  // The file's listing when all of it had been read.
  Instant changed_ = Now();
  Instant saved_ = Now();
  double outlived_seconds_ = 0;
  bool is_latecomer_ = false;  // The file began before the first attach, but appeared after it.
  bool unsaved_ = false;
  bool is_first_look_ = true;
  bool is_other_kind_ = false;  // It is no event file, as far as it has been read.
  std::optional<uint64_t> warned_at_;

  std::shared_ptr<Run> run_;
  std::optional<StreamSink>
      sink_;  // Open while the job is alive. Touched only on the run's strand.
};

}  // namespace summaryd
