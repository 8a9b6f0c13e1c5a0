#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "runtime/spool/job_dir.h"
#include "runtime/spool/lane_reader.h"

namespace summaryd::spool {

// The Shipper's end of a stream. Not thread-safe.
class StreamReader {
 public:
  // Gets past a damaged header or control file where it can. Fails with DataLoss if no copy of the
  // header is whole, and with Unimplemented for a later format version.
  static absl::StatusOr<StreamReader> Open(std::shared_ptr<JobDir> job, uint64_t id);

  const JobDir& job() const { return *job_; }
  const std::string& path() const { return path_; }
  // A summaryd.v1.StreamHeader.
  const std::string& header() const { return header_; }
  StreamControl& control() const { return control_.As<StreamControl>(); }

  // Whether the stream is closed or its process is gone. Once true, no record can follow.
  bool WriterEnded() const;

  // A reader of all that the daemon has not yet synced.
  LaneReader Unsynced(Lane lane) const;

  // Notes that the daemon has synced the lane up to `synced`, and deletes the segments below that.
  void Release(Lane lane, uint64_t synced);

  // Deletes the records, all of which the daemon has synced.
  void RemoveSegments();

  // Deletes the stream.
  void Remove();

 private:
  StreamReader() = default;
  absl::Status ReadHeader();
  absl::Status MapControl();
  void RemoveSegment(Lane lane, const SegmentName& name);

  std::shared_ptr<JobDir> job_;
  uint64_t id_ = 0;
  std::string path_;
  std::string header_;
  Fd control_file_;
  Mapping control_;
};

}  // namespace summaryd::spool
