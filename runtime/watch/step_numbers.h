#pragma once

#include <cstdint>
#include <optional>

namespace summaryd {

// Numbers a watch's steps: from 0, as the user says, or as the job numbers what it logs. Numbers
// wrap around at the ends of their range. Not thread-safe.
class StepNumbers {
 public:
  // The number of the step that is under way.
  int64_t next() const { return static_cast<int64_t>(next_); }
  // How many steps have ended.
  uint64_t count() const { return count_; }
  // Whether the user has given a number. The job's logged steps are then ignored.
  bool is_set() const { return is_set_; }

  void Set(int64_t number) {
    next_ = static_cast<uint64_t>(number);
    is_set_ = true;
  }
  // Unlike Set(), this leaves the numbers free to follow the job's.
  void Shift(int64_t by) { next_ += static_cast<uint64_t>(by); }
  // Ends the step that is under way, and returns its number.
  int64_t End() {
    ++count_;
    return static_cast<int64_t>(next_++);
  }

  // The job logged a value at step `logged`, `steps_back` steps before the one under way. Its
  // numbers are taken once they have kept the same distance from ours at two different steps.
  void Follow(int64_t logged, uint64_t steps_back) {
    Distance now = {.steps = static_cast<uint64_t>(logged) + steps_back - next_,
                    .at_count = count_ - steps_back};
    if (last_ && last_->steps == now.steps && last_->at_count != now.at_count) {
      next_ += now.steps;
      now.steps = 0;
    }
    last_ = now;
  }

 private:
  struct Distance {
    uint64_t steps;
    uint64_t at_count;
  };

  uint64_t next_ = 0;
  uint64_t count_ = 0;
  bool is_set_ = false;
  std::optional<Distance> last_;
};

}  // namespace summaryd
