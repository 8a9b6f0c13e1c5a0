#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "runtime/base/mutex.h"
#include "summaryd/access/tokens.h"

namespace summaryd {

// Chooses the address that a daemon gives in its messages. A token's address is better than the one
// that the daemon listens at, but one keys folder may serve several daemons and outlive a proxy. So
// a token counts only if its port is the daemon's own, or if a call with it has arrived.
// Thread-safe.
class ReaderAddress {
 public:
  // `on_change` gets each choice.
  explicit ReaderAddress(std::function<void(const std::string&)> on_change)
      : on_change_(std::move(on_change)) {}

  // `address` has the real port. `tokens` is null for a daemon that takes none.
  void NoteListening(const std::string& address, const Tokens* tokens);
  // For the token of a call. `dialed` is the address that the caller used, if it says so.
  void NoteCall(const Token& token, std::string_view dialed);

 private:
  void Offer(const std::string& address, int merit);

  const std::function<void(const std::string&)> on_change_;
  Mutex mutex_;
  int merit_ ABSL_GUARDED_BY(mutex_) = 0;
};

// Whether a server that binds `host` listens on all of this machine's addresses.
bool IsAnyHost(std::string_view host);

}  // namespace summaryd
