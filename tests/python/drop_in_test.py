"""The same calls on PyTorch's writer and on ours, as TensorBoard and tbparse read them."""

import inspect
import io
import math
import wave

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image, ImageSequence
from tbparse import SummaryReader
from torch.utils.tensorboard import SummaryWriter as TorchWriter
from torch.utils.tensorboard import _utils as torch_utils
from torch.utils.tensorboard import summary as torch_summary

import summaryd
from support import events
from support.board import LOADERS, Board
from support.sandbox import Sandbox
from support.waiting import wait_for


def figure(slope):
    drawn = Figure(figsize=(2, 1.5))
    drawn.subplots().plot([0, slope])
    return drawn


def log_everything(w):
    torch.manual_seed(0)
    for step in range(3):
        at = {"global_step": step, "walltime": 1e9 + step}
        w.add_scalar("my loss (val)/损失", torch.rand(()), **at)
        w.add_scalar("new", np.int64(step), new_style=True, **at)
        w.add_scalars("pair/x", {"a": step, "b/c": torch.rand(1)}, **at)
        w.add_histogram("default", torch.randn(500), **at)
        w.add_histogram("binned", torch.randn(500), bins="auto", max_bins=5, **at)
        w.add_histogram_raw("raw", -1, 4, 6, 3, 9, [0, 2, 4], [1, 2.5, -2], **at)
        w.add_image("image", torch.rand(3, 9, 7), **at)
        w.add_images("images", torch.rand(9, 1, 4, 5), **at)
        boxes = torch.tensor([[2, 3, 40, 30.5], [10, 20, 60, 45]])
        w.add_image_with_boxes(
            "boxes", torch.rand(3, 48, 64), boxes, labels=["cat", "dog"], rescale=1 + step / 2, **at
        )
        w.add_figure("figure", figure(step) if step else [figure(1), figure(2)], **at)
        w.add_audio("audio", torch.randn(1, 300) / 2, sample_rate=8000, **at)
        w.add_text("text", f"**{step}**", **at)
        w.add_tensor("tensor", torch.rand(2, 3), **at)
        labels, predictions = torch.rand(400) > 0.5, torch.rand(400).round(decimals=1)
        w.add_pr_curve(
            "pr", labels, predictions, num_thresholds=11, weights=np.linspace(1, 2, 400), **at
        )
        w.add_pr_curve("pr_default", labels, predictions, **at)
        w.add_pr_curve_raw(
            "pr_raw", [7, 3], [5, 1], [0, 4], [0, 4], [0.6, 0.75], [1, 0.4], num_thresholds=2, **at
        )
        colors, faces = torch.randint(256, (1, 4, 3)), torch.tensor([[[0, 1, 2], [1, 2, 3]]])
        w.add_mesh("mesh", torch.rand(1, 4, 3), colors, faces, {"camera": {"fov": 75}}, **at)
        w.file_writer.add_summary(torch_summary.scalar("ready/made", step), **at)
        w.file_writer.add_summary(
            torch_summary.image("ready/image", torch.rand(3, 4, 4), dataformats="CHW"), **at
        )
    w.add_custom_scalars(
        {
            "A": {"lines": ["Multiline", ["new", "pair/.*"]], "band": ["Margin", ["a", "b", "c"]]},
            "B": {},
        }
    )
    hparams = {
        "lr": 0.1,
        "layers": 3,
        "bias": True,
        "optimizer": "adam",
        "seed": None,
        "wd": torch.tensor([0.5]),
    }
    w.add_hparams(
        hparams, {"hparam/acc": 0.5}, {"optimizer": ["adam", "sgd"], "layers": [3, 4]}, "trial", 2
    )
    w.add_graph(torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.ReLU()), torch.ones(1, 3))
    w.add_embedding(
        torch.rand(5, 3), [[n, "x"] for n in range(5)], torch.rand(5, 1, 4, 4), 7, "e/1", ["n", "s"]
    )
    w.add_embedding(torch.rand(2, 2), ["é", "b"])


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """A sandbox, whose folders torch/run and ours/run have had the same calls."""
    box = Sandbox(tmp_path_factory.mktemp("both"))
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("SUMMARYD_ADDRESS", raising=False)
        patch.setenv("SUMMARYD_SPOOL", str(box.spool))
        for name, make in (("torch", TorchWriter), ("ours", summaryd.SummaryWriter)):
            with make(str(box.path / name / "run")) as w:
                log_everything(w)
    yield box
    box.close()


def pixels(file):
    return np.asarray(Image.open(io.BytesIO(file))).tolist()


def all_that_is_served(board):
    served = {"runs": sorted(board.json("runs"))}

    def series(plugin, route):
        served[plugin] = listed = board.json(f"plugin/{plugin}/tags")
        for run, tags in dict(listed).items():
            for tag in tags:
                served[plugin, run, tag] = points = board.json(
                    f"plugin/{plugin}/{route}", run=run, tag=tag, sample=0
                )
                yield from ((run, tag, point) for point in points)

    for _, tag, point in series("scalars", "scalars"):
        point[0] *= tag != "hparam/acc"
    for _, _, point in series("images", "images"):
        point["query"] = pixels(board.fetch("plugin/images/individualImage?" + point["query"]))
    for _, _, point in series("audio", "audio"):
        point["query"] = board.fetch("plugin/audio/individualAudio?" + point["query"])
    for run, tag, point in series("mesh", "meshes"):
        kind = ["", "VERTEX", "FACE", "COLOR"][point["content_type"]]
        point["data"] = board.get(
            "plugin/mesh/data", run=run, tag=tag, sample=0, content_type=kind, step=point["step"]
        )
        # The Rust loader gives a step's parts in the order of a hash map.
        served["mesh", run, tag] = sorted(
            served["mesh", run, tag], key=lambda part: (part["step"], part["content_type"])
        )
    assert [
        *series("histograms", "histograms"),
        *series("text", "text"),
        *series("pr_curves", "pr_curves"),
    ]
    served["layout"] = board.json("plugin/custom_scalars/layout")
    served["graphs"] = board.json("plugin/graphs/info")
    served["graph"] = board.get("plugin/graphs/graph", run="run", conceptual="false")
    served["experiment"] = board.json("plugin/hparams/experiment", request="{}")
    groups = board.json(
        "plugin/hparams/session_groups", request='{"sliceSize": 9, "allowedStatuses": [0, 1]}'
    )
    served["sessions"] = [
        (g["hparams"], [m["value"] for m in g["metricValues"]]) for g in groups["sessionGroups"]
    ]
    info = served["projector"] = board.json("plugin/projector/info", run="run")
    for embedding in info["embeddings"]:
        name = embedding["tensorName"]
        routes = ("tensor", "metadata")
        served[name] = [
            board.get(f"plugin/projector/{route}", run="run", name=name) for route in routes
        ]
    served["sprite"] = pixels(
        board.get("plugin/projector/sprite_image", run="run", name="e/1:00007")
    )
    return served


@pytest.mark.parametrize("load_fast", LOADERS)
def test_tensorboard_serves_the_same(logs, load_fast):
    served = []
    for name in ("torch", "ours"):
        board = Board.start(logs, logs.path / name, load_fast)
        wait_for(
            lambda b=board: b.json("plugin/graphs/info") and b.scalars("run/trial", "hparam/acc")
        )
        wait_for(
            lambda b=board: all(
                len(b.scalars(f"run/pair_x_{k}", "pair/x")) == 3 for k in ("a", "b/c")
            )
        )
        wait_for(lambda b=board: b.json("plugin/projector/runs"))
        served.append(all_that_is_served(board))
    theirs, ours = served
    assert ours.keys() == theirs.keys() and len(ours) > 30
    for key, expected in theirs.items():
        assert expected, key
        assert ours[key] == expected, key


@pytest.mark.parametrize(
    "kind", ["scalars", "tensors", "histograms", "images", "audio", "hparams", "text"]
)
@pytest.mark.parametrize("pivot", [False, True])
def test_tbparse_reads_the_same(logs, kind, pivot):
    theirs, ours = (
        getattr(SummaryReader(str(logs.path / name), pivot=pivot, extra_columns={"dir_name"}), kind)
        for name in ("torch", "ours")
    )
    assert len(theirs) > 0
    pd.testing.assert_frame_equal(ours, theirs)


def test_every_method_takes_pytorchs_arguments():
    def arguments(method):
        return [(p.name, p.default) for p in inspect.signature(method).parameters.values()]

    names = [name for name in vars(TorchWriter) if not name.startswith("_")]
    assert len(names) > 20
    for name in ["__init__", *names]:
        theirs, ours = (
            arguments(getattr(kind, name)) for kind in (TorchWriter, summaryd.SummaryWriter)
        )
        assert ours[: len(theirs)] == theirs, name
        assert all(default is not inspect.Parameter.empty for _, default in ours[len(theirs) :])


def summaries(folder):
    return [event.summary for event in events.events(folder) if event.summary.value]


@pytest.mark.parametrize(
    "method", ["add_custom_scalars_multilinechart", "add_custom_scalars_marginchart"]
)
def test_a_single_chart_is_pytorchs(box, writer, method):
    with TorchWriter(box.path / "torch") as peer:
        for w in (peer, writer):
            getattr(w, method)(["a", "b", "c"], title="T")
    assert writer.flush(30) and summaries(writer.log_dir) == summaries(box.path / "torch")


def test_an_onnx_graph_is_pytorchs(box, writer):
    from tensorboard.compat.proto.graph_pb2 import GraphDef

    x, y = (onnx.helper.make_tensor_value_info(name, 1, [2]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y"])], "g", [x], [y])
    onnx.save(onnx.helper.make_model(graph), box.path / "model.onnx")
    with TorchWriter(box.path / "torch") as peer:
        for w in (peer, writer):
            w.add_onnx_graph(str(box.path / "model.onnx"))
    assert writer.flush(30)
    ours, theirs = (
        [GraphDef.FromString(e.graph_def) for e in events.events(box.path / name) if e.graph_def]
        for name in ("run", "torch")
    )
    assert ours == theirs and len(ours) == 1


@pytest.mark.parametrize("count", [1, 2, 3, 5, 8])
def test_a_video_has_pytorchs_grid(writer, count):
    video = (torch.rand(count, 4, 3, 6, 5, generator=torch.manual_seed(0)) > 0.5).float()
    writer.add_video("v", video, 0, fps=5)
    assert writer.flush(30)
    ((_, value),) = events.values(writer.log_dir, "v")
    gif = Image.open(io.BytesIO(value.image.encoded_image_string))
    frames = [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]
    np.testing.assert_array_equal(frames, torch_utils._prepare_video(video.numpy()) * 255)
    assert (gif.info["duration"], value.image.height) == (200, frames[0].shape[0])


@pytest.mark.parametrize(
    "dtype", ["float16", "bfloat16", "float64", "int64", "uint8", "bool", "complex64"]
)
def test_a_tensor_comes_back_as_it_was(writer, dtype):
    import tensorflow as tf
    from tensorflow.core.framework.tensor_pb2 import TensorProto

    tensor = torch.arange(6).reshape(2, 3).T.to(getattr(torch, dtype))
    writer.add_tensor("t", tensor, 0)
    assert writer.flush(30)
    ((_, value),) = events.values(writer.log_dir, "t")
    array = tf.make_ndarray(TensorProto.FromString(value.tensor.SerializeToString()))
    assert (array.dtype.name, array.tolist()) == (dtype, tensor.tolist())


@pytest.mark.parametrize("load_fast", LOADERS)
def test_what_pytorch_gets_wrong_is_right(box, writer, load_fast):
    writer.add_scalar("bfloat16", torch.tensor(1e6, dtype=torch.bfloat16), 0)
    writer.add_scalar("double", 0.5, 0, new_style=True, double_precision=True)
    writer.add_histogram("huge", torch.tensor([1e28, 2e28, -1e28]), 0)
    writer.add_histogram_raw("raw", -math.inf, math.nan, 3, 0, 0, [0, math.inf], [1, 2], 0)
    writer.add_audio("sound", [math.nan, 1.0], 0)
    writer.add_hparams({"lr": torch.tensor(0.5), "n": np.int64(2)}, {"acc": 1}, run_name=".")
    assert writer.flush(30)
    board = Board.start(box, box.path / "run", load_fast)
    board.expect_scalars(".", [(0, 1)], "acc")
    assert (board.scalars(".", "bfloat16"), board.scalars(".", "double")) == (
        [(0, 999424)],
        [(0, 0.5)],
    )
    for tag in ("huge", "raw"):
        ((_, _, buckets),) = board.json("plugin/histograms/histograms", run=".", tag=tag)
        assert np.isfinite(buckets).all() and sum(count for *_, count in buckets) == 3
    ((_, sound),) = events.values(writer.log_dir, "sound")
    with wave.open(io.BytesIO(sound.audio.encoded_audio_string)) as file:
        assert file.readframes(9) == b"\0\0\xff\x7f"
    (alert,) = box.alerts()
    assert [tensor["name"] for tensor in (alert["first"], *alert["followed"])] == ["raw", "sound"]


def test_a_dict_goes_into_the_run_itself_or_not_at_all(writer):
    writer.add_scalar_dict({"a": 1, "b": torch.tensor(2.0), "c": np.float16(3)}, 5)
    for wrong in ({"a": 1, "b": "x"}, {"a": 1, "": 2}, {"a": 1, 2: 2}, [1]):
        with pytest.raises((TypeError, ValueError)):
            writer.add_scalar_dict(wrong, 6)
    assert writer.flush(30)
    assert [events.scalars(writer.log_dir, tag) for tag in "abc"] == [[(5, 1)], [(5, 2)], [(5, 3)]]


def test_a_second_writer_keeps_the_firsts_embeddings_and_labels_keep_their_lines(box, writer):
    writer.add_embedding(np.eye(2), ["a\tb", "c\nd"], np.full((2, 3, 2, 2), 7, np.uint8), tag="..")
    with summaryd.SummaryWriter(writer.log_dir) as later:
        for _ in range(2):
            later.add_embedding(np.eye(2), tag='"x"')
    folder = box.path / "run/00000/%2e%2e"
    assert (folder / "metadata.tsv").read_text() == "a b\nc d\n"
    assert np.asarray(Image.open(folder / "sprite.png")).max() == 7
    assert (box.path / "run/projector_config.pbtxt").read_text().count("embeddings {") == 2


def test_embeddings_keep_apart_by_rank_and_by_any_step_after_a_chdir(box, writer, monkeypatch):
    monkeypatch.chdir(box.path)
    with summaryd.SummaryWriter("ranked", rank=1) as ranked:
        monkeypatch.chdir(box.path / "run")
        for step in (0.5, 0.75, "final"):
            ranked.add_embedding(np.eye(2), np.array([0.1, 0.2], "f4"), global_step=step)
    folder = box.path / "ranked/rank_1"
    assert {path.parts[-3] for path in folder.glob("*/*/tensors.tsv")} == {
        "000.5",
        "00.75",
        "final",
    }
    assert (folder / "final/default/metadata.tsv").read_text() == "0.1\n0.2\n"


def test_the_histogram_arguments_that_pytorch_takes(box, writer):
    writer.add_histogram("open ends", [-7, 1, 9], 0, bins=[-math.inf, 0, 5, math.inf])
    writer.add_histogram("count", [0, 1, 2], 0, bins=torch.tensor(3))
    writer.add_histogram_raw("empty", math.inf, -math.inf, 0, None, None, [1, 2], [0, 0], 0)
    writer.default_bins = [0, 4, 8, 12]
    writer.add_histogram("own default", [1, 5, 9], 0)
    assert writer.flush(30)
    stored = {one.value[0].tag: one.value[0].histo for one in summaries(writer.log_dir)}
    for tag in ("open ends", "count", "own default"):
        assert list(stored[tag].bucket) == [0, 1, 1, 1], tag
    assert list(stored["own default"].bucket_limit) == [0, 4, 8, 12]
    assert stored["empty"].num == 0 and box.alerts() == []


def test_more_lines_than_the_soft_limit_has_descriptors(box):
    box.run("""
        from resource import RLIMIT_NOFILE, getrlimit, setrlimit
        setrlimit(RLIMIT_NOFILE, (128, getrlimit(RLIMIT_NOFILE)[1]))
        w = summaryd.SummaryWriter("run")
        w.add_scalars("accuracy", {str(i): i for i in range(150)}, 0)
        open("checkpoint", "w").close()
    """)
    box.wait_until_delivered()
    assert [len(summaries(box.path / f"run/accuracy_{i}")) for i in range(150)] == [1] * 150
