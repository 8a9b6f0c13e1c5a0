// Logs one scalar, and ends as its argument says without closing its writer.
#include <summaryd/writer.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <stdexcept>
#include <string_view>

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): that is one of the endings
  const std::string_view ending = argc > 1 ? argv[1] : "";
  static_cast<void>(std::signal(SIGINT, SIG_DFL));  // A shell ignores it for background jobs.
  static summaryd::Writer writer({.log_dir = "run"});
  writer.AddScalar("loss", 1, 41);
  if (ending == "throw") throw std::out_of_range("too far");
  if (ending == "abort") std::abort();
  if (ending == "alert") {
    writer.Alert("the eval set is empty");
    writer.Alert("out of disk", "critical");
  }
  if (ending == "interrupt") static_cast<void>(std::raise(SIGINT));
  if (ending == "term-handled" || ending == "term-trained-on") {
    static_cast<void>(std::signal(SIGTERM, [](int /*number*/) {}));
    writer.Flush(std::chrono::seconds(60));
    static_cast<void>(std::raise(SIGTERM));
    for (int step = 42; step < (ending == "term-handled" ? 44 : 100); ++step)
      writer.AddScalar("loss", 1, step);
    return 3;
  }
  if (ending == "term") static_cast<void>(std::raise(SIGTERM));
  if (ending == "stop") {
    try {
      writer.Tap("logits", std::array{1.0F, NAN}, 42);
      writer.Flush(std::chrono::seconds(60));
      writer.AddScalar("loss", NAN, 43);
    } catch (const summaryd::Stopped& stop) {
      std::cout << stop.incident() << '\n';
      return 3;
    }
  }
  if (ending == "exit-in-handler") {
    // A call prints this warning while it holds its lock, and the write raises the signal.
    std::array<int, 2> ends{};
    if (pipe(ends.data()) != 0 || close(ends[0]) != 0 || dup2(ends[1], STDERR_FILENO) < 0) return 1;
    static_cast<void>(std::signal(SIGPIPE, [](int /*number*/) { std::exit(0); }));
    writer.AddImage("empty", Eigen::MatrixXf(), 41);
    return 1;
  }
  std::exit(ending == "status" ? 2 : 0);
}
