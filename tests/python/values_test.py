"""What the writer stores, against what PyTorch's own code makes of the same values."""

import decimal
import fractions
import math

import numpy as np
import pytest
import torch
from torch.utils.tensorboard import SummaryWriter as TorchWriter
from torch.utils.tensorboard import summary as torch_summary

from support import events
from support.events import pixels

FLOAT_MAX = float(np.finfo(np.float32).max)
DTYPES = "float64 float32 float16 bfloat16 int8 int16 int32 int64 uint8 bool".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def default_bins(tmp_path_factory):
    with TorchWriter(tmp_path_factory.mktemp("torch")) as peer:
        return peer.default_bins


def stored(writer, tag):
    assert writer.flush(30)
    return [value for _, value in events.values(writer.log_dir, tag)]


def assert_same_histogram(ours, values, bins):
    theirs = torch_summary.make_histogram(np.asarray(values, np.float64), bins)
    assert list(ours.bucket_limit) == pytest.approx(list(theirs.bucket_limit), rel=1e-12)
    assert list(ours.bucket) == list(theirs.bucket)
    assert (ours.min, ours.max, ours.num) == (theirs.min, theirs.max, theirs.num)
    assert ours.sum_squares == pytest.approx(theirs.sum_squares)
    # Terms that cancel leave a rounding error that scales with their size, not with the sum's.
    assert ours.sum == pytest.approx(theirs.sum, abs=1e-12 * math.sqrt(theirs.sum_squares))


def make_array(framework, exact, dtype):
    """`exact` in that framework and type, at awkward strides where the framework has strides."""
    if framework == "torch":
        padded = torch.tensor(exact).to(getattr(torch, dtype)).repeat_interleave(2, dim=-1)
        return padded.permute(2, 0, 1).contiguous().permute(1, 2, 0)[..., ::2]
    if framework == "tensorflow":
        import tensorflow as tf

        return tf.cast(tf.constant(exact), dtype)
    import jax  # It also teaches NumPy bfloat16.

    if framework == "jax":
        with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64():
            return jax.numpy.asarray(exact, dtype)
    return np.asfortranarray(exact[::-1].astype(dtype))[::-1]


@pytest.mark.parametrize("framework", ["numpy", "torch", "tensorflow", "jax"])
def test_takes_every_type_of_every_framework(writer, default_bins, framework):
    for dtype in DTYPES:
        # Each type holds these exactly.
        whole = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 100, (3, 20, 30))
        exact = whole / 64 if "float" in dtype else whole.astype(np.float64)
        array = make_array(framework, exact, dtype)
        writer.add_histogram(f"histogram/{dtype}", array, 1)
        writer.add_image(f"image/{dtype}", array, 1)
        writer.add_scalar(f"scalar/{dtype}", array[1, 2, 3], 1)

        assert_same_histogram(stored(writer, f"histogram/{dtype}")[0].histo, exact, default_bins)
        expected = (exact * (1 if dtype == "uint8" else 255)).clip(0, 255).astype(np.uint8)
        assert np.array_equal(
            pixels(stored(writer, f"image/{dtype}")[0].image), expected.transpose(1, 2, 0)
        )
        assert stored(writer, f"scalar/{dtype}")[0].simple_value == exact[1, 2, 3]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_buckets_match_pytorch_on_and_beside_every_edge(writer, default_bins, dtype):
    edges = np.array(default_bins[1:-1], dtype)
    values = np.concatenate(
        [edges, np.nextafter(edges, np.inf), np.nextafter(edges, -np.inf), [-0.0]], dtype=dtype
    )
    writer.add_histogram("h", values, 0)
    assert_same_histogram(stored(writer, "h")[0].histo, values, default_bins)


@pytest.mark.parametrize("bins", [7, "auto", [-9, -1, 0, 0.5, 9], np.linspace(-5, 5, 11)])
def test_takes_the_bins_of_numpy(writer, bins):
    values = np.random.default_rng(1).normal(size=1000)
    writer.add_histogram("h", values, 0, bins=bins)
    assert_same_histogram(stored(writer, "h")[0].histo, values, bins)


@pytest.mark.parametrize(
    ("shape", "dataformats"),
    [
        ((5, 7), "HW"),
        ((7, 5), "WH"),
        ((5, 7, 1), "HWC"),
        ((4, 5, 7), "CHW"),
        ((11, 3, 5, 7), "NCHW"),
        ((3, 5, 7, 1), "NHWC"),
    ],
)
def test_images_match_pytorch(writer, shape, dataformats):
    values = np.random.default_rng(2).uniform(-0.2, 1.2, shape)
    writer.add_images("i", values, 0, dataformats=dataformats)
    theirs = torch_summary.image("i", values, dataformats=dataformats).value[0].image
    assert np.array_equal(pixels(stored(writer, "i")[0].image), pixels(theirs))


def test_text_matches_pytorch(writer):
    writer.add_text("说明", "**é**", 0)
    ours = stored(writer, "说明/text_summary")[0]
    theirs = torch_summary.text("说明", "**é**").value[0]
    assert (ours.tensor, ours.metadata.plugin_data.plugin_name) == (theirs.tensor, "text")


def test_takes_unusual_arrays(writer, default_bins):
    plain = [1.0, 0.0, 3.0]
    packed = np.zeros(3, [("pad", "u1"), ("x", "f4")])
    packed["x"] = plain
    unusual = [
        plain,
        packed["x"],
        np.array(plain, ">f4"),
        np.array(plain, np.longdouble),
        np.array(plain, np.uint64),
        np.ma.masked_invalid([[*plain, math.nan]]),
        torch.nn.Parameter(torch.tensor(plain)) * 1,
        torch.tensor(plain).to_sparse(),
        torch.tensor(plain).to(torch.float8_e4m3fn),
        list(torch.tensor(plain, requires_grad=True)),
    ]
    for step, values in enumerate(unusual):
        writer.add_histogram("h", values, step)
    histograms = stored(writer, "h")
    assert len(histograms) == len(unusual)
    for value in histograms:
        assert_same_histogram(value.histo, plain, default_bins)


def test_takes_any_real_number_and_any_integer_step(writer):
    numbers = [
        2,
        True,
        np.float16(2),
        fractions.Fraction(5, 2),
        decimal.Decimal("2.5"),
        [2.5],
        torch.tensor([[2]]),
    ]
    steps = [-5, np.int64(1), 2.0, torch.tensor(3), np.array([4]), 2**53 + 1, 2**63 - 1]
    for number, step in zip(numbers, steps, strict=True):
        writer.add_scalar("loss", number, step, walltime=1234.5)
    assert writer.flush(30)
    expected = [(-5, 2), (1, 1), (2, 2), (3, 2.5), (4, 2.5), (2**53 + 1, 2.5), (2**63 - 1, 2)]
    assert events.scalars(writer.log_dir) == expected
    assert {e.wall_time for e in events.events(writer.log_dir) if e.summary.value} == {1234.5}


def test_huge_finite_values_stay_finite_and_raise_no_alert(writer, box):
    for step, value in enumerate([1e300, -(10**400), np.longdouble("1e400")]):
        writer.add_scalar("loss", value, step)
    writer.add_histogram("wide", np.array([-1e308, -1e30, 1, 1e30, 1e308, 1e308]), 0)
    writer.add_histogram("brain", torch.full((9,), 1e6, dtype=torch.bfloat16), 0)
    writer.add_histogram("equal", np.array([-1e308, 1e308]), 0, bins=4)
    writer.add_histogram("auto", np.array([-1e308, 0, 1e308]), 0, bins="fd")
    writer.add_image("image", np.full((1, 2, 2), 1e300), 0)

    assert [value.simple_value for value in stored(writer, "loss")] == [
        FLOAT_MAX,
        -FLOAT_MAX,
        FLOAT_MAX,
    ]
    for tag, count in [("wide", 6), ("brain", 9), ("equal", 2), ("auto", 3)]:
        histogram = stored(writer, tag)[0].histo
        assert sum(histogram.bucket) == histogram.num == count
        assert np.isfinite(
            np.float32([histogram.min, histogram.max, *histogram.bucket_limit])
        ).all()
    assert pixels(stored(writer, "image")[0].image).min() == 255
    assert box.alerts() == []


def test_non_finite_empty_and_constant_data_is_stored(writer, default_bins):
    writer.add_scalar("loss", math.nan, 0)
    writer.add_scalar("loss", -math.inf, 1)
    writer.add_scalar("masked", np.ma.masked, 0)
    writer.add_histogram("some", [1, math.nan, 2, math.inf, -math.inf], 0)
    writer.add_histogram("constant", np.full(10, 3.0), 0)
    for step, values in enumerate([[], np.full(5, math.nan), torch.zeros(0, 3)]):
        writer.add_histogram("none", values, step)
        writer.add_histogram("none", values, step, bins="auto")
    writer.add_image("image", np.array([[math.nan, math.inf, -math.inf, 0.5]]), 0, dataformats="HW")

    nan, negative = (value.simple_value for value in stored(writer, "loss"))
    assert math.isnan(stored(writer, "masked")[0].simple_value)
    assert math.isnan(nan) and negative == -math.inf
    assert_same_histogram(stored(writer, "some")[0].histo, [1, 2], default_bins)
    assert_same_histogram(stored(writer, "constant")[0].histo, [3] * 10, default_bins)
    assert [value.histo.ListFields() for value in stored(writer, "none")] == [[]] * 6
    assert pixels(stored(writer, "image")[0].image)[0, :, 0].tolist() == [0, 255, 0, 127]


def test_what_cannot_be_stored_is_counted_and_still_alerts(writer, box, capfd):
    writer.add_image("empty", np.zeros((3, 0, 4)), 0)
    writer.add_image("vast", np.broadcast_to(np.float32("nan"), (3, 5000, 5000)), 7)
    writer.close()
    stderr = capfd.readouterr().err
    assert '"empty" has no pixels' in stderr
    assert '"vast" is over the summary size limit of 64 MiB' in stderr
    assert "dropped 2 records" in stderr
    assert events.gaps(writer.log_dir) == [("refused", 1)] * 2
    assert [(alert["first"]["name"], alert["first"]["nan"]) for alert in box.alerts()] == [
        ("vast", 75_000_000)
    ]


def test_a_summary_at_the_size_limit_is_stored(writer):
    noise = np.random.default_rng(3).integers(0, 256, (4096, 4096, 4), np.uint8)
    writer.add_image("noise", noise, 0, dataformats="HWC")
    assert writer.flush(120)
    assert np.array_equal(pixels(stored(writer, "noise")[0].image), noise)


def test_a_tag_that_changes_kind_gets_a_longer_name(writer, capfd):
    writer.add_scalar("x", 1, 0)
    writer.add_histogram("x", [1, 2], 0)
    assert (len(stored(writer, "x")), stored(writer, "x/histogram")[0].histo.num) == (1, 2)
    assert "already holds another kind" in capfd.readouterr().err


def test_warns_once_when_a_tag_repeats_with_no_step(writer, capfd):
    writer.add_scalar("once", 1)
    for _ in range(3):
        writer.add_scalar("loss", 1)
    assert writer.flush(30)
    assert events.steps(writer.log_dir) == [0, 0, 0]
    (warning,) = capfd.readouterr().err.splitlines()
    assert '"loss" is logged again with no step' in warning
