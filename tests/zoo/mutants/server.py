"""Imports a program's libraries once, and forks for each run of it. `forking.py` is its client.

Each line of stdin is a request, and gets a line on stdout. A child ends as a script does, through
Python's own handling of exceptions and its exit handlers.
"""

import ast
import atexit
import contextlib
import gc
import importlib
import importlib.machinery
import json
import os
import signal
import sys
import types
from pathlib import Path

sys.path.pop(0)  # The names of the files here must not hide a library.
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from zoo.mutants import rewriting

_TIMEOUT_SECONDS = 280


def import_libraries(program, modules):
    """Runs the program up to its last import, and imports the modules that it would load later."""
    body = ast.parse(Path(program).read_bytes()).body
    last = max(i for i, one in enumerate(body) if isinstance(one, (ast.Import, ast.ImportFrom)))
    head = [one for one in body[: last + 1] if ast.unparse(one) != "import _marks"]
    exec(compile(ast.Module(head, []), program, "exec"), {})
    for name in ["torch._dynamo", *modules]:
        with contextlib.suppress(Exception):  # The program may have tried one that does not load.
            importlib.import_module(name)
    rewriting.note_imported_functions()
    gc.freeze()  # A collection in a child would copy every page.


def wait_for(child):
    signal.signal(signal.SIGALRM, lambda *_: os.killpg(child, signal.SIGKILL))
    signal.alarm(_TIMEOUT_SECONDS)
    _, status = os.waitpid(child, 0)
    signal.alarm(0)
    return os.waitstatus_to_exitcode(status)


def serve():
    """Returns a request only in the child that is to run it."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for request in map(json.loads, sys.stdin):
        if "modules" in request:
            reply = import_libraries(**request)
        elif child := os.fork():
            reply = wait_for(child)
        else:
            replies.close()
            return request
        print(json.dumps(reply), file=replies, flush=True)
    sys.exit(0)


def run(program, folder, role, arguments):
    os.setpgid(0, 0)
    os.chdir(folder)
    os.environ["ZOO_MARKS"] = f"{folder}/marks"
    with open(os.devnull, "r+") as nothing, open("stderr", "w") as stderr:
        for number, file in enumerate((nothing, nothing, stderr)):
            os.dup2(file.fileno(), number)

    from zoo.mutants import roles

    getattr(roles, role)(**arguments)
    sys.argv = [program]
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    script.__file__ = program
    exec(importlib.machinery.SourceFileLoader("__main__", program).get_code(None), vars(script))


@atexit.register
def skip_teardown():
    """It runs after the handlers of every library. Unloading PyTorch takes longer than a run."""
    sys.stderr.flush()
    os._exit(int(hasattr(sys, "last_value")))


server = sys.modules["__main__"]  # A child replaces that entry, and still needs these globals.
run(**serve())
