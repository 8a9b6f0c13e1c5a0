// The daemon's certificate and key, in the keys folder.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace summaryd {

// SUMMARYD_KEYS, or else summaryd in the user's config folder.
std::string DefaultKeysFolder();
// Makes the folder, for its owner alone, if it is not there.
absl::Status MakeKeysFolder(const std::string& keys);

// All are in PEM.
struct Certificate {
  std::string chain;
  std::string key;
  std::string trusted;  // What a client needs to verify it. Empty: the system's certificates.
  std::string expired;  // When it expired, for people. Empty if it has not.
};

// NotFound if the folder has none.
absl::StatusOr<Certificate> LoadCertificate(const std::string& keys);

// Makes a self-signed certificate that lasts ten years.
absl::Status MakeCertificate(const std::string& keys);
// Links the user's own files into the folder, so that their renewal needs only a restart. `issuer`
// may be empty.
absl::Status AdoptCertificate(const std::string& keys, const std::string& chain,
                              const std::string& key, const std::string& issuer);

// The name that a client which is told to reach `host` should expect of the certificate.
absl::StatusOr<std::string> ServerName(const Certificate& certificate, const std::string& host);

}  // namespace summaryd
