"""Stock TensorBoard, and its HTTP API."""

import json
import re
import sys
import urllib.error
import urllib.parse
import urllib.request

from support.sandbox import SUMMARYD, Child
from support.waiting import wait_for

LOADERS = ["true", "false"]  # The values of --load_fast.
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# Without TensorFlow the Python loader reads files by itself, and is at its strictest.
_MAIN = "import sys; {}from tensorboard.main import run_main; run_main()"
_HIDE_TENSORFLOW = "sys.modules['tensorflow'] = None; "


class Board:
    def __init__(self, url):
        self.url = url

    @classmethod
    def start(cls, sandbox, logdir, load_fast, tensorflow=False, flags=()):
        logdir.mkdir(exist_ok=True)
        everything = "scalars=1000000,histograms=1000,images=100,text=100"
        child = Child(
            sandbox,
            [
                *(sys.executable, "-c", _MAIN.format("" if tensorflow else _HIDE_TENSORFLOW)),
                *("--logdir", logdir, "--host=127.0.0.1", "--port=0", "--reload_interval=1"),
                *(f"--load_fast={load_fast}", f"--samples_per_plugin={everything}", *flags),
            ],
        )
        return cls(wait_for(lambda: re.search(r"at (http://\S+)", child.stderr), 120)[1])

    @classmethod
    def ours(cls, sandbox, *arguments, env=None, launcher=()):
        """Runs `summaryd tensorboard`."""
        child = Child(sandbox, [*launcher, SUMMARYD, "tensorboard", *arguments, "--port", "0"], env)
        board = cls(re.search(r"TensorBoard is at (\S+)", child.read_line())[1])
        board.child = child
        return board

    def get(self, route, **query):
        """The body, or None while TensorBoard does not know the run or tag."""
        return self.fetch(f"{route}?{urllib.parse.urlencode(query)}")

    def fetch(self, path):
        try:
            with _OPENER.open(f"{self.url}data/{path}") as reply:
                return reply.read()
        except urllib.error.HTTPError as error:
            if error.code not in (400, 404):
                raise
            return None

    def json(self, route, **query):
        return json.loads(self.get(route, **query) or "[]")

    def scalars(self, run, tag="loss"):
        points = self.json("plugin/scalars/scalars", run=run, tag=tag)
        return [(step, value) for _, step, value in points]

    def texts(self, run):
        tags = dict(self.json("plugin/text/tags")).get(run, [])
        return {
            tag: [entry["text"] for entry in self.json("plugin/text/text", run=run, tag=tag)]
            for tag in tags
        }

    def expect_scalars(self, run, expected, tag="loss"):
        try:
            wait_for(lambda: self.scalars(run, tag) == expected)
        except AssertionError:
            assert self.scalars(run, tag) == expected
