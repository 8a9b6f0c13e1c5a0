"""The data provider, through TensorBoard's own client and against its own loader."""

import math
import os

import grpc
import numpy as np
import pytest
from tensorboard import errors
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.context import RequestContext
from tensorboard.data.provider import RunTagFilter

from support import events
from support.board import Board
from support.provider import Provider
from support.sandbox import SUMMARYD, Child
from support.waiting import wait_for

EVERY_KIND = """
import numpy as np, tensorflow as tf, torch
from tensorboard.compat.proto.config_pb2 import RunMetadata
from torch.utils.tensorboard import SummaryWriter
for name, make in (("torch", SummaryWriter), ("ours", summaryd.SummaryWriter)):
    with make(f"logs/{name}") as w:
        for step in range(3):
            w.add_scalar("loss", [1, nan, -inf][step], step)
            w.add_scalar("new style", step, step, new_style=True)
            w.add_histogram("weights", torch.randn(100), step)
            w.add_image("image", torch.rand(3, 4, 5), step)
            w.add_audio("sound", torch.rand(50), step)
            w.add_text("note", f"é {step}", step)
            w.add_pr_curve("pr", torch.arange(8) % 2, torch.rand(8), step)
            w.add_mesh("mesh", torch.rand(1, 3, 3), torch.ones(1, 3, 3).int(), global_step=step)
        w.add_graph(torch.nn.Linear(2, 2), torch.ones(2))
        w.add_hparams({"rate": 0.1}, {"score": 3}, run_name="trial")
        w.add_custom_scalars({"a": {"b": ["Multiline", ["loss"]]}})
        w.add_embedding(torch.rand(4, 3))
with tf.summary.create_file_writer("logs/tf").as_default():
    for step in range(3):
        tf.summary.scalar("loss", step / 3, step, description="A *loss*")
        tf.summary.histogram("weights", np.random.rand(50), step)
        tf.summary.image("images", np.random.rand(step + 1, 4, 4, 3), step)
        tf.summary.audio("clips", np.random.rand(2, 20, 1).astype("f"), 8000, step)
        tf.summary.text("table", [["a", "b"], ["c", "d"]], step)
with tf.Graph().as_default(), tf.compat.v1.summary.FileWriter("logs/tf1") as w:
    w.add_run_metadata(RunMetadata(step_stats={"dev_stats": [{"device": "cpu"}]}), "step0")
"""
PLUGINS = {
    "scalars": ["scalars"],
    "tensors": ["custom_scalars", "histograms", "hparams", "mesh", "pr_curves", "text"],
    "blob_sequences": ["audio", "graph_tagged_run_metadata", "graphs", "images"],
}


@pytest.fixture
def provider(box):
    box.serve()
    return Provider(box.address)


def write(box, values, first_step=0, run="run", name="1"):
    path = box.logdir / run / f"events.out.tfevents.{name}"
    events.append(path, events.scalar_frames(values, first_step))
    return path


def test_every_kind_is_served_as_by_the_python_loader(box):
    box.run(EVERY_KIND)
    box.serve()
    ours, context = Provider(box.address), RequestContext()
    multiplexer = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(box.logdir))
    stock = data_provider.MultiplexerDataProvider(multiplexer.Reload(), str(box.logdir))

    def both(method, **arguments):
        theirs = getattr(stock, method)(context, experiment_id="", **arguments)
        return ours.call(method, **arguments), theirs

    def series_of(method, **arguments):
        flat = [
            {(run, tag): x for run in one for tag, x in one[run].items()}
            for one in both(method, **arguments)
        ]
        assert flat[0].keys() == flat[1].keys() != set(), arguments
        return [(flat[0][key], flat[1][key]) for key in flat[0]]

    mine, theirs = ({x.run_name: x.start_time for x in one} for one in both("list_runs"))
    assert mine == pytest.approx(theirs, abs=10)  # The earliest time, and that of the first event.
    assert set(ours.call("list_plugins")) == {x for names in PLUGINS.values() for x in names}
    for kind, plugin in ((x, name) for x, names in PLUGINS.items() for name in names):
        for mine, theirs in series_of(f"list_{kind}", plugin_name=plugin):
            for field in (
                "max_step",
                "max_wall_time",
                "max_length",
                "plugin_content",
                "description",
            ):
                assert getattr(mine, field, None) == getattr(theirs, field, None), (plugin, field)
        for series in series_of(f"read_{kind}", plugin_name=plugin, downsample=100):
            for mine, theirs in zip(*series, strict=True):
                assert (mine.step, mine.wall_time) == (theirs.step, theirs.wall_time)
                if kind == "blob_sequences":
                    blobs = [stock.read_blob(context, blob_key=x.blob_key) for x in theirs.values]
                    assert [ours.blob(x.blob_key) for x in mine.values] == blobs
                elif kind == "scalars":
                    np.testing.assert_array_equal(mine.value, theirs.value)
                elif plugin != "hparams":  # Its data is all in the plugin's content.
                    np.testing.assert_array_equal(
                        mine.numpy.astype(theirs.numpy.dtype), theirs.numpy
                    )

    board = Board.ours(box, "logs", "--path_prefix", "/board")
    listing = board.json("plugins_listing")
    tabs = "audio custom_scalars distributions graphs histograms hparams images mesh numerics"
    for tab in f"{tabs} pr_curves scalars text timeseries".split():
        assert listing[tab]["enabled"], tab
    assert wait_for(lambda: board.json("plugin/projector/runs"))
    assert b"Linear" in board.get("plugin/graphs/graph", run="torch")
    groups = board.json(
        "plugin/hparams/session_groups", request='{"sliceSize": 9, "allowedStatuses": [0, 1]}'
    )
    assert [x["hparams"] for x in groups["sessionGroups"]] == [{"rate": 0.1}] * 2
    assert len(board.json("plugin/audio/audio", run="tf", tag="clips", sample=1)) == 3


def test_a_resumed_run_is_served_as_by_the_rust_loader(box, provider):
    write(box, range(50))
    write(box, range(100, 110), first_step=20, name="2")
    write(box, [7], first_step=29, name="2")
    expected = [*((x, x) for x in range(20)), *((x, x + 80) for x in range(20, 29)), (29, 7)]
    Board.start(box, box.logdir, "true").expect_scalars("run", expected)
    assert list(provider.scalars("run").items()) == expected


def test_a_long_run_that_resumes_early_has_every_point_again(box, provider):
    write(box, range(50_000))
    assert len(provider.scalars("run")) > 700
    write(box, [-1] * 100, first_step=400, name="2")
    assert provider.scalars("run") == {x: x if x < 400 else -1 for x in range(500)}


def test_no_nan_or_spike_is_sampled_away_and_the_mean_holds(box, provider):
    random = np.random.default_rng(0)
    values = random.normal(2, 0.1, 100_000)
    nans, spikes = (np.arange(100) * 1000 + random.integers(500, size=100) for _ in range(2))
    values[spikes], values[nans] = 4, math.nan
    write(box, values)
    write(box, random.lognormal(0, 0.72, 100_000), run="skewed")
    points = provider.scalars("run")
    assert {0, 99_999, *nans, *spikes} <= points.keys() and 900 < len(points) <= 1000
    assert np.diff(list(points)).max() < 400
    assert np.mean(list(provider.scalars("skewed").values())) == pytest.approx(1.3, rel=0.1)
    assert list(provider.scalars("run", points=1)) == [99_999]
    assert len(provider.scalars("run", points=0)) == 100_000


def test_a_histogram_with_a_nan_is_kept(box, provider):
    frames = []
    for step in range(3000):
        event = events.Event(wall_time=1, step=step)
        high = math.nan if step == 1234 else 1
        event.summary.value.add(
            tag="w", histo={"max": high, "num": 1, "bucket_limit": [1], "bucket": [1]}
        )
        frames.append(events.frame(event.SerializeToString()))
    events.append(box.logdir / "events.out.tfevents.1", b"".join(frames))
    kept = provider.call("read_tensors", plugin_name="histograms", downsample=51)["."]["w"]
    assert len(kept) <= 51 and 1234 in [x.step for x in kept]


def test_each_request_sees_the_files_as_they_are(box, provider):
    assert provider.call("list_runs") == []
    for step in range(20):
        path = write(box, [step], step)
        assert provider.scalars("run")[step] == step
    torn = events.scalar_frames([20, 21], 20)
    events.append(path, torn[:-5])
    assert max(provider.scalars("run")) == 20
    events.append(path, torn[-5:])
    assert max(provider.scalars("run")) == 21
    path.write_bytes(events.scalar_frames([5]))
    assert provider.scalars("run") == {0: 5}
    path.unlink()
    assert provider.call("list_runs") == []


@pytest.mark.skipif(os.geteuid() != 0, reason="it drops a capability of root's")
def test_files_that_could_not_be_read_are_read_once_they_can(box):
    box.run("summaryd.SummaryWriter('logs/bad').add_scalar('loss', nan, 0)")
    locked = [write(box, range(5)), *box.logdir.glob("bad/*"), *box.logdir.glob("bad/.*journal*")]
    write(box, [5, 6], first_step=5, name="2")
    for path in locked:
        path.chmod(0)
    box.use_daemon()
    bound = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    daemon = Child(
        box, [*bound, SUMMARYD, "serve", "--logdir", box.logdir, "--listen", box.address]
    )
    assert "listening on" in daemon.read_line()
    provider = Provider(box.address)

    def seen():
        (run,) = (x for x in provider.ask(what="overview")["runs"] if x["name"] == "bad")
        listed = box.cli("alerts", "--address", box.address, expect=None).stdout
        return (
            list(provider.scalars("run")),
            run["checked"],
            len(run["incidents"]),
            "loss" in listed,
        )

    assert seen() == seen() == ([5, 6], False, 0, False)
    assert daemon.stderr.count("events.out.tfevents.1: Permission denied") == 1
    assert provider.ask(what="progress")["bytes_left"] == 0
    for path in locked:
        path.chmod(0o644)
    assert seen() == (list(range(7)), True, 1, True)


def test_filters_and_limits(box, provider):
    write(box, [1], run="a")
    write(box, [1], run="b")

    def runs(**names):
        return list(
            provider.call(
                "list_scalars", plugin_name="scalars", run_tag_filter=RunTagFilter(**names)
            )
        )

    assert (runs(), runs(runs=["b", "c"]), runs(runs=[]), runs(tags=["x"])) == (
        ["a", "b"],
        ["b"],
        [],
        [],
    )
    with pytest.raises(errors.InvalidArgumentError, match="4 MiB"):
        runs(runs=["x" * 5_000_000])
    with pytest.raises(errors.InvalidArgumentError, match="no plugin"):
        provider.call("list_scalars", plugin_name="")
    with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
        provider.channel.unary_unary("/no.Such/Call")(b"")
    for key in ("", "../a/events.out.tfevents.1", "1.2.3", "1.2.3.4.5.6"):
        with pytest.raises(errors.InvalidArgumentError, match="no blob key"):
            provider.blob(key)


def test_a_token_reads_only_what_it_may_blobs_and_the_tab_included(box):
    job, admin = box.token(), box.token("--admin", name="admin.json")
    reader = box.token("--read", "--prefix", "a", name="reader.json")
    box.serve("--tls")
    for run in ("a/1", "ab"):
        code = f"w = summaryd.SummaryWriter(run={run!r}); w.add_scalar('loss', nan, 1)"
        box.run(f"import numpy; {code}; w.add_image('i', numpy.ones((3, 2, 2)), 1)", env=job)
    everything, limited = Provider(box.address, admin), Provider(box.address, reader)
    images = everything.call("read_blob_sequences", plugin_name="images", downsample=9)
    keys = {run: tags["i"][0].values[2].blob_key for run, tags in images.items()}
    assert [x.run_name for x in limited.call("list_runs")] == ["a/1"] and not limited.scalars("ab")
    assert limited.blob(keys["a/1"]).startswith(b"\x89PNG") and everything.blob(keys["ab"])
    with pytest.raises(errors.NotFoundError):
        limited.blob(keys["ab"])

    assert [run["name"] for run in limited.ask(what="overview")["runs"]] == ["a/1"]
    hidden = box.alerts("logs/ab")[0]["id"]
    assert "may not" in limited.ask(what="incident", run="ab", id=hidden)["error"]
    assert "may not" in limited.ask(what="heat_map", folder="ab")["error"]
    assert limited.ask(what="heat_map", folder="a/../ab") == {
        "kinds": []
    } and "error" in limited.ask(what=3)
    with pytest.raises(errors.PermissionDeniedError, match="--read"):
        Provider(box.address, job).call("list_runs")
    trainer = box.trainer("run='a/2'", reader)
    trainer.log([0])
    wait_for(lambda: not trainer.do("w.flush(1)") and "may only read" in trainer.stderr)


def test_an_insecure_daemon_lets_nobody_read_but_its_user(box):
    box.serve("--insecure")
    write(box, [1])
    with pytest.raises(errors.PermissionDeniedError, match="socket"):
        Provider(box.address).call("list_runs")
    assert box.cli("alerts").stdout.startswith("No incidents")
