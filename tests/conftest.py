import contextlib
import gc
import os
import sys

import numpy as np
import pytest

import summaryd
from summaryd._process import guard
from support.hosts import Network
from support.sandbox import Sandbox
from support.webhook import Webhook

# In this process and in the jobs that it starts, an error inside the watch fails the test.
os.environ["_SUMMARYD_STRICT"], guard.is_strict = "1", True


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Spares the garbage collector from scanning the frameworks' modules, which never die."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def seeded():
    """Initial weights must not depend on which tests a worker ran before."""
    np.random.seed(0)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(0)
    if "keras" in sys.modules:
        sys.modules["keras"].utils.set_random_seed(0)


@pytest.fixture
def box(tmp_path):
    sandbox = Sandbox(tmp_path)
    yield sandbox
    sandbox.close()


@pytest.fixture
def network(box):
    return Network(box)


@pytest.fixture
def serving():
    """Passes a server through, and closes it after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda server: stack.enter_context(contextlib.closing(server))


@pytest.fixture
def webhook(serving):
    return serving(Webhook())


@pytest.fixture(params=["embedded", "served"])
def configure(request, box, webhook):
    """Puts a config in force, with and without a server. By default alerts go to `webhook`."""

    def apply(*rules, receivers=({"type": "webhook", "url": webhook.url},), **top):
        box.configure(receivers, rules, **top)
        if request.param == "served":
            box.serve()

    return apply


@pytest.fixture(params=["embedded", "served"])
def folder(request, box, webhook):
    """Where the writer of "run" ends up, with and without a server. Alerts go to `webhook`."""
    if request.param == "served":
        box.serve("--webhook", webhook.url)
        return box.logdir / "run"
    box.env["SUMMARYD_WEBHOOK"] = webhook.url
    return box.path / "run"


@pytest.fixture
def writer(box, monkeypatch):
    """A writer in this process, for the folder `writer.log_dir`."""
    monkeypatch.setenv("SUMMARYD_SPOOL", str(box.spool))
    for name in ("SUMMARYD_ADDRESS", "SUMMARYD_CONFIG", "SUMMARYD_RUN", "SUMMARYD_WEBHOOK", "RANK"):
        monkeypatch.delenv(name, raising=False)
    with summaryd.SummaryWriter(box.path / "run") as opened:
        yield opened


@pytest.fixture
def device(writer):
    from support.device import SimulatedGpu

    with SimulatedGpu().installed() as simulated:
        yield simulated
        writer.close()
