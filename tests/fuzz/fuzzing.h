// What the fuzzers share.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <source_location>
#include <string_view>

namespace summaryd {

// Each fuzzer defines this.
void Fuzz(std::string_view input);

inline void Require(bool condition, std::source_location where = std::source_location::current()) {
  if (condition) return;
  std::cerr << "broken property at " << where.file_name() << ":" << where.line() << '\n';
  std::abort();
}

}  // namespace summaryd
