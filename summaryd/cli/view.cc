// `summaryd view`, which the Numerics tab runs: a line of JSON out for each line that comes in.
#include <algorithm>
#include <filesystem>
#include <iostream>

#include "summaryd/cli/commands.h"
#include "summaryd/view/logdir_view.h"

namespace summaryd::cli {
namespace {

Json Answer(LogdirView& view, const Json& request) {
  const std::string what = request.at("what");
  if (what == "overview") return view.Overview();
  if (what == "incident") return view.Incident(request.at("run"), request.at("id"));
  const Json around = request.value("around", Json());
  return view.HeatMap(request.at("folder"), request.value("kind", ""),
                      std::clamp(request.value("columns", 100), 10, 400),
                      around.is_null() ? std::nullopt : std::optional(around.get<int64_t>()));
}

}  // namespace

int View(const std::string& logdir) {
  LogdirView view(std::filesystem::absolute(logdir));
  for (std::string line; std::getline(std::cin, line);) {
    Json answer;
    try {
      answer = Answer(view, Json::parse(line));
    } catch (const Json::exception& error) {
      answer = {{"error", error.what()}};
    }
    std::cout << Dump(answer, -1) << '\n' << std::flush;
  }
  return 0;
}

}  // namespace summaryd::cli
