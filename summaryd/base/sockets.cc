#include "summaryd/base/sockets.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <memory>

#include "runtime/base/checksum.h"
#include "runtime/base/names.h"
#include "runtime/base/posix.h"
#include "runtime/base/status.h"

namespace summaryd {
namespace {

// gRPC would unlink the socket of a live daemon and take its place.
absl::Status CheckUnixSocket(const std::string& address) {
  const std::string path = UnixPathOf(address);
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

absl::StatusOr<Addresses> Resolve(const std::string& address) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const std::string port = address.substr(address.rfind(':') + 1);
  if (const int error =
          getaddrinfo(std::string(HostOf(address)).c_str(), port.c_str(), &hints, &found)) {
    return Invalid("cannot listen on %s: %s", address, gai_strerror(error));
  }
  return Addresses(found, freeaddrinfo);
}

absl::StatusOr<bool> IsLocalOnly(const std::string& address) {
  SUMMARYD_RETURN_IF_ERROR(CheckAddress(address));
  if (address.starts_with("unix:")) return true;
  SUMMARYD_ASSIGN_OR_RETURN(const Addresses found, Resolve(address));
  for (const addrinfo* entry = found.get(); entry != nullptr; entry = entry->ai_next) {
    const auto* v4 = reinterpret_cast<const sockaddr_in*>(entry->ai_addr);
    const auto* v6 = reinterpret_cast<const sockaddr_in6*>(entry->ai_addr);
    const bool loopback = entry->ai_family == AF_INET ? ntohl(v4->sin_addr.s_addr) >> 24U == 127
                                                      : IN6_IS_ADDR_LOOPBACK(&v6->sin6_addr);
    if (!loopback) return false;
  }
  return true;
}

std::string SocketAddress(const Fd& folder, const std::string& name) {
  return absl::StrFormat("unix:/proc/self/fd/%d/%s", folder.get(), name);
}

absl::StatusOr<std::unique_ptr<PrivateSocket>> PrivateSocket::In(const std::string& folder) {
  std::unique_ptr<PrivateSocket> made(new PrivateSocket());
  made->path_ = folder;
  made->folder_ = Fd(open(folder.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  made->hidden_ = ".socket-" + Hex(RandomId());
  if (!made->folder_.valid() || mkdirat(made->folder_.get(), made->hidden_.c_str(), 0700) != 0)
    return SystemError("make the daemon's socket in", folder);
  return made;
}

absl::Status PrivateSocket::Publish(const std::string& name) {
  const std::string socket = hidden_ + "/socket";
  if (fchmodat(folder_.get(), socket.c_str(), 0600, 0) != 0 ||
      renameat(folder_.get(), socket.c_str(), folder_.get(), name.c_str()) != 0) {
    return SystemError("make the daemon's socket in", path_);
  }
  name_ = name;
  unlinkat(folder_.get(), hidden_.c_str(), AT_REMOVEDIR);
  return absl::OkStatus();
}

PrivateSocket::~PrivateSocket() {
  unlinkat(folder_.get(), name_.c_str(), 0);
  unlinkat(folder_.get(), hidden_.c_str(), AT_REMOVEDIR);
}

absl::Status CheckCanListen(const std::string& address) {
  SUMMARYD_RETURN_IF_ERROR(CheckAddress(address));
  if (address.starts_with("unix:")) return CheckUnixSocket(address);
  SUMMARYD_ASSIGN_OR_RETURN(const Addresses found, Resolve(address));
  absl::Status unusable;
  bool usable = false;
  for (const addrinfo* entry = found.get(); entry != nullptr; entry = entry->ai_next) {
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
