"""Loopback servers that take alerts. Those for hosted services enforce the documented limits."""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def _no_constant(name):
    raise ValueError(f"{name} is not JSON")


class Webhook:
    """Records the posts that it accepts.

    It answers with `refusals` first, one a post: each a status, or a (status, headers, body).
    It answers nothing while `gate` is clear.
    """

    def __init__(self):
        self.posts = []
        self.requests = []  # Every one, with its `time` and `body`.
        self.refusals = []
        self.breaches = []  # Of the service's limits.
        self.gate = threading.Event()
        self.gate.set()
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                self.body = self.rfile.read(int(self.headers["Content-Length"]))
                self.time = time.monotonic()
                outer.requests.append(self)
                outer.gate.wait()
                status, headers, body = outer.answer(self)
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body.encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None  # A sender that has timed out is gone.
        self.url = f"http://127.0.0.1:{self._server.server_port}/secret-token"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def answer(self, request):
        if self.refusals:
            refusal = self.refusals.pop(0)
            return (refusal, {}, "") if isinstance(refusal, int) else refusal
        try:
            assert request.headers["Content-Type"] == "application/json"
            post = json.loads(request.body, parse_constant=_no_constant)
            answer = self.accept(request, post)
        except (AssertionError, KeyError, ValueError) as error:
            self.breaches.append(repr(error))
            return 400, {}, "invalid_payload"
        self.posts.append(post)
        return answer

    def accept(self, request, post):
        return 200, {}, ""

    def assert_spacing(self, request, seconds):
        assert len(self.requests) < 2 or request.time - self.requests[-2].time >= seconds

    def close(self):
        self.gate.set()
        self._server.shutdown()
        self._server.server_close()
        assert not self.breaches


class Slack(Webhook):
    def accept(self, request, post):
        self.assert_spacing(request, 1)
        assert 0 < len(post["text"]) <= 3000
        assert post["mrkdwn"] is False and "link_names" not in post
        assert not re.search(r"[<>]|&(?!amp;|lt;|gt;)", post["text"])
        return 200, {}, "ok"


class Discord(Webhook):
    def accept(self, request, post):
        assert request.headers["User-Agent"].startswith("DiscordBot (")
        assert request.path.endswith("wait=true")
        assert 0 < len(post["content"]) <= 2000
        assert post["allowed_mentions"] == {"parse": []}
        assert all(line.count("`") % 2 == 0 for line in post["content"].split("\n"))
        return 200, {}, '{"id": "1"}'


class PagerDuty(Webhook):
    KEY = "k" * 32

    def __init__(self):
        super().__init__()
        self.open = set()

    def accept(self, request, post):
        self.assert_spacing(request, 60 / 120)
        assert len(request.body) <= 512_000
        assert post["routing_key"] == self.KEY and 0 < len(post["dedup_key"]) <= 255
        if post["event_action"] == "resolve":
            self.open.remove(post["dedup_key"])
        else:
            payload = post["payload"]
            assert post["event_action"] == "trigger" and payload["source"]
            assert 0 < len(payload["summary"]) <= 1024
            assert payload["severity"] in ("critical", "error", "warning", "info")
            self.open.add(post["dedup_key"])
        return 202, {}, '{"status": "success", "message": "Event processed"}'


def assert_told_with_its_end(webhook, alert):
    """The job's failure is in the first message, or in a second if the first had left by then."""
    assert {post["id"] for post in webhook.posts} == {alert["id"]}
    exits = [post["exit"] for post in webhook.posts]
    assert exits == [alert["exit"]] or (alert["exit"] and exits == [None, alert["exit"]])
