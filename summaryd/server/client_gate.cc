#include "summaryd/server/client_gate.h"

#include <deque>
#include <map>

#include "absl/strings/str_format.h"
#include "runtime/base/mutex.h"

namespace summaryd {
namespace {

absl::Status Refusal(const char* who, size_t limit) {
  return absl::ResourceExhaustedError(
      absl::StrFormat("%s is at its limit of %d open streams", who, limit));
}

}  // namespace

class ClientGate::State : public std::enable_shared_from_this<State> {
 public:
  explicit State(const Limits& limits) : limits_(limits) {}

  absl::StatusOr<Place> Admit(const std::string& name) {
    const MutexLock lock(mutex_);
    if (streams_ >= limits_.streams) return Refusal("the daemon", limits_.streams);
    Client& client = clients_[name];
    if (client.streams >= limits_.streams_per_client)
      return Refusal("this connection", limits_.streams_per_client);
    ++streams_;
    ++client.streams;
    return Place(this,
                 [self = shared_from_this(), name](void* /*unused*/) { self->EndStream(name); });
  }

  void AwaitTurn(const std::string& name, std::function<void(Turn)> start) {
    {
      const MutexLock lock(mutex_);
      Client& client = clients_[name];
      if (client.turns >= limits_.turns_per_client) {
        client.waiting.push_back(std::move(start));
        return;
      }
      ++client.turns;
    }
    start(NewTurn(name));
  }

 private:
  struct Client {
    size_t streams = 0;
    size_t turns = 0;
    std::deque<std::function<void(Turn)>> waiting;
  };

  Turn NewTurn(const std::string& name) {
    return {this, [self = shared_from_this(), name](void* /*unused*/) { self->EndTurn(name); }};
  }

  void EndStream(const std::string& name) {
    const MutexLock lock(mutex_);
    --streams_;
    Client& client = clients_[name];
    if (--client.streams == 0 && client.turns == 0) clients_.erase(name);
  }

  void EndTurn(const std::string& name) {
    std::function<void(Turn)> next;
    {
      const MutexLock lock(mutex_);
      Client& client = clients_[name];
      if (client.waiting.empty()) {
        if (--client.turns == 0 && client.streams == 0) clients_.erase(name);
        return;
      }
      next = std::move(client.waiting.front());
      client.waiting.pop_front();
    }
    next(NewTurn(name));
  }

  const Limits limits_;
  Mutex mutex_;
  size_t streams_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<std::string, Client> clients_ ABSL_GUARDED_BY(mutex_);
};

ClientGate::ClientGate(const Limits& limits) : state_(std::make_shared<State>(limits)) {}

absl::StatusOr<ClientGate::Place> ClientGate::Admit(const std::string& client) {
  return state_->Admit(client);
}

void ClientGate::AwaitTurn(const std::string& client, std::function<void(Turn)> start) {
  state_->AwaitTurn(client, std::move(start));
}

}  // namespace summaryd
