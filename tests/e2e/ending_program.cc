// Logs one scalar, and ends as its argument says without closing its writer.
#include <summaryd/writer.h>

#include <csignal>
#include <cstdlib>
#include <stdexcept>
#include <string_view>

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): that is one of the endings
  const std::string_view ending = argc > 1 ? argv[1] : "";
  static_cast<void>(std::signal(SIGINT, SIG_DFL));  // A shell ignores it for background jobs.
  summaryd::Writer writer({.log_dir = "run"});
  writer.AddScalar("loss", 1, 41);
  if (ending == "throw") throw std::out_of_range("too far");
  if (ending == "abort") std::abort();
  if (ending == "interrupt") static_cast<void>(std::raise(SIGINT));
  std::exit(0);
}
