// PyTorch's default histogram buckets: edges at 0 and at +-1e-12 * 1.1^n, below 1e20.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace summaryd {

// The 1,549 edges, ascending.
std::span<const double> DefaultEdges();

// Counts values into the default buckets exactly, with one table look-up a value.
class DefaultBucketCounter {
 public:
  // Builds the look-up tables now. Otherwise the first Add() builds them.
  static void BuildTables();

  // Skips non-finite values. Takes at most 2^31 values a call.
  void Add(std::span<const float> values);
  void Add(std::span<const double> values);

  // One count more than there are edges: those below the first edge, those between each pair,
  // and those above the last. A bucket holds its left edge, and the last one its right edge too.
  std::vector<uint64_t> Finish();

  // A slot is a bucket, numbered by sign and then by magnitude; see the source file.
  static constexpr size_t kSlots = 1552;

 private:
  template <typename T>
  void AddAny(std::span<const T> values);
  void Spill();

  // Neighbouring values go to different tallies, so that a run of equal values does not wait on
  // one counter.
  std::array<std::array<uint32_t, kSlots>, 4> tallies_{};
  uint64_t tallied_ = 0;
  std::array<uint64_t, kSlots> totals_{};
};

}  // namespace summaryd
