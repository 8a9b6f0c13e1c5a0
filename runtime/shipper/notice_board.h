#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <string>

#include "runtime/spool/job_dir.h"

namespace summaryd {

// Passes lines to the stderr of a job's writers, each key once, however many streams report it.
class NoticeBoard {
 public:
  explicit NoticeBoard(std::shared_ptr<spool::JobDir> job) : job_(std::move(job)) {}

  void Post(uint64_t attempt_id, const std::string& key, const std::string& text) {
    if (posted_.size() >= kMaxKeys) posted_.clear();
    if (posted_.insert(key).second) job_->PostNotice(attempt_id, text);
  }

  // Lets `key` be posted again. False if it had not been.
  bool Forget(const std::string& key) { return posted_.erase(key) > 0; }

 private:
  static constexpr size_t kMaxKeys = 10'000;

  std::shared_ptr<spool::JobDir> job_;
  std::set<std::string> posted_;
};

}  // namespace summaryd
