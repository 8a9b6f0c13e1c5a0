// summaryd.v1.Finding and its parts, for code that may not link libprotobuf. The schema describes
// the fields, and the enumerators have its numbers.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/numerics/stats.h"

namespace summaryd {

struct Sample {
  int64_t step = 0;
  double value = 0;
};

struct Streak {
  uint64_t length = 0;
  int64_t start_step = 0;
  double start_unix_seconds = 0;
  uint64_t start_order = 0;
};

struct Timing {
  uint64_t order = 0;
  uint64_t finite_after_order = 0;
  double finite_after_unix_seconds = 0;
};

enum class Harm : uint8_t { kDamage, kContained, kNone, kStalled };
enum class Phase : uint8_t { kSummary, kInput, kForward, kLoss, kBackward, kUpdate };
enum class Subject : uint8_t {
  kInput,
  kInner,
  kOutput,
  kBuffer,
  kLoss,
  kFlow,
  kGradient,
  kWeight,
  kState
};

enum class Replay : uint8_t { kNone, kReproduced, kNotReproduced, kUnavailable, kReceived };
enum class Fault : uint8_t {
  kUnknown,
  kBadFromStart,
  kNegativeArgument,
  kLogOfZero,
  kOutsideUnitRange,
  kDivisionByZero,
  kEpsIsZero,
  kOverflow,
  kExpOverflow,
  kMaskedRow,
  kMaskMisused,
  kNoTargets,
  kTooFewValues,
  kInfiniteSlope
};

struct Growth {
  std::string name;
  Subject subject = Subject::kOutput;
  std::vector<Sample> recent;
};

struct Frame {
  std::string path;
  uint32_t line = 0;
  std::string function;
};

struct Watched {
  Phase phase = Phase::kSummary;
  Subject subject = Subject::kOutput;
  std::string dtype;
  std::vector<int64_t> shape;
  std::string op;
  std::string source;
  bool made = false;
  bool uncounted = false;
  std::string evidence;
  std::vector<Growth> lead_up;
  uint64_t order = 0;
  bool exchanged = false;
  bool with_loss = false;
  bool evaluating = false;
  bool is_data = false;
  std::optional<uint64_t> sample;
  std::string framework;
  bool by_flags = false;
  std::string facts;
  Fault fault = Fault::kUnknown;
  std::string code;
  std::optional<uint32_t> batch;
  Replay replay = Replay::kNone;
  std::string note;
  std::vector<Frame> stack;
  std::optional<Growth> divergence;
  bool was_steady = false;
  double learning_rate = 0;
};

struct Magnitudes {
  int64_t step = 0;
  uint64_t watch_id = 0;
  std::vector<std::pair<std::string, Subject>> places;
  std::vector<float> values;
};

struct Spike {
  double value = 0;
  double usual = 0;
};

struct Skips {
  uint64_t for_damage = 0;
  uint64_t for_spikes = 0;
  uint32_t of_updates = 0;

  uint64_t total() const { return for_damage + for_spikes; }
};

struct UncheckedPart {
  std::string what;
  std::string why;
};

struct CustomAlert {
  std::string text;
  uint32_t severity = 0;
};

struct Finding {
  Counts counts;
  uint64_t occurrences = 0;
  bool inf_from_start = false;
  bool recovered = false;
  std::vector<Streak> streaks;
  double finite_unix_seconds = 0;
  std::vector<Sample> recent;
  bool receded = false;
  Harm harm = Harm::kDamage;
  std::optional<Watched> watched;
  Timing timing;
  uint32_t attempt = 0;
  bool under_watch = false;
  bool without_scaler = false;
  std::optional<Spike> spike;
  Skips skips;
  std::optional<UncheckedPart> unchecked;
  uint32_t watch = 0;
  std::optional<CustomAlert> custom;
  bool restarted = false;
  std::string prompted_by;
};

struct TaggedFinding {
  std::string tag;
  int64_t step = 0;
  double unix_seconds = 0;
  Finding finding;
};

}  // namespace summaryd
