import pytest

from support.sandbox import Sandbox
from support.webhook import Webhook


@pytest.fixture
def box(tmp_path):
    sandbox = Sandbox(tmp_path)
    yield sandbox
    sandbox.close()


@pytest.fixture
def webhook():
    receiver = Webhook()
    yield receiver
    receiver.close()


@pytest.fixture(params=["embedded", "served"])
def folder(request, box, webhook):
    """Where the writer of "run" ends up, with and without a server. Alerts go to `webhook`."""
    if request.param == "served":
        box.serve("--webhook", webhook.url)
        return box.logdir / "run"
    box.env["SUMMARYD_WEBHOOK"] = webhook.url
    return box.path / "run"
