#include "summaryd/config/table.h"

#include <iconv.h>
#include <toml++/toml.h>

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"

namespace summaryd {
namespace {

std::string ToUtf8(std::string_view text) {
  if (text.starts_with("\xEF\xBB\xBF")) return std::string(text.substr(3));
  std::string in(text);
  if (!text.starts_with("\xFF\xFE") && !text.starts_with("\xFE\xFF")) return in;
  std::string out(2 * in.size(), '\0');
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<intptr_t>(converter) == -1) return in;
  char* from = in.data();
  char* to = out.data();
  size_t from_left = in.size();
  size_t to_left = out.size();
  iconv(converter, &from, &from_left, &to, &to_left);
  iconv_close(converter);
  return from_left == 0 ? out.substr(0, out.size() - to_left) : in;
}

// TOML takes these words in lower case only.
void LowerBareWord(std::string& line) {
  const size_t equals = line.find('=');
  if (equals == std::string::npos) return;
  const std::string value = line.substr(equals + 1, line.find('#', equals) - equals - 1);
  const std::string word = absl::AsciiStrToLower(absl::StripAsciiWhitespace(value));
  if (word == "true" || word == "false" || word == "inf" || word == "+inf" || word == "-inf") {
    line.replace(equals + 1, value.size(), absl::AsciiStrToLower(value));
  }
}

// Returns the parser's message, cut where it starts to quote the file, which may hold secrets.
std::string Explain(const toml::parse_error& error, const std::vector<std::string>& lines) {
  std::string text(error.description());
  if (!absl::StrContains(text, "cannot redefine")) {
    text = text.substr(0, std::min(text.find(", saw "), text.find(": '")));
  }
  const size_t at = error.source().begin.line - 1;
  const std::string line = at < lines.size() ? lines[at] : "";
  if (!IsUtf8(line)) return "this line is not UTF-8; save the file in that encoding";
  if (std::ranges::any_of(std::array{"“", "”", "‘", "’"},
                          [&](const char* quote) { return absl::StrContains(line, quote); })) {
    return "this line has curly quotes; use straight ones";
  }
  if (absl::StrContains(line, "\u00A0")) return "this line has a no-break space; use a plain one";
  const bool bare = absl::StrContains(line, "=") && line.find_first_of("\"'") == std::string::npos;
  return "this is not TOML: " + Printable(text) +
         (bare ? ". Text and durations go in double quotes" : "");
}

}  // namespace

class TableBuilder {
 public:
  // NOLINTNEXTLINE(misc-no-recursion): the parser bounds the depth.
  static Table Build(const toml::table& from, std::vector<Complaint>& complaints) {
    Table table;
    table.complaints_ = &complaints;
    table.line_ = std::max<uint32_t>(from.source().begin.line, 1);
    for (const auto& [key, node] : from) {
      const std::string typed(key.str());
      const auto [place, is_new] = table.values_.try_emplace(absl::AsciiStrToLower(typed));
      Table::Value& value = place->second;
      const uint32_t line = key.source().begin.line;
      std::vector<Table> tables = TablesIn(node, complaints);
      auto* earlier = std::get_if<std::vector<Table>>(&value.content);
      if (earlier != nullptr && !tables.empty()) {
        // [[rule]] and [[Rule]] are one list, whose order matters.
        std::vector<Table> merged;
        std::ranges::merge(*earlier, tables, std::back_inserter(merged), {}, &Table::line_,
                           &Table::line_);
        *earlier = std::move(merged);
      } else if (!is_new) {
        complaints.push_back(
            {.line = std::max(line, value.line), .text = Quoted(typed) + " is given twice"});
      } else {
        value.key = typed;
        value.line = line;
        if (!tables.empty()) value.content = std::move(tables);
        Fill(node, value);
      }
    }
    return table;
  }

 private:
  // NOLINTNEXTLINE(misc-no-recursion)
  static std::vector<Table> TablesIn(const toml::node& node, std::vector<Complaint>& complaints) {
    std::vector<Table> tables;
    if (node.is_table()) tables.push_back(Build(*node.as_table(), complaints));
    if (!node.is_array_of_tables()) return tables;
    for (const toml::node& item : *node.as_array()) {
      tables.push_back(Build(*item.as_table(), complaints));
    }
    return tables;
  }

  static void Fill(const toml::node& node, Table::Value& value) {
    if (node.is_string()) value.content = node.as_string()->get();
    if (node.is_boolean()) value.content = node.as_boolean()->get();
    if (node.is_integer()) value.content = static_cast<double>(node.as_integer()->get());
    if (node.is_floating_point()) value.content = node.as_floating_point()->get();
    if (!node.is_array()) return;
    std::vector<std::string> strings;
    for (const toml::node& item : *node.as_array()) {
      if (!item.is_string()) return;
      strings.push_back(item.as_string()->get());
    }
    value.content = std::move(strings);
  }
};

Table Table::Parse(std::string_view text, std::vector<Complaint>& complaints) {
  std::vector<std::string> lines =
      absl::StrSplit(absl::StrReplaceAll(ToUtf8(text), {{"\r\n", "\n"}, {"\r", "\n"}}), '\n');
  std::ranges::for_each(lines, LowerBareWord);
  // The parser recurses on each part of a dotted key, with no limit.
  const auto deep = std::ranges::find_if(
      lines, [](const std::string& line) { return std::ranges::count(line, '.') > 500; });
  toml::table parsed;
  try {
    if (deep == lines.end()) {
      parsed = toml::parse(absl::StrJoin(lines, "\n"));
    } else {
      complaints.push_back({.line = static_cast<uint32_t>(deep - lines.begin() + 1),
                            .text = "this line has over 500 dots; split it"});
    }
  } catch (const toml::parse_error& error) {
    complaints.push_back({.line = error.source().begin.line, .text = Explain(error, lines)});
  }
  return TableBuilder::Build(parsed, complaints);
}

template <typename T>
const T* Table::Get(std::string_view key, std::string_view expected) const {
  const auto found = values_.find(key);
  if (found == values_.end()) return nullptr;
  const T* content = std::get_if<T>(&found->second.content);
  if (content == nullptr) Complain(key, absl::StrFormat("%s must be %s", Printable(key), expected));
  return content;
}

std::optional<std::string> Table::String(std::string_view key) const {
  const auto* text = Get<std::string>(key, "a string, in double quotes");
  return text == nullptr ? std::nullopt : std::optional(*text);
}

std::optional<std::vector<std::string>> Table::Strings(std::string_view key) const {
  if (Has(key) && std::holds_alternative<std::string>(values_.find(key)->second.content)) {
    return std::vector{*String(key)};
  }
  const auto* list = Get<std::vector<std::string>>(key, "a string or a list of strings");
  return list == nullptr ? std::nullopt : std::optional(*list);
}

std::optional<bool> Table::Bool(std::string_view key) const {
  if (const auto* text =
          Has(key) ? std::get_if<std::string>(&values_.find(key)->second.content) : nullptr) {
    if (absl::EqualsIgnoreCase(*text, "true")) return true;
    if (absl::EqualsIgnoreCase(*text, "false")) return false;
  }
  const auto* value = Get<bool>(key, "true or false");
  return value == nullptr ? std::nullopt : std::optional(*value);
}

std::optional<double> Table::Number(std::string_view key) const {
  const auto* value = Get<double>(key, "a number, without quotes");
  if (value == nullptr) return std::nullopt;
  if (!std::isnan(*value)) return *value;
  Complain(key, absl::StrFormat("%s must not be nan", key));
  return std::nullopt;
}

std::optional<int64_t> Table::Integer(std::string_view key, int64_t min, int64_t max) const {
  const std::optional<double> value = Number(key);
  if (!value) return std::nullopt;
  if (*value == std::floor(*value) && *value >= min && *value <= max) {
    return static_cast<int64_t>(*value);
  }
  Complain(key, absl::StrFormat("%s must be a whole number from %d to %d", key, min, max));
  return std::nullopt;
}

std::optional<Duration> Table::Time(std::string_view key) const {
  if (const auto* number =
          Has(key) ? std::get_if<double>(&values_.find(key)->second.content) : nullptr) {
    if (*number == 0) return Duration();
    Complain(key, absl::StrFormat(R"(%s is a duration and needs a unit; did you mean "%gs"?)", key,
                                  std::abs(*number)));
    return std::nullopt;
  }
  const auto* text = Get<std::string>(key, R"(a duration, such as "30s")");
  if (text == nullptr) return std::nullopt;
  const absl::StatusOr<Duration> duration = ParseDuration(*text);
  if (duration.ok()) return *duration;
  Complain(key, absl::StrFormat("%s: %s", key, duration.status().message()));
  return std::nullopt;
}

std::optional<int> Table::Keyword(std::string_view key, Keywords known,
                                  std::string_view what) const {
  const std::vector<int> places = String(key) ? KeywordList(key, known, what) : std::vector<int>();
  return places.empty() ? std::nullopt : std::optional(places[0]);
}

std::vector<int> Table::KeywordList(std::string_view key, Keywords known,
                                    std::string_view what) const {
  std::vector<int> places;
  for (const std::string& word : Strings(key).value_or(std::vector<std::string>())) {
    if (const absl::StatusOr<int> place = ParseKeyword(word, known, what); place.ok()) {
      places.push_back(*place);
    } else {
      Complain(key, MessageOf(place.status()));
    }
  }
  return places;
}

std::vector<const Table*> Table::Tables(std::string_view key) const {
  std::vector<const Table*> tables;
  if (const auto* list = Get<std::vector<Table>>(key, "a table")) {
    for (const Table& table : *list) tables.push_back(&table);
  }
  return tables;
}

std::vector<std::string> Table::Keys() const {
  std::vector<std::string> keys;
  keys.reserve(values_.size());
  for (const auto& [lower, value] : values_) keys.push_back(value.key);
  return keys;
}

void Table::AllowOnly(Keywords known, std::string_view where) const {
  for (const auto& [key, value] : values_) {
    if (std::ranges::find(known, key) != known.end()) continue;
    Complain(key, absl::StrFormat("unknown key %s %s; %s", Quoted(value.key), where,
                                  Suggest(key, known)));
  }
}

void Table::Complain(std::string_view key, const std::string& text) const {
  complaints_->push_back({.line = LineOf(key), .text = text});
}

uint32_t Table::LineOf(std::string_view key) const {
  const auto found = values_.find(key);
  return found == values_.end() ? line_ : found->second.line;
}

}  // namespace summaryd
