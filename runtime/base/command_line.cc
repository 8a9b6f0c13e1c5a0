#include "runtime/base/command_line.h"

#include <filesystem>
#include <fstream>

namespace summaryd {

std::vector<std::string> ReadWords(const std::string& path) {
  std::vector<std::string> words;
  std::ifstream file(path);
  for (std::string word; std::getline(file, word, '\0');) words.push_back(word);
  return words;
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
