import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def _no_constant(name):
    raise ValueError(f"{name} is not JSON")


class Webhook:
    """Records the posts that it accepts. Answers with `refusals` first, one status a post."""

    def __init__(self):
        self.posts = []
        self.refusals = []
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                assert self.headers["Content-Type"] == "application/json"
                status = outer.refusals.pop(0) if outer.refusals else 200
                if status == 200:
                    outer.posts.append(json.loads(body, parse_constant=_no_constant))
                self.send_response(status)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/secret-token"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
