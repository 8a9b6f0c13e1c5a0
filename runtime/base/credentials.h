// The file that `summaryd token` makes for a job; docs/remote.md has its format.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace summaryd {

struct Credentials {
  std::string address;
  std::string token;
  std::string server_name;  // The name that the daemon's certificate must have.
  std::string trusted;      // Certificates in PEM. Empty: the system's.
};

// Each error names the file.
absl::StatusOr<Credentials> ReadCredentials(const std::string& path);
std::string FormatCredentials(const Credentials& credentials);

// SUMMARYD_CREDENTIALS as an absolute path, or nothing.
std::string CredentialsFromEnvironment();

}  // namespace summaryd
