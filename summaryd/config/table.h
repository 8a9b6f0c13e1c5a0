// Typed, forgiving access to a TOML file, with a line number for every complaint. It keeps the
// TOML library's headers to itself.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "summaryd/config/words.h"

namespace summaryd {

struct Complaint {
  uint32_t line;
  std::string text;
};

// One table of the file. Keys match in any letter case. A getter returns nothing for an absent key.
// For a wrong value it also adds a complaint. A complaint quotes only keywords and durations, since
// other strings may be secrets.
class Table {
 public:
  // Takes the text as editors save it: with a BOM, in UTF-16, with any line ends.
  // `complaints` outlives the table.
  static Table Parse(std::string_view text, std::vector<Complaint>& complaints);

  bool Has(std::string_view key) const { return values_.contains(key); }

  std::optional<std::string> String(std::string_view key) const;
  // A lone string is a list of one.
  std::optional<std::vector<std::string>> Strings(std::string_view key) const;
  std::optional<bool> Bool(std::string_view key) const;
  std::optional<double> Number(std::string_view key) const;
  std::optional<int64_t> Integer(std::string_view key, int64_t min, int64_t max) const;
  std::optional<Duration> Time(std::string_view key) const;
  // These return indexes into `known`. `what` names such a word in a complaint.
  std::optional<int> Keyword(std::string_view key, Keywords known, std::string_view what) const;
  std::vector<int> KeywordList(std::string_view key, Keywords known, std::string_view what) const;
  // A lone table is a list of one.
  std::vector<const Table*> Tables(std::string_view key) const;
  // As they were typed.
  std::vector<std::string> Keys() const;

  // Complains of each key that is not in `known`. `where` is such as "in a rule".
  void AllowOnly(Keywords known, std::string_view where) const;
  // At the key's line, or at the table's if it is absent.
  void Complain(std::string_view key, const std::string& text) const;
  uint32_t LineOf(std::string_view key) const;

 private:
  struct Value {
    std::string key;  // As typed.
    uint32_t line = 0;
    std::variant<std::monostate, std::string, bool, double, std::vector<std::string>,
                 std::vector<Table>>
        content;
  };
  friend class TableBuilder;

  template <typename T>
  const T* Get(std::string_view key, std::string_view expected) const;

  std::vector<Complaint>* complaints_ = nullptr;
  uint32_t line_ = 1;
  std::map<std::string, Value, std::less<>> values_;  // By the key in lower case.
};

}  // namespace summaryd
