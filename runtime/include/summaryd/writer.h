// The C++ API of summaryd. Needs C++20. Link summaryd::runtime.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "summaryd/internal/views.h"

namespace summaryd {

class WriterCore;

// A rule with `stop = true` asks the job to end. One Add call throws this for each such incident,
// after it has logged its summary.
class __attribute__((visibility("default"))) Stopped : public std::runtime_error {
 public:
  Stopped(const std::string& what, std::string incident)
      : std::runtime_error(what), incident_(std::move(incident)) {}

  // The id that `summaryd explain` takes.
  const std::string& incident() const { return incident_; }

 private:
  std::string incident_;
};

// Logs summaries to one run, and raises an alert when one of them is not finite.
//
// When an Add call returns, its summary outlives this process. A wrong call (a bad tag, shape or
// option) throws std::invalid_argument. The values themselves, the daemon, the disk and the network
// never make a call throw, unless a rule asks for Stopped. A call that raises a new alert waits
// until that is out, for 2 s in a minute at most. Otherwise a call waits only if the spool is full
// while the daemon is taking data; that wait ends after 10 s without progress. Safe to use
// from any thread and in forked children.
//
// An array is a span or another contiguous range, or an Eigen matrix, array or tensor, expressions
// included. Its elements are double, float, Eigen::half, Eigen::bfloat16, integers or bool.
class __attribute__((visibility("default"))) Writer {
 public:
  // The initializers let callers name only the fields that they need, without a warning.
  // NOLINTBEGIN(readability-redundant-member-init)
  struct Options {
    // Where the event files go when there is no address. Default: runs/<date>_<host>.
    std::string log_dir = {};
    // A `summaryd serve`, as HOST:PORT. Default: SUMMARYD_ADDRESS, else no server.
    std::string address = {};
    // The run's name. Default: SUMMARYD_RUN, else log_dir relative to the working directory.
    std::string run = {};
    // Rank N above 0 logs to <run>/rank_N. Default: the launcher's.
    std::optional<int> rank = {};
    // For a resume: TensorBoard forgets what the run holds at this step and above.
    std::optional<int64_t> purge_step = {};
    // Ends the names of the event files.
    std::string filename_suffix = {};
  };
  // NOLINTEND(readability-redundant-member-init)

  struct ImageShape {
    int64_t height = 0;
    int64_t width = 0;
    int64_t channels = 1;
  };

  explicit Writer(const Options& options);
  // A writer that was moved from can only be destroyed or assigned to.
  Writer(Writer&& other) noexcept;
  Writer& operator=(Writer&& other) noexcept;
  // Calls Close().
  ~Writer();

  void AddScalar(std::string_view tag, double value, int64_t step);

  // The distribution of the finite values, in PyTorch's default buckets.
  template <typename Array>
  void AddHistogram(std::string_view tag, const Array& values, int64_t step) {
    internal::WithView(values,
                       [&](const internal::TensorView& view) { LogHistogram(tag, view, step); });
  }

  // `format` names the dimensions, in any order; a batch (N) becomes a grid. The default is "HW",
  // "CHW" or "NCHW", by rank. uint8_t runs from 0 to 255, and every other type from 0 to 1.
  template <typename Array>
  void AddImage(std::string_view tag, const Array& pixels, int64_t step,
                std::string_view format = {}) {
    internal::WithView(
        pixels, [&](const internal::TensorView& view) { LogImage(tag, view, step, format); });
  }

  // For a flat array that holds the pixels row by row, channels interleaved.
  template <typename Array>
  void AddImage(std::string_view tag, const Array& pixels, int64_t step, const ImageShape& shape) {
    internal::WithView(pixels,
                       [&](const internal::TensorView& view) { LogImage(tag, view, step, shape); });
  }

  // Checks an array and stores nothing of it: a NaN or +Inf in it raises an alert under `name`. One
  // whose only bad values are -Inf is taken for a mask, and is only recorded.
  template <typename Array>
  void Tap(std::string_view name, const Array& values, int64_t step) {
    internal::WithView(values, [&](const internal::TensorView& view) { LogTap(name, view, step); });
  }

  // Markdown.
  void AddText(std::string_view tag, std::string_view text, int64_t step);

  // Raises an incident of your own, at the latest step. `severity` is "info", "warning" or
  // "critical". Calls with one text are one incident.
  void Alert(std::string_view text, std::string_view severity = "warning");

  // Waits until the event files and `summaryd alerts` show all that was logged, by forked children
  // too. False on a timeout, and at once while the daemon is known to be away.
  bool Flush(std::chrono::duration<double> timeout = std::chrono::seconds(2));

  // Waits until all that was logged is on stable storage and its alerts have been tried. The wait
  // ends after 10 s without progress, and at once if the daemon is away.
  // Logging again reopens the writer.
  void Close();

 private:
  void LogTap(std::string_view name, const internal::TensorView& values, int64_t step);
  void LogHistogram(std::string_view tag, const internal::TensorView& values, int64_t step);
  void LogImage(std::string_view tag, const internal::TensorView& pixels, int64_t step,
                std::string_view format);
  void LogImage(std::string_view tag, const internal::TensorView& pixels, int64_t step,
                const ImageShape& shape);

  std::unique_ptr<WriterCore> core_;
};

}  // namespace summaryd
