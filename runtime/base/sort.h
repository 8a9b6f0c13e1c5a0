#pragma once

#include <algorithm>
#include <functional>

namespace summaryd {

// For short ranges. Debian 12's std::stable_sort uses a deprecated function, of which clang warns.
template <typename Range, typename Key, typename Less = std::ranges::less>
void StableSortBy(Range& range, Key key, Less less = {}) {
  for (auto next = range.begin(); next != range.end(); ++next) {
    std::rotate(std::ranges::upper_bound(range.begin(), next, std::invoke(key, *next), less, key),
                next, next + 1);
  }
}

}  // namespace summaryd
