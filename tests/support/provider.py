"""TensorBoard's own client of a data provider."""

import base64
import json
from pathlib import Path

import grpc
from tensorboard.context import RequestContext
from tensorboard.data import grpc_provider

from support.rpc import Client


class _Bearer(grpc.UnaryUnaryClientInterceptor, grpc.UnaryStreamClientInterceptor):
    def __init__(self, token):
        self._metadata = [("authorization", f"Bearer {token}")]

    def intercept_unary_unary(self, call, details, request):
        return call(details._replace(metadata=self._metadata), request)

    intercept_unary_stream = intercept_unary_unary


class Provider:
    def __init__(self, address, env=None):
        """`env` is a result of Sandbox.token()."""
        credentials = env and json.loads(Path(env["SUMMARYD_CREDENTIALS"]).read_text())
        channel = Client(address, credentials).channel
        if credentials:
            channel = grpc.intercept_channel(channel, _Bearer(credentials["token"]))
        self.channel = channel
        self._provider = grpc_provider.GrpcDataProvider(address, grpc_provider.make_stub(channel))

    def call(self, method, **arguments):
        return getattr(self._provider, method)(RequestContext(), experiment_id="", **arguments)

    def blob(self, key):
        return self._provider.read_blob(RequestContext(), key)

    def ask(self, **question):
        """As the Numerics tab does."""
        key = base64.urlsafe_b64encode(json.dumps(question).encode()).decode()
        return json.loads(self.blob(f"ask.{key}"))

    def scalars(self, run, tag="loss", points=1000):
        runs = self.call("read_scalars", plugin_name="scalars", downsample=points)
        return {one.step: one.value for one in runs.get(run, {}).get(tag, [])}
