#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/watch/ended_step.h"

namespace summaryd {

// Makes the basic curves of a watch: the loss, the learning rate, the time of a step, its share
// spent waiting for data, and peak memory. A point is a mean over the steps since the last one.
class Curves {
 public:
  enum class Kind : uint8_t { kLoss, kLearningRate, kStepTime, kDataShare, kMemory };
  struct Point {
    Kind kind;
    std::string tag;
    int64_t step;
    double unix_seconds;
    double value;
  };

  // The first steps each get a point, and later ones fewer, down to one in `log_every`. With 0,
  // none does.
  void set_log_every(uint64_t log_every) { log_every_ = log_every; }
  // Ends each tag, to tell the models of one run apart.
  void set_suffix(std::string suffix) { suffix_ = std::move(suffix); }
  void NoteDevicePeak(double bytes) { device_peak_bytes_ = bytes; }

  void Add(const EndedStep& step);
  // Makes a point of the steps that have none yet.
  void EndInterval();

  // Whether it is time for Take(). The first points wait for the script to show what it logs.
  bool is_due() const { return !points_.empty() && (script_kinds_ || has_waited_); }
  // Returns the points so far, without the kinds that the script had logged by the first call.
  std::vector<Point> Take(absl::FunctionRef<std::vector<std::string>()> script_tags);

 private:
  struct Mean {
    void Add(double value);
    double value() const { return sum / static_cast<double>(count); }

    double sum = 0;
    uint64_t count = 0;
  };
  // The steps since the last point.
  struct Interval {
    uint64_t steps = 0;
    std::vector<Mean> losses;  // By optimizer, as the next is.
    std::vector<Mean> learning_rates;
    Mean seconds;
    Mean data_seconds;
  };

  void AddPoint(Kind kind, std::string name, double value);
  void AddPoints(Kind kind, const std::string& name, std::span<const Mean> by_optimizer);

  uint64_t log_every_ = 0;
  std::string suffix_;
  uint64_t steps_ = 0;
  int64_t last_step_ = 0;
  double first_unix_seconds_ = 0;
  double last_unix_seconds_ = 0;
  Interval interval_;

  double host_peak_bytes_ = 0;
  double host_peak_unix_seconds_ = 0;
  double device_peak_bytes_ = 0;

  std::vector<Point> points_;
  bool has_waited_ = false;
  std::optional<std::vector<Kind>> script_kinds_;
};

// Which of the basic curves a script's scalar is, by its tag.
std::optional<Curves::Kind> CurveOf(std::string_view tag);

}  // namespace summaryd
