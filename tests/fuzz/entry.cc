#include <spdlog/spdlog.h>

#include "summaryd/shipper/transport.h"
#include "tests/fuzz/fuzzing.h"

extern "C" __attribute__((visibility("default"))) int LLVMFuzzerInitialize(int* /*argc*/,
                                                                           char*** /*argv*/) {
  spdlog::set_level(spdlog::level::off);
  summaryd::SilenceLibraryLogs();
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  summaryd::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
