// Who may do what at a daemon.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "summaryd/access/certificate.h"
#include "summaryd/access/tokens.h"

namespace summaryd {

struct Access {
  enum class Mode : uint8_t {
    kLocal,     // Only the daemon's own user and root get in, and they may do anything.
    kInsecure,  // Anyone may write. The rest needs the daemon's private socket.
    kTls,       // Every call needs a token, or the daemon's private socket.
  };

  Mode mode = Mode::kLocal;
  std::string keys;                // The keys folder. Not for kLocal.
  Certificate certificate;         // For kTls.
  std::shared_ptr<Tokens> tokens;  // For kTls.
};

// The name, in the keys folder, of the Unix socket of the daemon that listens at `address`.
inline std::string SocketName(const std::string& address) {
  return "socket-" + address.substr(address.rfind(':') + 1);
}

// One call's rights. They are looked up each time, since a token may be revoked during a call.
class Caller {
 public:
  // The daemon's own user or root, who may do anything.
  Caller() = default;
  explicit Caller(std::string user) : user_(std::move(user)) {}
  // Anyone else. `access` outlives it, and `authorization` is the call's metadata.
  Caller(const Access& access, std::string_view authorization);

  // The user or the token, for a log.
  std::string Name() const;

  absl::Status Authenticate() const { return Identify().status(); }
  // `run` is as the client gave it.
  absl::Status MayWrite(const std::string& run) const;
  absl::Status MayAdminister() const;
  // Each returns the token whose prefix applies. A job's token may explain an incident by its full
  // id.
  absl::StatusOr<Token> MayRead() const;
  absl::StatusOr<Token> MayExplain(bool has_full_id) const;

  // The caller's token. One that needs none gets a token with its rights and no id.
  absl::StatusOr<Token> Identify() const;

 private:
  const Access* access_ = nullptr;
  std::string secret_;
  std::string user_;
};

}  // namespace summaryd
