#pragma once

#include <sys/types.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/base/posix.h"

namespace summaryd {

// Accepts connections on loopback or on a Unix socket, and asks the kernel whose each one is.
// gRPC's own listeners cannot tell that.
class LocalListener {
 public:
  // Takes over `socket`, which does not block. `user` is unset if the kernel does not know it.
  using OnConnection = std::function<void(int socket, std::optional<uid_t> user)>;

  // `address` is "host:port" or "unix:path". Port 0 picks a free one.
  static absl::StatusOr<std::unique_ptr<LocalListener>> Bind(const std::string& address);
  ~LocalListener();

  // Calls `on_connection` from a thread of its own, until this object is gone.
  void Start(OnConnection on_connection);

  int port() const { return port_; }

 private:
  LocalListener() = default;
  absl::Status BindUnix(const std::string& address);
  absl::Status BindTcp(const std::string& address);
  void Accept(const OnConnection& on_connection) const;

  std::vector<Fd> sockets_;
  Fd stop_;
  int port_ = 0;
  std::string unix_path_;
  std::thread thread_;
};

}  // namespace summaryd
