#include <gmock/gmock.h>
#include <spdlog/spdlog.h>

#include "summaryd/shipper/transport.h"

int main(int argc, char** argv) {
  testing::InitGoogleMock(&argc, argv);
  spdlog::set_level(spdlog::level::off);
  summaryd::SilenceLibraryLogs();
  return RUN_ALL_TESTS();
}
