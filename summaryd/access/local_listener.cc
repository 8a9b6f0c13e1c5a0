#include "summaryd/access/local_listener.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>

#include "runtime/base/status.h"
#include "summaryd/base/sockets.h"

namespace summaryd {
namespace {

// Both families have the port at the same offset.
in_port_t& PortOf(sockaddr_storage& address) {
  return reinterpret_cast<sockaddr_in&>(address).sin_port;
}

void CopyHost(const sockaddr_storage& address, void* to) {
  if (address.ss_family == AF_INET) {
    std::memcpy(to, &reinterpret_cast<const sockaddr_in&>(address).sin_addr, sizeof(in_addr));
  } else {
    std::memcpy(to, &reinterpret_cast<const sockaddr_in6&>(address).sin6_addr, sizeof(in6_addr));
  }
}

// Looks up the other end of a loopback connection in the kernel's table of sockets.
std::optional<uid_t> TcpPeerUser(int connection) {
  sockaddr_storage own{};
  sockaddr_storage peer{};
  socklen_t size = sizeof own;
  if (getsockname(connection, reinterpret_cast<sockaddr*>(&own), &size) != 0 ||
      getpeername(connection, reinterpret_cast<sockaddr*>(&peer), &size) != 0) {
    return std::nullopt;
  }
  struct {
    nlmsghdr header;
    inet_diag_req_v2 query;
  } request{};
  request.header.nlmsg_len = sizeof request;
  request.header.nlmsg_type = SOCK_DIAG_BY_FAMILY;
  request.header.nlmsg_flags = NLM_F_REQUEST;
  request.query.sdiag_family = static_cast<uint8_t>(own.ss_family);
  request.query.sdiag_protocol = IPPROTO_TCP;
  request.query.idiag_states = ~0U;
  inet_diag_sockid& id = request.query.id;
  id.idiag_sport = PortOf(peer);
  id.idiag_dport = PortOf(own);
  CopyHost(peer, id.idiag_src);
  CopyHost(own, id.idiag_dst);
  id.idiag_cookie[0] = id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;
  struct {
    nlmsghdr header;
    inet_diag_msg socket;
  } answer{};
  const Fd kernel(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  if (send(kernel.get(), &request, sizeof request, 0) < 0 ||
      std::cmp_less(recv(kernel.get(), &answer, sizeof answer, MSG_DONTWAIT), sizeof answer) ||
      answer.header.nlmsg_type != SOCK_DIAG_BY_FAMILY) {
    return std::nullopt;
  }
  // A socket that its owner has closed shows as root's, with no inode. And where there is no
  // connected socket, the kernel may answer with a listening one.
  if (answer.socket.idiag_inode == 0 || answer.socket.idiag_state == TCP_LISTEN)
    return std::nullopt;
  return answer.socket.idiag_uid;
}

std::optional<uid_t> UnixPeerUser(int connection) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return std::nullopt;
  return peer.uid;
}

}  // namespace

absl::StatusOr<std::unique_ptr<LocalListener>> LocalListener::Bind(const std::string& address) {
  std::unique_ptr<LocalListener> listener(new LocalListener());
  listener->stop_ = Fd(eventfd(0, EFD_CLOEXEC));
  if (!listener->stop_.valid()) return SystemError("listen on", address);
  SUMMARYD_RETURN_IF_ERROR(address.starts_with("unix:") ? listener->BindUnix(address)
                                                        : listener->BindTcp(address));
  return listener;
}

absl::Status LocalListener::BindUnix(const std::string& address) {
  const std::string path = UnixPathOf(address);
  sockaddr_un target{};
  target.sun_family = AF_UNIX;
  path.copy(target.sun_path, sizeof target.sun_path - 1);
  // CheckCanListen() has found that no daemon answers there.
  if (struct stat info{}; lstat(path.c_str(), &info) == 0 && S_ISSOCK(info.st_mode))
    unlink(path.c_str());
  const Fd& bound =
      sockets_.emplace_back(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (bind(bound.get(), reinterpret_cast<const sockaddr*>(&target), sizeof target) != 0 ||
      listen(bound.get(), SOMAXCONN) != 0)
    return SystemError("listen on", address);
  unix_path_ = path;
  // Anyone may connect, so that the daemon can decide, and say why it refuses.
  fchmodat(AT_FDCWD, path.c_str(), 0666, AT_SYMLINK_NOFOLLOW);
  return absl::OkStatus();
}

absl::Status LocalListener::BindTcp(const std::string& address) {
  SUMMARYD_ASSIGN_OR_RETURN(const Addresses found, Resolve(address));
  absl::Status failure;
  for (const addrinfo* entry = found.get(); entry != nullptr; entry = entry->ai_next) {
    sockaddr_storage target{};
    socklen_t size = entry->ai_addrlen;
    std::memcpy(&target, entry->ai_addr, size);
    if (port_ != 0) PortOf(target) = htons(port_);
    Fd bound(socket(entry->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    const int on = 1;
    setsockopt(bound.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    setsockopt(bound.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);  // Connections inherit it.
    if (bind(bound.get(), reinterpret_cast<sockaddr*>(&target), size) != 0 ||
        listen(bound.get(), SOMAXCONN) != 0 ||
        getsockname(bound.get(), reinterpret_cast<sockaddr*>(&target), &size) != 0) {
      failure = SystemError("listen on", address);  // Such as ::1 on a host without IPv6.
      continue;
    }
    port_ = ntohs(PortOf(target));
    sockets_.push_back(std::move(bound));
  }
  return sockets_.empty() ? failure : absl::OkStatus();
}

LocalListener::~LocalListener() {
  eventfd_write(stop_.get(), 1);
  if (thread_.joinable()) thread_.join();
  if (!unix_path_.empty()) unlink(unix_path_.c_str());
}

void LocalListener::Start(OnConnection on_connection) {
  thread_ =
      std::thread([this, on_connection = std::move(on_connection)] { Accept(on_connection); });
}

void LocalListener::Accept(const OnConnection& on_connection) const {
  std::vector<pollfd> watched = {{.fd = stop_.get(), .events = POLLIN, .revents = 0}};
  for (const Fd& bound : sockets_)
    watched.push_back({.fd = bound.get(), .events = POLLIN, .revents = 0});
  while (poll(watched.data(), watched.size(), -1) < 0 || watched[0].revents == 0) {
    for (const Fd& bound : sockets_) {
      const int connection = accept4(bound.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
      if (connection >= 0) {
        on_connection(connection,
                      unix_path_.empty() ? TcpPeerUser(connection) : UnixPeerUser(connection));
      } else if (errno == EMFILE || errno == ENFILE) {
        poll(watched.data(), 1, 100);  // The connection waits until a descriptor is free.
      }
    }
  }
}

}  // namespace summaryd
