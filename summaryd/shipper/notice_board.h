#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <set>
#include <string>

#include "runtime/base/clock.h"
#include "runtime/spool/job_dir.h"

namespace summaryd {

// Passes lines to the stderr of a job's writers, each key once, however many streams report it.
class NoticeBoard {
 public:
  using HasReader = std::function<bool(uint64_t attempt_id)>;

  NoticeBoard(std::shared_ptr<spool::JobDir> job, HasReader has_reader)
      : job_(std::move(job)), has_reader_(std::move(has_reader)) {}

  void Post(uint64_t attempt_id, const std::string& key, const std::string& text) {
    if (posted_.size() >= kMaxKeys) posted_.clear();
    if (!posted_.insert(key).second) return;
    if (waiting_.empty()) moved_ = Now();
    if (waiting_.size() >= kMaxKeys) waiting_.pop_front();
    waiting_.emplace_back(attempt_id, text);
    Pump();
  }

  // The job's page holds few lines, so the rest wait here until the writers have printed those.
  void Pump() {
    for (; !waiting_.empty(); waiting_.pop_front(), moved_ = Now()) {
      if (!job_->PostNotice(waiting_.front().first, waiting_.front().second, has_reader_)) return;
    }
  }

  // Whether lines are waiting, and a writer is taking them.
  bool IsBusy() const { return !waiting_.empty() && Now() < moved_ + std::chrono::seconds(1); }

  // Lets `key` be posted again. False if it had not been.
  bool Forget(const std::string& key) { return posted_.erase(key) > 0; }

 private:
  static constexpr size_t kMaxKeys = 10'000;

  std::shared_ptr<spool::JobDir> job_;
  HasReader has_reader_;
  std::set<std::string> posted_;
  std::deque<std::pair<uint64_t, std::string>> waiting_;  // Each with its attempt.
  Instant moved_;
};

}  // namespace summaryd
