"""Histograms and images of any data, against PyTorch's own encoders."""

import io
import itertools

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from torch.utils.tensorboard import summary as torch_summary

from support import events

MANY = settings(
    max_examples=150,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
TYPES = st.sampled_from(["float64", "float32", "float16", "int64", "int16", "uint8", "bool"])


def last_value(writer):
    assert writer.flush(30)
    *_, event = (event for event in events.events(writer.log_dir) if event.summary.value)
    return event.summary.value[0]


@st.composite
def tensors(draw, shape, limit):
    dtype = np.dtype(draw(TYPES))
    limit = {"float16": min(limit, 2**15), "int16": min(limit, 2**14), "uint8": 255}.get(
        dtype.name, limit
    )
    bounds = (
        {} if dtype.kind == "b" else {"min_value": -limit * (dtype.kind != "u"), "max_value": limit}
    )
    array = draw(arrays.arrays(dtype, shape, elements=bounds))
    return torch.from_numpy(np.asfortranarray(array)) if draw(st.booleans()) else array


@MANY
@given(
    values=tensors(arrays.array_shapes(max_side=12), 2**60),
    bins=st.just("tensorflow")
    | st.integers(1, 70)
    | st.sampled_from(["sturges", "sqrt", [-(2.0**61), -1, 0, 0.5, 2.0**61]]),
    max_bins=st.none() | st.integers(1, 40),
)
def test_a_histogram_has_pytorchs_buckets(writer, values, bins, max_bins):
    writer.add_histogram("h", values, 0, bins, max_bins=max_bins)
    ours = last_value(writer).histo
    size = np.asarray(values).size
    assert sum(ours.bucket) == ours.num == size
    try:
        edges = writer.default_bins if bins == "tensorflow" else bins
        theirs = torch_summary.histogram("h", values, edges, max_bins).value[0].histo
    except ValueError as error:
        assert "Too many bins" in str(error)
        return
    assert list(ours.bucket) == list(theirs.bucket)
    assert list(ours.bucket_limit) == pytest.approx(
        list(theirs.bucket_limit), rel=1e-12, abs=1e-300
    )
    assert (ours.min, ours.max) == (theirs.min, theirs.max)
    assert ours.sum_squares == pytest.approx(theirs.sum_squares)


@st.composite
def images(draw):
    letters = draw(
        st.sampled_from([p for f in ("HW", "CHW", "NCHW") for p in itertools.permutations(f)])
    )
    sizes = {"N": st.integers(1, 11), "H": st.integers(1, 20), "W": st.integers(1, 70)}
    sizes["C"] = st.sampled_from([1, 3] if "N" in letters else [1, 2, 3, 4])
    return draw(tensors(tuple(draw(sizes[letter]) for letter in letters), 2)), "".join(letters)


@MANY
@given(images())
def test_an_image_has_pytorchs_pixels(writer, image):
    values, dataformats = image
    writer.add_image("i", values, 0, dataformats=dataformats)
    ours = last_value(writer).image
    theirs = torch_summary.image("i", values, dataformats=dataformats).value[0].image
    assert (ours.height, ours.width, ours.colorspace) == (
        theirs.height,
        theirs.width,
        theirs.colorspace,
    )
    np.testing.assert_array_equal(
        *(Image.open(io.BytesIO(i.encoded_image_string)) for i in (ours, theirs))
    )


@pytest.mark.parametrize("kind", ["noise", "ramp", "photo"])
@pytest.mark.parametrize("dataformats", ["HWC", "CHW"])
def test_a_large_image_survives_each_png_filter(writer, kind, dataformats):
    from sklearn.datasets import load_sample_image

    pixels = {
        "noise": np.random.default_rng(0).integers(0, 256, (700, 333, 3), np.uint8),
        "ramp": np.indices((300, 500, 3)).sum(0).astype(np.uint8),
        "photo": load_sample_image("flower.jpg"),
    }[kind]
    given = pixels if dataformats == "HWC" else pixels.transpose(2, 0, 1).copy()
    writer.add_image("i", given, 0, dataformats=dataformats)
    stored = Image.open(io.BytesIO(last_value(writer).image.encoded_image_string))
    np.testing.assert_array_equal(stored, pixels)
