"""A client in another language: it knows the daemon by reflection alone."""

import grpc
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)


class Client:
    def __init__(self, address, credentials=None):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        if credentials:
            options.append(("grpc.ssl_target_name_override", credentials["server_name"]))
            trust = grpc.ssl_channel_credentials(credentials["trusted"].encode())
            self.channel = grpc.secure_channel(address, trust, options)
        else:
            self.channel = grpc.insecure_channel(address, options)
        self.reflection = ProtoReflectionDescriptorDatabase(self.channel)
        self._pool = descriptor_pool.DescriptorPool(self.reflection)

    def message(self, name, **fields):
        descriptor = self._pool.FindMessageTypeByName(f"summaryd.v1.{name}")
        return message_factory.GetMessageClass(descriptor)(**fields)

    def write_bytes(self, request, metadata=None):
        call = self.channel.unary_unary("/summaryd.v1.Ingest/Write")
        return self.message("WriteResponse").FromString(call(request, 60, metadata))

    def write(self, run, records, **fields):
        request = self.message("WriteRequest", run=run, records=records, **fields)
        return self.write_bytes(request.SerializeToString())

    def ship(self, requests):
        """Opens a Ship call that sends the bytes from the iterator `requests`."""
        return self.channel.stream_stream("/summaryd.v1.Ingest/Ship")(requests)
