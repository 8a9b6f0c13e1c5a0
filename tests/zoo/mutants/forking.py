"""Starts a `server.py`, alone or under `summaryd run --watch`, and has it run programs."""

import collections
import contextlib
import dataclasses
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support.sandbox import Child, Sandbox
from zoo import running

_SERVER = Path(__file__).with_name("server.py")


@dataclasses.dataclass
class Run:
    status: int
    stderr: str
    told: dict[str, list]  # By kind, what the run's role told.
    incidents: list[dict]  # Each also has "explained", the text of `summaryd explain`.

    @property
    def updates(self):
        return max(self.told["updates"], default=0)


class Server:
    """It starts at its first run. Each run has an empty folder, and so incidents of its own."""

    def __init__(self, is_watched, inductor_cache):
        self._is_watched, self._inductor_cache = is_watched, inductor_cache
        self._undo = contextlib.ExitStack()
        self._libraries = self._imported = None

    def run(self, program, modules, role, **arguments):
        if program.libraries != self._libraries:
            self._start(program.libraries)
        if self._imported != (program, modules):
            self._ask(program=str(program.path), modules=modules)
            self._imported = program, modules
        folder = Path(tempfile.mkdtemp(dir=self._box.path))
        status = self._ask(
            program=str(program.path), folder=str(folder), role=role, arguments=arguments
        )
        told = collections.defaultdict(list)
        with open(folder / "told", "a+") as file:
            file.seek(0)
            for kind, value in map(json.loads, file):
                told[kind].append(value)
        stderr = (folder / "stderr").read_text(errors="replace")
        seen = Run(status, stderr, told, self._incidents(folder) if self._is_watched else [])
        shutil.rmtree(folder, ignore_errors=True)
        return seen

    def close(self):
        self._undo.close()
        self._libraries = self._imported = None

    def _start(self, libraries):
        self.close()
        folder = self._undo.enter_context(tempfile.TemporaryDirectory(prefix="zoo-"))
        self._box = box = Sandbox(folder)
        self._undo.callback(box.close)
        box.env = running.environment(box)
        box.env["TORCHINDUCTOR_CACHE_DIR"] = str(self._inductor_cache)
        launcher = [running.SUMMARYD, "run", "--watch", "--"] if self._is_watched else []
        self._process = Child(box, [*launcher, sys.executable, _SERVER])
        self._undo.callback(self._process.finish, expect=None)
        self._libraries = libraries

    def _ask(self, **request):
        print(json.dumps(request), file=self._process.process.stdin, flush=True)
        return json.loads(self._process.read_line())

    def _incidents(self, folder):
        def summaryd(*words):
            command = [running.SUMMARYD, *words, "--logdir", folder]
            return subprocess.check_output(command, env=self._box.env, text=True)

        self._box.wait_until_delivered()
        incidents = json.loads(summaryd("alerts", "--json"))
        return [{**one, "explained": summaryd("explain", one["id"])} for one in incidents]
