#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "runtime/base/mutex.h"

namespace summaryd {

// Counts open streams, in all and for each connection, so that one client cannot take every place.
// Thread-safe.
class StreamLimit {
 public:
  // A stream counts until the last copy of its permit is gone, which may be after the limit is.
  using Permit = std::shared_ptr<void>;

  StreamLimit(size_t total, size_t per_client) : total_(total), per_client_(per_client) {}

  absl::StatusOr<Permit> Admit(const std::string& client) {
    const MutexLock lock(open_->mutex);
    const auto known = open_->by_client.find(client);
    if (open_->total >= total_) return Refusal("the daemon", total_);
    if (known != open_->by_client.end() && known->second >= per_client_)
      return Refusal("this connection", per_client_);
    ++open_->total;
    ++open_->by_client[client];
    return Permit(open_.get(), [open = open_, client](void* /*unused*/) {
      const MutexLock release_lock(open->mutex);
      --open->total;
      if (--open->by_client[client] == 0) open->by_client.erase(client);
    });
  }

 private:
  struct Open {
    Mutex mutex;
    size_t total ABSL_GUARDED_BY(mutex) = 0;
    std::map<std::string, size_t> by_client ABSL_GUARDED_BY(mutex);
  };

  static absl::Status Refusal(const char* who, size_t limit) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("%s is at its limit of %d open streams", who, limit));
  }

  size_t total_;
  size_t per_client_;
  std::shared_ptr<Open> open_ = std::make_shared<Open>();
};

}  // namespace summaryd
