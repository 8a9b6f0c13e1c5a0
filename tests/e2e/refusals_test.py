"""`config test` says why a service refused its sample."""

import json

import pytest


@pytest.mark.parametrize(
    "answer",
    [
        {"ok": False, "error_code": 400, "description": "chat not found"},
        {"code": 40009, "http": 400, "error": "chat not found"},
        {"error": {"code": 400, "message": "chat not found"}},
    ],
    ids=["telegram", "ntfy", "google"],
)
def test_the_services_reason_is_shown(box, webhook, answer):
    webhook.refusals = [(400, {}, json.dumps(answer))]
    path = box.configure([{"type": "webhook", "url": webhook.url}])
    assert "HTTP 400 (chat not found)" in box.cli("config", "test", path, expect=1).stdout
