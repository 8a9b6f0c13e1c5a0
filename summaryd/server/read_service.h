// The RPCs that read, behind gRPC. Each takes one message and gives one.
#pragma once

#include <grpcpp/generic/async_generic_service.h>

#include <atomic>
#include <functional>

#include "summaryd/base/executor.h"
#include "summaryd/provider/reads.h"

namespace summaryd {

using Identify = std::function<Caller(const grpc::CallbackServerContext& context)>;

// Runs reads on threads of their own, which give way to those that ingest and alert. It must
// outlive the servers that use it.
struct ReadPool {
  explicit ReadPool(Reads answerer) : reads(std::move(answerer)) {}

  Reads reads;
  std::atomic<int> calls = 0;
  Executor threads{6};
};

// Gets every call that no other service of its server has.
class ReadService final : public grpc::CallbackGenericService {
 public:
  ReadService(ReadPool& pool, Identify identify) : pool_(&pool), identify_(std::move(identify)) {}

  grpc::ServerGenericBidiReactor* CreateReactor(
      grpc::GenericCallbackServerContext* context) override;

 private:
  ReadPool* pool_;
  Identify identify_;
};

}  // namespace summaryd
