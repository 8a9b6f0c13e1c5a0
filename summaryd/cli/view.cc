// `summaryd view`, which the Numerics tab runs: a line of JSON out for each line that comes in.
#include <filesystem>
#include <iostream>

#include "summaryd/cli/commands.h"
#include "summaryd/view/logdir_view.h"

namespace summaryd::cli {

int View(const std::string& logdir) {
  LogdirView view(std::filesystem::absolute(logdir));
  for (std::string line; std::getline(std::cin, line);)
    std::cout << Dump(view.Answer(ParseQuestion(line), CoversAll)) << '\n' << std::flush;
  return 0;
}

}  // namespace summaryd::cli
