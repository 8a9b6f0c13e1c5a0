"""`summaryd tensorboard`, and the other commands that read from a daemon."""

import json
import re
import shlex
import signal
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from playwright.sync_api import expect

from support.board import Board
from support.browser import Tab, chromium
from support.sandbox import SUMMARYD, Child
from support.waiting import wait_for

NAN = "summaryd.SummaryWriter({}).add_scalar('loss', nan, 3)"
MILLION = """
import random
w = summaryd.SummaryWriter("big")
for step in range(1_000_000):
    w.add_scalar("loss", {314_159: 50, 777_777: nan}.get(step, random.gauss(2, 0.1)), step)
"""
# It runs on the viewer's host. The chart's own download has the points that it draws.
LOOK = f"""
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from playwright.sync_api import expect
from support.browser import chromium
with chromium() as browser:
    page = browser.new_page(viewport={{"width": 1400, "height": 1000}})
    with page.expect_response("**/timeSeries*", timeout=90_000) as response:
        page.goto(os.environ["URL"] + "?tagFilter=loss#timeseries")
    expect(page.locator("scalar-card line-chart")).to_be_visible()
    (series,) = response.value.json()[0]["runToSeries"].values()
    print([(x["step"], x["value"]) for x in series if x["value"] == "NaN" or x["value"] > 3])
    page.get_by_role("tab", name="Numerics").click()
    expect(page.frame_locator("iframe").get_by_label("Incidents")).to_contain_text("777,777")
"""


def test_chromium_shows_the_one_nan_and_the_one_spike_from_another_host(box, network):
    job = box.token("--address", "node")
    reader = box.token("--address", "node", "--read", name="me.json")
    network.node.start(
        SUMMARYD, "serve", "--logdir", "logs", "--listen", "0.0.0.0:7006"
    ).read_line()
    network.node.python(MILLION, job).finish()
    network.desk.sh(f"mount -t tmpfs nothing {box.logdir}")
    board = Board.ours(box, "--address", "node:7006", env=reader, launcher=network.desk.enter)
    seen = network.desk.python(LOOK, {"URL": board.url}).finish().stdout
    assert seen == "[(314159, 50.0), (777777, 'NaN')]\n"


def test_the_link_opens_its_incident_and_the_url_follows_the_selection(box):
    box.run("""
        import torch
        summaryd.SummaryWriter("runs/a").add_scalar("loss", nan, 3)
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        writer = summaryd.SummaryWriter("runs/b c")
        with summaryd.watch(model, optimizer, on_nonfinite="skip") as watch:
            for step in range(9):
                loss = (model(torch.ones(1)) * 0 + (-1 if step == 5 else 1)).log().sum()
                watch.loss(loss).backward()
                optimizer.step()
                watch.step()
    """)
    (first,), (second,) = box.alerts("runs/a"), box.alerts("runs/b c")
    with chromium() as browser:
        tab = Tab(browser, Board.ours(box, "runs"), fragment=f"&incident={second['id']}")
        for text in ("log of", "Reproduced", "1 update", second["first"]["source"]):
            expect(tab.detail.locator("dl")).to_contain_text(text)
        expect(tab.readout).to_contain_text("step 5: NaN; update skipped")
        tab.runs.get_by_role("option").first.click()
        tab.incidents.get_by_role("option").click()
        expect(tab.page).to_have_url(re.compile(f"#numerics&run=a&incident={first['id']}$"))
        tab.runs.get_by_role("option").last.click()
        expect(tab.page).to_have_url(re.compile("#numerics&run=b%20c$"))
        tab.page.reload()
        expect(tab.frame.locator("h2")).to_have_text("b c")
        assert tab.errors == []


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_daemon_that_is_away_gives_a_clear_error_until_it_is_back(box, how):
    daemon = box.serve()
    box.run(NAN.format("'run'"))
    board = Board.ours(box, env={"http_proxy": "http://127.0.0.1:1"})
    assert board.json("runs") == ["run"]
    daemon.signal(how)
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{board.url}data/runs")
    complaint = f"no daemon answers at {box.address}"
    assert complaint in caught.value.read().decode() and complaint in board.child.stderr
    if how == signal.SIGKILL:
        assert board.json("plugin/numerics/ask", q='{"what": "overview"}') == {"error": complaint}
        assert complaint in box.cli("tensorboard", expect=2).stderr
        box.serve()
    daemon.signal(signal.SIGCONT)
    wait_for(lambda: board.json("runs") == ["run"])
    board.child.signal(signal.SIGTERM)
    board.child.finish(-signal.SIGTERM)
    wait_for(
        lambda: (
            Child(box, [sys.executable, "-c", CONNECT, board.url]).finish(None).process.returncode
        )
    )


CONNECT = (
    "import socket, sys; socket.create_connection(('localhost', sys.argv[1].split(':')[2][:-1]))"
)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["nowhere"], "nowhere: No such file"),
        ([".", "--no_such_flag"], "no_such_flag"),
        (["--address", "127.0.0.1:1", "."], "one folder or one --address"),
    ],
)
def test_a_wrong_command_line(box, arguments, complaint):
    assert complaint in box.cli("tensorboard", *arguments, expect=2).stderr


def test_alerts_and_explain_keep_to_a_tokens_rights(box):
    jobs = {name: box.token("--prefix", name, name=f"{name}.json") for name in "ab"}
    reader = box.token("--read", "--prefix", "a", name="reader.json")
    box.serve("--tls")
    for name, env in jobs.items():
        box.run(NAN.format(f"run='{name}/x'"), env=env)
    a, b = box.alerts("logs")
    elsewhere = {"SUMMARYD_SPOOL": str(box.path / "other"), "SUMMARYD_KEYS": "none"}

    def ask(env, *arguments, expect=0):
        return box.cli(*arguments, "--address", box.address, env=env | elsewhere, expect=expect)

    assert json.loads(ask(reader, "alerts", "--json").stdout) == [a]
    assert json.loads(box.cli("alerts", "--json").stdout) == [a, b]  # By the daemon's socket.
    story = box.cli("explain", a["id"], "--logdir", "logs").stdout
    assert (
        ask(reader, "explain", a["id"][:4]).stdout
        == story
        == ask(jobs["a"], "explain", a["id"]).stdout
    )
    for env in (reader, jobs["a"]):
        assert "no incident" in ask(env, "explain", b["id"], expect=2).stderr
    for arguments in (["alerts"], ["explain", a["id"][:11]]):
        assert "--read" in ask(jobs["a"], *arguments, expect=2).stderr


def test_follow_rides_out_a_restart(box):
    daemon = box.serve()
    follower = Child(box, [SUMMARYD, "alerts", "--follow"])
    assert follower.read_line().startswith("ID")
    daemon.kill()
    follower.wait_for_stderr("no daemon answers")
    box.serve()
    box.run(NAN.format("'run'"))
    assert "at step 3" in follower.read_line()


@pytest.mark.parametrize("served", [False, True])
def test_the_more_line_works_as_typed_on_each_host(box, network, served):
    box.configure([{"type": "slack", "url": "http://127.0.0.1:8000"}])
    job = {}
    if served:
        job = box.token("--address", "desk")
        network.desk.start(
            SUMMARYD, "serve", "--logdir", "l ogs", "--listen", "0.0.0.0:7006"
        ).read_line()
    catcher = (network.desk if served else network.node).python(CATCH)
    catcher.read_line()
    network.node.python(NAN.format('"it\'s"'), job).finish()
    (line,) = re.findall("More: summaryd (.*)", json.loads(catcher.read_line())["text"])
    if served:
        network.node.sh(
            f"mount -t tmpfs nothing '{box.path}/l ogs'; mount -t tmpfs nothing {box.path}/keys"
        )
    for host in [network.node, network.desk][: 1 + served]:
        typed = host.start("sh", "-c", f"cd / && {shlex.quote(str(SUMMARYD))} {line}")
        assert "at step 3" in typed.finish().stdout


CATCH = """
from http.server import BaseHTTPRequestHandler, HTTPServer
class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        print(self.rfile.read(int(self.headers["Content-Length"])).decode(), flush=True)
        self.send_response(200)
        self.end_headers()
server = HTTPServer(("127.0.0.1", 8000), Handler)
print(flush=True)
server.serve_forever()
"""
