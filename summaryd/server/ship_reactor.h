#pragma once

#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/server_callback.h>

#include <string>

#include "summaryd/daemon/run_registry.h"
#include "summaryd/server/client_gate.h"

namespace summaryd {

using RawBidiReactor = grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>;

// Carries one Ship call of `client` between gRPC and a new ShipSession. The reactor keeps itself
// alive until gRPC is done with it.
RawBidiReactor* StartShipReactor(RunRegistry& runs, ClientGate& gate, std::string client,
                                 const Caller& caller);

}  // namespace summaryd
