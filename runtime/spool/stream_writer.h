#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "runtime/spool/job_dir.h"
#include "runtime/spool/lane_writer.h"

namespace summaryd::spool {

// The writing end of a stream. Not thread-safe, except for control().
// Destroying it without Close() looks to the Shipper like the death of the process.
class StreamWriter {
 public:
  // `header` is a summaryd.v1.StreamHeader.
  static absl::StatusOr<std::unique_ptr<StreamWriter>> Create(std::shared_ptr<JobDir> job,
                                                              uint64_t id, std::string_view header,
                                                              bool death_is_normal);

  StreamWriter(const StreamWriter&) = delete;
  StreamWriter& operator=(const StreamWriter&) = delete;

  LaneWriter& lane(Weight weight) { return weight == Weight::kUrgent ? urgent_ : data_; }

  // Returns the value of control().flush_done that covers all appended so far.
  uint32_t RequestFlush();

  // Ends the stream with `exit`, a summaryd.v1.Exit. Needs no room, so it cannot fail.
  void Close(std::string_view exit);

  // For a forked child: lets go of the files, and leaves the stream to the parent.
  void Disown();

  StreamControl& control() const { return *stream_.control; }
  const std::string& path() const { return stream_.path; }

  // Puts back the segments that someone deleted. False if the stream cannot go on, because its
  // control file or its job's file is gone.
  bool Repair();

 private:
  explicit StreamWriter(std::shared_ptr<JobDir> job) : job_(std::move(job)) {}
  absl::Status MakeFiles(bool death_is_normal);

  std::shared_ptr<JobDir> job_;
  Fd alive_;  // Holds the lock that tells the Shipper that this process lives.
  Mapping control_;
  LaneWriter::Stream stream_;
  LaneWriter data_{stream_, Lane::kData};
  LaneWriter urgent_{stream_, Lane::kUrgent};
};

}  // namespace summaryd::spool
