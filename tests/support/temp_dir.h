#pragma once

#include <filesystem>
#include <string>

#include "runtime/base/checksum.h"

namespace summaryd {

class TempDir {
 public:
  TempDir() { std::filesystem::create_directory(path_); }
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::string& path() const { return path_; }

 private:
  std::string path_ = std::filesystem::temp_directory_path() / ("summaryd-test-" + Hex(RandomId()));
};

}  // namespace summaryd
