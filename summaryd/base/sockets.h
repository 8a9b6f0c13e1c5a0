#pragma once

#include <netdb.h>

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "runtime/base/posix.h"

namespace summaryd {

// The addresses to listen on for "host:port".
using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;
absl::StatusOr<Addresses> Resolve(const std::string& address);

inline std::string UnixPathOf(const std::string& address) {
  return address.substr(address.starts_with("unix://") ? 7 : 5);
}

// Says why a server could not listen on "host:port" or "unix:path", if it could not.
absl::Status CheckCanListen(const std::string& address);

// Whether no other host could reach a server at that address.
absl::StatusOr<bool> IsLocalOnly(const std::string& address);

// Returns a short address for a socket in an open folder. The folder's own path may be too long for
// a socket's address.
std::string SocketAddress(const Fd& folder, const std::string& name);

// The file of a Unix socket that only its owner can ever reach. It is removed with this object.
class PrivateSocket {
 public:
  static absl::StatusOr<std::unique_ptr<PrivateSocket>> In(const std::string& folder);
  ~PrivateSocket();

  // Where to listen.
  std::string address() const { return SocketAddress(folder_, hidden_ + "/socket"); }
  // Once the server listens, moves the socket to `name` in the folder.
  absl::Status Publish(const std::string& name);

 private:
  PrivateSocket() = default;

  std::string path_;
  Fd folder_;
  std::string hidden_;
  std::string name_;
};

}  // namespace summaryd
