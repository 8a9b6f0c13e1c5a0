#include "summaryd/cli/table.h"

#include <algorithm>
#include <cstdint>
#include <iostream>

namespace summaryd::cli {
namespace {

// One long name should not push every other row off the screen.
constexpr size_t kMaxWidth = 48;

size_t WidthOf(const std::string& text) {
  return std::ranges::count_if(text, [](uint8_t byte) { return (byte & 0xC0U) != 0x80; });
}

}  // namespace

void TablePrinter::Print(const std::vector<Row>& rows) {
  for (const Row& row : rows) {
    widths_.resize(std::max(widths_.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) {
      widths_[i] = std::max(widths_[i], std::min(WidthOf(row[i]), kMaxWidth));
    }
  }
  for (const Row& row : rows) {
    std::cout << indent_;
    for (size_t i = 0; i < row.size(); ++i) {
      std::cout << row[i];
      if (i + 1 < row.size()) {
        std::cout << std::string(widths_[i] - std::min(widths_[i], WidthOf(row[i])) + 2, ' ');
      }
    }
    std::cout << '\n';
  }
  std::cout << std::flush;
}

}  // namespace summaryd::cli
