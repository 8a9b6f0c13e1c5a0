"""`summaryd run` puts this folder on PYTHONPATH, so each Python of the job starts here.

It imports nothing of summaryd until a module that it must change is imported. It must run on the
system's own Python too, which on RHEL 8 is 3.6, so its annotations are strings.
"""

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
_WATCHED = ("torch", "tensorflow", "keras") if "_SUMMARYD_WATCH" in os.environ else ()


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

        getattr(watching, module.__name__)(module)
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


def _run_the_one_that_this_hides() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


sys.meta_path.insert(0, _Finder())
_run_the_one_that_this_hides()
