// Later releases of gRPC and Protobuf log through Abseil. Debian's each have a handler of their
// own.
#include <grpc/support/log.h>

#include "runtime/base/posix.h"
#include "summaryd/shipper/transport.h"

#if __has_include(<google/protobuf/stubs/logging.h>)
#include <google/protobuf/stubs/logging.h>
#else
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#endif

namespace summaryd {

void SilenceLibraryLogs() {
  if (GetEnv("GRPC_VERBOSITY")) return;
#if __has_include(<google/protobuf/stubs/logging.h>)
  gpr_set_log_function([](gpr_log_func_args* /*message*/) {});
  google::protobuf::SetLogHandler(nullptr);
#else
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
#endif
}

}  // namespace summaryd
