#include "summaryd/base/issuers.h"

#include <unistd.h>

#include "runtime/base/posix.h"

namespace summaryd {

std::string SystemIssuersFile() {
  if (const auto chosen = GetEnv("SSL_CERT_FILE")) return *chosen;
  for (const char* path : {
           "/etc/ssl/certs/ca-certificates.crt",                 // Debian and Ubuntu
           "/etc/pki/tls/certs/ca-bundle.crt",                   // RHEL up to 9
           "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  // Later RHEL and Fedora
           "/etc/ssl/ca-bundle.pem",                             // SUSE
           "/var/lib/ca-certificates/ca-bundle.pem",             // SUSE, without that link
       }) {
    if (access(path, R_OK) == 0) return path;
  }
  return "/etc/ssl/cert.pem";
}

}  // namespace summaryd
