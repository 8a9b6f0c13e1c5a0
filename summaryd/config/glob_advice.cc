#include "summaryd/config/glob_advice.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"

namespace summaryd {
namespace {

// The text inside each pair of those brackets.
std::vector<std::string> Bracketed(const std::string& glob, char open, char close) {
  std::vector<std::string> parts;
  for (size_t at = glob.find(open); at != std::string::npos; at = glob.find(open, at)) {
    const size_t end = glob.find(close, at);
    if (end == std::string::npos) break;
    parts.push_back(glob.substr(at + 1, end - at - 1));
    at = end;
  }
  return parts;
}

// Such as [0-9], [^a] or [Ll]. An index or a key, such as [0], [-1] or ['w'], is a part of a name.
bool IsCharacterClass(const std::string& inside) {
  const bool is_range = inside.size() % 3 == 0 && inside.size() > 1 && inside[1] == '-';
  const bool is_either_case = inside.size() == 2 && inside[0] != inside[1] &&
                              absl::ascii_tolower(inside[0]) == absl::ascii_tolower(inside[1]);
  return is_range || is_either_case || inside.starts_with('^') || inside.starts_with('!') ||
         absl::StrContains(inside, "0-9") || absl::StrContains(inside, "a-z");
}

// The ".*" of "layers.*.weight" stands for one part of a dotted name. That of "loss.*" or ".*loss"
// has no other dot beside it to show as much.
bool HasDotStar(const std::string& glob) {
  size_t dot_stars = 0;
  for (size_t at = 0; (at = glob.find(".*", at)) != std::string::npos; ++at) ++dot_stars;
  const bool is_dotted_name =
      std::cmp_greater(std::ranges::count(glob, '.'), dot_stars) || glob.starts_with('*');
  return dot_stars > 0 && (glob.starts_with(".*") || !is_dotted_name);
}

bool LooksLikeARegex(const std::string& glob) {
  constexpr std::array kSigns = {"\\d", "\\w", "\\s", "\\b", "\\.", "\\/",
                                 "\\[", "(?",  ".+",  "]+",  ")+",  ")?"};
  return glob.starts_with('^') || glob.ends_with('$') ||
         std::ranges::any_of(kSigns,
                             [&](const char* sign) { return absl::StrContains(glob, sign); }) ||
         std::ranges::any_of(Bracketed(glob, '[', ']'), IsCharacterClass);
}

// A sweep names its runs as "lr=0.1,bs=32", and a tag may end in "(1, 2)" or "[0,1]".
bool HasCommaBetweenNames(const std::string& glob) {
  if (absl::StrContains(glob, "=")) return false;
  int depth = 0;
  return std::ranges::any_of(glob, [&](char c) {
    if (c == '(' || c == '[') ++depth;
    if (c == ')' || c == ']') --depth;
    return depth == 0 && (c == ',' || c == ';');
  });
}

bool LooksLikeAList(const std::string& glob) {
  const auto has_choices = [](const std::string& inside) {
    return absl::StrContains(inside, ",") || absl::StrContains(inside, "..");
  };
  const bool is_quoted_list =
      glob.starts_with('[') && glob.find(']') == glob.size() - 1 && absl::StrContains(glob, ",");
  // The bars of a norm, as in "|grad|", are no separators.
  const std::vector<std::string> choices = absl::StrSplit(glob, '|');
  const bool has_bars = choices.size() > 1 && std::ranges::none_of(choices, &std::string::empty);
  return has_bars || is_quoted_list || HasCommaBetweenNames(glob) ||
         std::ranges::any_of(Bracketed(glob, '{', '}'), has_choices);
}

}  // namespace

std::string AdviceOnGlob(const std::string& glob) {
  if (LooksLikeAList(glob))
    return R"(looks like a list, but is one glob; write a list as ["a", "b"])";
  if (LooksLikeARegex(glob)) {
    return "looks like a regular expression, but is a glob, which matches a whole name and has "
           "only * and ?";
  }
  if (HasDotStar(glob)) {
    return R"(looks like a regular expression, but is a glob, so it needs a dot in the name; )"
           R"(write * for any text, or ".?*" if you mean the dot)";
  }
  return "";
}

}  // namespace summaryd
