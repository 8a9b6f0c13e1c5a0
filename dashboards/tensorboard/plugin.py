"""The Numerics tab's end in TensorBoard. It passes the page's questions to `summaryd view`."""

from __future__ import annotations

import json
import os
import subprocess
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorboard.backend import http_util
from tensorboard.plugins import base_plugin
from werkzeug.wrappers import Request

from summaryd._writer import program

_TYPES = {".js": "text/javascript", ".css": "text/css"}
_NO_FOLDER = "The Numerics tab reads a folder on this host. Start TensorBoard with --logdir DIR."


class NumericsPlugin(base_plugin.TBPlugin):  # type: ignore[misc]
    plugin_name = "numerics"

    def __init__(self, context: Any) -> None:
        self._logdir = os.path.expanduser(getattr(context.flags, "logdir", None) or "")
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
        if not self._logdir or "://" in self._logdir:
            return http_util.Respond(request, {"error": _NO_FOLDER}, "application/json")
        return http_util.Respond(request, viewer.ask(question), "application/json")


def _serve_file(path: Path) -> Callable[..., Any]:
    return Request.application(
        lambda request: http_util.Respond(request, path.read_bytes(), _TYPES[path.suffix])
    )


class _Viewer:
    """Its process starts with the first question, and ends when TensorBoard does."""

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
                return json.dumps({"error": f"Cannot run summaryd: {error}"}).encode()
        return answer or json.dumps({"error": "summaryd ended; see TensorBoard's log."}).encode()
