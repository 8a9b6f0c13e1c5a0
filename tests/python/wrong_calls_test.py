import inspect
import math

import numpy as np
import pytest
import torch
from torch.utils.tensorboard import SummaryWriter as TorchWriter

import summaryd
from support import events

# NumPy 1.23 makes an array of objects from a ragged list. Later releases refuse it.
RAGGED = (TypeError, "object") if np.__version__ < "1.24" else (ValueError, "inhomogeneous")


@pytest.mark.parametrize(
    ("method", "value", "options", "error", "cause"),
    [
        ("add_scalar", "1.5", {}, TypeError, "str"),
        ("add_scalar", None, {}, TypeError, "NoneType"),
        ("add_scalar", 1j, {}, TypeError, "complex"),
        ("add_scalar", {"a": 1}, {}, TypeError, "dict"),
        ("add_scalar", torch.zeros(2), {}, ValueError, r"shape \(2,\)"),
        ("add_scalar", [], {}, ValueError, r"shape \(0,\)"),
        ("add_scalar", torch.zeros(1, device="meta"), {}, TypeError, "meta"),
        ("add_scalar", 1, {"global_step": 2**63}, ValueError, "64-bit"),
        ("add_scalar", 1, {"global_step": math.nan}, ValueError, "64-bit"),
        ("add_scalar", 1, {"global_step": "3"}, TypeError, "str"),
        ("add_scalar", 1, {"walltime": math.nan}, ValueError, "wall time"),
        ("add_histogram", ["a"], {}, TypeError, "holds text"),
        ("add_histogram", b"ab", {}, TypeError, "bytes"),
        ("add_histogram", [[1], [1, 2]], {}, *RAGGED),
        ("add_histogram", torch.zeros(2, dtype=torch.cfloat), {}, TypeError, "complex64"),
        ("add_histogram", [1], {"bins": 0}, ValueError, "bins"),
        ("add_histogram", [1], {"bins": [2, 1]}, ValueError, "ascending"),
        ("add_histogram", [1], {"bins": "nonsense"}, ValueError, "nonsense"),
        ("add_histogram", [1], {"max_bins": -1}, ValueError, "max_bins"),
        ("add_image", np.zeros((8, 8)), {}, ValueError, r"shape is \[8, 8\]"),
        ("add_image", np.zeros((8, 8, 3)), {}, ValueError, "8 channels"),
        ("add_image", np.zeros((3, 8, 8)), {"dataformats": "HHW"}, ValueError, "HHW"),
        ("add_image", np.zeros((3, 8, 8)), {"dataformats": 3}, TypeError, "dataformats"),
        ("add_images", np.zeros((3, 8, 8)), {}, ValueError, "NCHW names 4"),
        ("add_text", 5, {}, TypeError, "int"),
        ("add_audio", np.zeros((2, 8)), {}, ValueError, r"one channel, not shape \(2, 8\)"),
        ("add_audio", np.zeros(8), {"sample_rate": 0}, ValueError, "sample_rate"),
        ("add_video", np.zeros((4, 3, 8, 8)), {}, ValueError, r"\(N, T, C, H, W\)"),
        ("add_video", np.zeros((1, 4, 3, 8, 8)), {"fps": 0}, ValueError, "fps"),
        ("add_figure", "plot.png", {}, TypeError, "Matplotlib"),
        ("add_mesh", np.zeros((1, 4, 3)), {"colors": np.zeros((4, 3))}, ValueError, r"\[4, 3\]"),
        ("add_pr_curve", [0, 1], {"predictions": [0.5]}, ValueError, "1 predictions, 2 labels"),
        (
            "add_pr_curve",
            [0, 1],
            {"predictions": [0, 1], "weights": [1] * 3},
            ValueError,
            "weights",
        ),
        ("add_image_with_boxes", np.zeros((3, 8, 8)), {"box_tensor": [1, 2]}, ValueError, "boxes"),
        ("add_tensor", ["a"], {}, TypeError, "holds text"),
        ("add_scalars", {"/../../up": 1}, {}, ValueError, "leave the logdir"),
    ],
)
def test_a_wrong_call_names_the_tag_and_the_cause(writer, method, value, options, error, cause):
    with pytest.raises(error, match=f'tag "my/tag".*{cause}'):
        getattr(writer, method)("my/tag", value, **options)
    writer.add_scalar("loss", 1, 0)
    assert writer.flush(30)
    assert [
        value.tag for event in events.events(writer.log_dir) for value in event.summary.value
    ] == ["loss"]


@pytest.mark.parametrize(
    ("tag", "error", "cause"),
    [
        (5, TypeError, "5 is not a str"),
        (None, TypeError, "None is not a str"),
        ("", ValueError, "empty"),
        ("bad\udcff", ValueError, "bad.* not UTF-8"),
        ("x" * 1025, ValueError, "tag length limit of 1024"),
        ("summaryd/alerts", ValueError, "reserved"),
    ],
)
def test_a_wrong_tag_says_why(writer, tag, error, cause):
    with pytest.raises(error, match=cause):
        writer.add_scalar(tag, 1, 0)
    with pytest.raises(error, match=cause):
        writer.add_histogram(tag, [1], 0)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"run": "../up"}, ValueError, "leave the logdir"),
        ({"run": "/abs"}, ValueError, "leave the logdir"),
        ({"run": "a/" * 600}, ValueError, "run name length limit of 1024"),
        ({"address": "http://localhost:7006"}, ValueError, "HOST:PORT"),
        ({"address": "localhost"}, ValueError, "HOST:PORT"),
        ({"rank": -1}, ValueError, "rank"),
        ({"rank": "1"}, TypeError, "rank"),
        ({"log_dir": 5}, TypeError, "log_dir"),
        ({"log_dir": "s3://bucket/run"}, ValueError, "not a path on this machine"),
        ({"filename_suffix": "/../x"}, ValueError, "filename_suffix"),
    ],
)
def test_a_wrong_option_says_why(options, error, cause):
    with pytest.raises(error, match=cause):
        summaryd.SummaryWriter(**options)


def test_add_scalar_binds_its_arguments_as_pytorchs_does(writer):
    assert list(inspect.signature(writer.add_scalar).parameters.values()) == [
        parameter.replace(annotation=parameter.empty)
        for parameter in list(inspect.signature(TorchWriter.add_scalar).parameters.values())[1:]
    ]
    writer.add_scalar(global_step=3, scalar_value=2, tag="loss", double_precision=True)
    for arguments, keywords in [
        (["x"], {}),
        (["x", 1], {"tag": "y"}),
        (["x", 1], {"step": 1}),
        (["x"] * 7, {}),
    ]:
        with pytest.raises(TypeError, match="add_scalar"):
            writer.add_scalar(*arguments, **keywords)
    with pytest.raises(TypeError, match="__init__"):
        summaryd.SummaryWriter.__new__(summaryd.SummaryWriter).add_scalar("x", 1)
    assert writer.flush(30)
    assert events.scalars(writer.log_dir) == [(3, 2)]
