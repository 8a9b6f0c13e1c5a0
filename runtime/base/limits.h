// The limits that docs/guarantees.md states.
#pragma once

#include <cstddef>
#include <cstdint>

namespace summaryd {

inline constexpr size_t kKiB = 1024;
inline constexpr size_t kMiB = 1024 * kKiB;

inline constexpr size_t kMaxSummaryBytes = 64 * kMiB;
// Leaves room for a summary's tag and framing, and for a PNG that is larger than its pixels.
inline constexpr size_t kMaxRecordBytes = kMaxSummaryBytes + kMiB;
// Leaves room for the smaller records that were batched ahead of the largest one.
inline constexpr size_t kMaxMessageBytes = kMaxRecordBytes + (2 * kMiB);

inline constexpr size_t kMaxRecordsPerRequest = 1'000'000;

inline constexpr size_t kMaxTagBytes = 1024;
inline constexpr size_t kMaxRunNameBytes = 1024;
// Leaves room for a suffix within a file system's 255 bytes.
inline constexpr size_t kMaxRunNamePartBytes = 240;
inline constexpr size_t kMaxFilenameSuffixBytes = 100;
inline constexpr size_t kMaxTagsPerRun = 100'000;

inline constexpr size_t kMaxOpenStreams = 4096;
inline constexpr size_t kMaxOpenStreamsPerClient = 2048;

inline constexpr uint64_t kDefaultSpoolCapBytes = 1024 * kMiB;

// A longer text of a job's own alert is cut.
inline constexpr size_t kMaxAlertBytes = 500;

}  // namespace summaryd
