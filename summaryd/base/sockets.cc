#include "summaryd/base/sockets.h"

#include <netdb.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <memory>

#include "runtime/base/names.h"
#include "runtime/base/posix.h"
#include "runtime/base/status.h"

namespace summaryd {
namespace {

// gRPC would unlink the socket of a live daemon and take its place.
absl::Status CheckUnixSocket(const std::string& address) {
  const std::string path = address.substr(address.starts_with("unix://") ? 7 : 5);
  sockaddr_un target{};
  target.sun_family = AF_UNIX;
  if (path.size() >= sizeof target.sun_path) return SystemError("listen on", address, ENAMETOOLONG);
  path.copy(target.sun_path, path.size());
  const Fd probe(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const bool taken =
      connect(probe.get(), reinterpret_cast<const sockaddr*>(&target), sizeof target) == 0;
  return taken ? SystemError("listen on", address, EADDRINUSE) : absl::OkStatus();
}

}  // namespace

absl::Status CheckCanListen(const std::string& address) {
  SUMMARYD_RETURN_IF_ERROR(CheckAddress(address));
  if (address.starts_with("unix:")) return CheckUnixSocket(address);
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const std::string port = address.substr(address.rfind(':') + 1);
  if (const int error =
          getaddrinfo(std::string(HostOf(address)).c_str(), port.c_str(), &hints, &found)) {
    return Invalid("cannot listen on %s: %s", address, gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  absl::Status unusable;
  bool usable = false;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    const Fd probe(socket(entry->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const int reuse = 1;
    setsockopt(probe.get(), SOL_SOCKET, SO_REUSEADDR, &reuse, sizeof reuse);
    if (bind(probe.get(), entry->ai_addr, entry->ai_addrlen) == 0) {
      usable = true;
    } else if (errno == EADDRINUSE) {
      return SystemError("listen on", address);
    } else {
      unusable = SystemError("listen on", address);  // Such as ::1 on a host without IPv6.
    }
  }
  return usable ? absl::OkStatus() : unusable;
}

}  // namespace summaryd
