"""The Numerics tab's end in TensorBoard. It passes the page's questions on to summaryd."""

from __future__ import annotations

import base64
import json
import os
import subprocess
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorboard import plugin_util
from tensorboard.backend import http_util
from tensorboard.plugins import base_plugin
from werkzeug.wrappers import Request

from summaryd._writer import program

_TYPES = {".js": "text/javascript", ".css": "text/css"}
_NO_FOLDER = "The Numerics tab needs `summaryd tensorboard`, or a folder of this host as --logdir."


class NumericsPlugin(base_plugin.TBPlugin):  # type: ignore[misc]
    plugin_name = "numerics"

    def __init__(self, context: Any) -> None:
        self._logdir = os.path.expanduser(getattr(context.flags, "logdir", None) or "")
        has_provider = getattr(context.flags, "grpc_data_provider", None)
        self._provider: Any = context.data_provider if has_provider else None
        # One for each kind of question, so that a long first read holds up no other.
        self._viewers = {what: _Viewer(self._logdir) for what in ("overview", "heat_map")}
        self._viewers["incident"] = self._viewers["overview"]

    def is_active(self) -> bool:
        return True

    def frontend_metadata(self) -> Any:
        return base_plugin.FrontendMetadata(
            es_module_path="/index.js", tab_name="Numerics", disable_reload=True
        )

    def get_plugin_apps(self) -> dict[str, Any]:
        files = [path for path in Path(__file__).parent.iterdir() if path.suffix in _TYPES]
        routes = {f"/{path.name}": _serve_file(path) for path in files}
        return {**routes, "/ask": Request.application(self._ask)}

    def _ask(self, request: Request) -> Any:
        try:
            question = json.loads(request.args["q"])
            viewer = self._viewers[question["what"]]
        except (KeyError, TypeError, ValueError):
            return http_util.Respond(request, "no such question", "text/plain", code=400)
        if self._provider is not None:
            answer = self._ask_provider(request, question)
        elif not self._logdir or "://" in self._logdir:
            answer = _error(_NO_FOLDER)
        else:
            answer = viewer.ask(question)
        return http_util.Respond(request, answer, "application/json")

    def _ask_provider(self, request: Request, question: Any) -> bytes:
        """The question travels as the key of a blob."""
        key = "ask." + base64.urlsafe_b64encode(json.dumps(question).encode()).decode()
        try:
            return bytes(
                self._provider.read_blob(plugin_util.context(request.environ), blob_key=key)
            )
        except Exception as error:
            return _error(str(error).removeprefix("Not found: "))


def _error(text: str) -> bytes:
    return json.dumps({"error": text}).encode()


def _serve_file(path: Path) -> Callable[..., Any]:
    return Request.application(
        lambda request: http_util.Respond(request, path.read_bytes(), _TYPES[path.suffix])
    )


class _Viewer:
    """Runs `summaryd view`. That starts with the first question, and ends when TensorBoard does."""

    def __init__(self, logdir: str) -> None:
        self._command = [program.PATH, "view", os.path.abspath(logdir)]
        self._process: Any = None
        self._lock = threading.Lock()

    def ask(self, question: Any) -> bytes:
        with self._lock:
            try:
                if self._process is None or self._process.poll() is not None:
                    pipe = subprocess.PIPE
                    self._process = subprocess.Popen(
                        self._command, stdin=pipe, stdout=pipe, start_new_session=True
                    )
                self._process.stdin.write(json.dumps(question).encode() + b"\n")
                self._process.stdin.flush()
                answer: bytes = self._process.stdout.readline()
            except OSError as error:
                return _error(f"Cannot run summaryd: {error}")
        return answer or _error("summaryd ended; see TensorBoard's log.")
