#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "runtime/findings/finding.h"
#include "summaryd/alerts/grouping.h"

namespace summaryd {

// Remembers the last value of a stream's scalars, for the message that its run has finished.
class LastScalars {
 public:
  void Note(std::string_view tag, int64_t step, double value) {
    const absl::string_view key(tag.data(), tag.size());
    if (const auto known = last_.find(key); known != last_.end()) {
      known->second = {.step = step, .value = value};
    } else if (last_.size() < kMaxKept && !tag.starts_with("watch.")) {
      last_[key] = {.step = step, .value = value};
    }
  }

  // Losses first, and then by name.
  std::vector<v1::Incident::Tensor> Chosen() const {
    std::vector<v1::Incident::Tensor> all;
    for (const auto& [tag, sample] : last_) {
      v1::Incident::Tensor& scalar = all.emplace_back();
      scalar.set_name(tag);
      scalar.set_step(sample.step);
      scalar.set_value(sample.value);
    }
    std::ranges::sort(all, {}, [](const v1::Incident::Tensor& scalar) {
      return std::tuple(!IsLossTag(scalar.name()), scalar.name().starts_with("watch/"),
                        scalar.name());
    });
    all.resize(std::min(all.size(), kMaxChosen));
    return all;
  }

 private:
  static constexpr size_t kMaxKept = 1000;
  static constexpr size_t kMaxChosen = 10;

  absl::flat_hash_map<std::string, Sample> last_;
};

}  // namespace summaryd
