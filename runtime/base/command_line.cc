#include "runtime/base/command_line.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

namespace summaryd {
namespace {

bool SuggestsSecret(const std::string& name) {
  constexpr std::array kEndings = {"password",      "passwd", "passphrase", "pass",        "secret",
                                   "key",           "token",  "credential", "credentials", "auth",
                                   "authorization", "hook",   "cookie"};
  const std::vector<std::string> parts = absl::StrSplit(name, absl::ByAnyChar("_-."));
  return std::ranges::any_of(parts, [&](const std::string& part) {
    return std::ranges::any_of(
        kEndings, [&](const char* ending) { return absl::EndsWithIgnoreCase(part, ending); });
  });
}

void AddSecretValues(const std::vector<std::string>& words,
                     std::vector<std::pair<std::string, std::string>>& replacements) {
  constexpr size_t kShortestSecret = 4;
  const auto add = [&](const std::string& value) {
    std::error_code ignored;
    // A path only says where the secret is.
    const bool is_path = value.starts_with('/') && std::filesystem::exists(value, ignored);
    if (value.size() >= kShortestSecret && !is_path) replacements.emplace_back(value, "***");
  };
  for (size_t i = 0; i < words.size(); ++i) {
    const auto [name, value] =
        std::pair<std::string, std::string>(absl::StrSplit(words[i], absl::MaxSplits('=', 1)));
    const bool takes_next = (name.starts_with('-') && SuggestsSecret(name)) || name == "Bearer" ||
                            (words[i].ends_with('=') && SuggestsSecret(name));
    if (!value.empty() && SuggestsSecret(name)) add(value);
    if (value.empty() && takes_next && i + 1 < words.size() && !words[i + 1].starts_with("--"))
      add(words[i + 1]);
  }
}

}  // namespace

std::vector<std::string> ReadWords(const std::string& path) {
  std::vector<std::string> words;
  std::ifstream file(path);
  for (std::string word; std::getline(file, word, '\0');) words.push_back(word);
  return words;
}

std::string MaskArguments(std::string_view text, const std::vector<std::string>& words) {
  std::vector<std::pair<std::string, std::string>> replacements;
  AddSecretValues(words, replacements);
  for (const std::string& word : words) {
    AddSecretValues(absl::StrSplit(word, absl::ByAnyChar(" \t\n;&|?'\""), absl::SkipEmpty()),
                    replacements);
  }
  return absl::StrReplaceAll(std::string(text), replacements);
}

std::string NameOfCommand(const std::vector<std::string>& words) {
  // The first word may be an assignment, a URL or a whole command, given by mistake.
  std::string name = words[0].substr(0, words[0].find_first_of("=: \t\n"));
  for (size_t i = 1; i < words.size(); ++i) {
    std::error_code ignored;
    const bool may_be_script = i == 1 || words[i].ends_with(".py") || words[i].ends_with(".sh");
    if (may_be_script && std::filesystem::is_regular_file(words[i], ignored))
      return name + " " + words[i];
  }
  return name;
}

}  // namespace summaryd
