"""`summaryd run` puts this folder on PYTHONPATH, so each Python of the job starts here.

It imports nothing of summaryd until a module that it must change is imported. It must run on the
system's own Python too, which on RHEL 8 is 3.6, so its annotations are strings.
"""

import atexit
import importlib.machinery
import importlib.util
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:  # Importing `typing` would slow down every start.
    from types import ModuleType
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
# For each module with a writer, the function of summaryd._run.redirect that changes it.
_REDIRECTS = {
    "torch.utils.tensorboard.writer": "pytorch",
    "tensorboardX.writer": "replace_event_files",
    "tensorflow": "",
}
# Under --watch or --ops, each of these has a function of its name in summaryd._run.watching.
_FRAMEWORKS = ("torch", "tensorflow", "keras", "jax", "flax.nnx", "equinox")
_WATCHED = _FRAMEWORKS if "_SUMMARYD_WATCH" in os.environ else ()


def _import_summaryd() -> None:
    """Makes summaryd importable: the job's own copy, or else the one that has this file."""
    if "summaryd" in sys.modules or importlib.util.find_spec("summaryd"):
        return
    site = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
    spec: Any = importlib.machinery.PathFinder.find_spec("summaryd", [site])
    sys.modules["summaryd"] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules["summaryd"])
    except BaseException:
        del sys.modules["summaryd"]
        raise


def _redirect(module: "ModuleType") -> None:
    try:
        _import_summaryd()
        if module.__name__ == "tensorflow":
            from summaryd._run import tf_summaries

            tf_summaries.install()
        else:
            from summaryd._run import redirect

            getattr(redirect, _REDIRECTS[module.__name__])(module)
    except Exception as error:
        sys.stderr.write(
            f"summaryd: warning: {module.__name__} keeps its own writer, so its values raise no "
            f"alert: {error}. Install summaryd for {sys.executable}, or use `summaryd attach`\n"
        )


def _watch(module: "ModuleType") -> None:
    try:
        _import_summaryd()
        from summaryd._run import watching

        getattr(watching, module.__name__.replace(".", "_"))(module)
    except Exception as error:
        sys.stderr.write(f"summaryd: warning: {module.__name__} is not watched: {error}\n")


class _Loader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if module.__name__ in _REDIRECTS:
            _redirect(module)
        if module.__name__ in _WATCHED:
            _watch(module)


class _Finder:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in _REDIRECTS and name not in _WATCHED:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


def _source_of(trace: "Any") -> str:
    """Returns the last line of the script's own code in a traceback, or else the last line."""
    libraries = (os.path.dirname(os.__file__) + os.sep, "<frozen")
    last = own = ""
    while trace is not None:
        code = trace.tb_frame.f_code
        path = code.co_filename
        last = f"{path[-300:]}:{trace.tb_lineno} in {code.co_name}"
        if not path.startswith(libraries) and "-packages" + os.sep not in path:
            own = last
        trace = trace.tb_next
    return own or last


def _leave_exception() -> None:
    """Leaves the exception that is ending this process for `summaryd run` to report."""
    error, trace = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    roster = os.environ.get("_SUMMARYD_ROSTER")
    # Test runners also set last_value for exceptions that they catch.
    was_caught = trace is not None and trace.tb_frame.f_back is not None
    is_interactive = hasattr(sys, "ps1") or sys.flags.inspect
    if not roster or error is None or was_caught or is_interactive:
        return
    try:
        message = str(error)[:100_000]
        words = [type(error).__qualname__, message, _source_of(trace), *sys.argv]
        # With these, `run` masks the secrets that only this process has.
        words += [f"{name}={value}" for name, value in os.environ.items() if value in message]
        with open(f"{roster}/exception-{os.getpid()}", "wb") as file:
            for word in words:
                file.write(word.replace("\0", " ").encode(errors="replace") + b"\0")
    except Exception:
        return  # The command's status is reported all the same.


def _run_the_one_that_this_hides() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


sys.meta_path.insert(0, _Finder())
atexit.register(_leave_exception)
_run_the_one_that_this_hides()
