#pragma once

#include <string>
#include <vector>

namespace summaryd::cli {

// Prints rows to stdout in aligned columns. A later call keeps the widths, or adds to them.
class TablePrinter {
 public:
  using Row = std::vector<std::string>;

  explicit TablePrinter(std::string indent = "") : indent_(std::move(indent)) {}

  // Cells must be Printable().
  void Print(const std::vector<Row>& rows);

 private:
  std::string indent_;
  std::vector<size_t> widths_;
};

}  // namespace summaryd::cli
