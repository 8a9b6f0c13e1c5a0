"""From the arguments of the rarer `add_*` methods to the plain forms that C++ takes."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from summaryd import _native
from summaryd._writer import arrays

# The most that TensorBoard's dashboard takes.
_MAX_THRESHOLDS = 127
# TensorFlow's numbers for NumPy's types.
_DTYPES = {
    **{"float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int16": 5, "int8": 6, "complex64": 8},
    **{"int64": 9, "bool": 10, "bfloat16": 14, "uint16": 17, "complex128": 18, "float16": 19},
    **{"uint32": 22, "uint64": 23},
}

Value = float | str


def thresholds(tag: str, count: Any) -> int:
    return min(arrays.to_count(tag, count, "num_thresholds"), _MAX_THRESHOLDS)


def raw_histogram(
    tag: str, totals: Mapping[str, Any], limits: Any, counts: Any
) -> tuple[_native.Stats, list[float], list[float]]:
    limits, counts = (arrays.to_floats(tag, x).tolist() for x in (limits, counts))
    if len(limits) != len(counts):
        raise ValueError(
            f'tag "{tag}": there are {len(limits)} bucket_limits, {len(counts)} bucket_counts'
        )
    given = {k: arrays.to_scalar(tag, 0 if x is None else x, k) for k, x in totals.items()}
    return _native.Stats(size=given.pop("num"), **given), limits, counts


def pr_weights(tag: str, weights: Any, predictions: Any) -> Any:
    shape = arrays.to_array(tag, predictions)[0].shape
    given = 1.0 if weights is None else weights
    own_shape = arrays.to_array(tag, given)[0].shape
    try:
        return np.broadcast_to(arrays.to_floats(tag, given).reshape(own_shape), shape)
    except ValueError:
        raise ValueError(f'tag "{tag}": weights of shape {own_shape} do not fit {shape}') from None


def pr_rows(tag: str, *rows: Any) -> list[float]:
    floats = [arrays.to_floats(tag, row) for row in rows]
    if len({len(row) for row in floats}) > 1:
        raise ValueError(f'tag "{tag}": the six arrays must have one length')
    return np.concatenate(floats).tolist()  # type: ignore[no-any-return]


def mono(tag: str, sound: Any, sample_rate: Any) -> int:
    """Checks a sound, and gives its rate."""
    shape = arrays.to_array(tag, sound)[0].shape
    if sum(size > 1 for size in shape) > 1:
        raise ValueError(f'tag "{tag}": a sound must have one channel, not shape {shape}')
    rate = arrays.to_scalar(tag, sample_rate, "sample_rate")
    if not 1 <= rate < 2**31:
        raise ValueError(f'tag "{tag}": sample_rate must be positive, not {sample_rate}')
    return round(rate)


def tensor(tag: str, values: Any) -> tuple[int, tuple[int, ...], bytes, list[bytes], _native.Stats]:
    """Returns the type, the shape, the bytes, an empty list of strings, and the stats."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(values, torch.Tensor) and values.is_complex():
        values = values.numpy(force=True)
    if isinstance(values, np.ndarray) and values.dtype.name in ("complex64", "complex128"):
        array, name = values, values.dtype.name
        values = np.stack([values.real, values.imag])
    else:
        array, is_bfloat16 = arrays.to_array(tag, values)
        name = "bfloat16" if is_bfloat16 else array.dtype.name
    return _DTYPES[name], array.shape, array.tobytes(), [], _native.stats(tag, values)


def hparams(
    given: Mapping[str, Any], domains: Mapping[str, Sequence[Any]] | None
) -> list[tuple[str, Value, list[Value] | None]]:
    domains = domains or {}
    if not isinstance(given, Mapping) or not isinstance(domains, Mapping):
        raise TypeError("hparam_dict and hparam_domain_discrete must be dicts")
    values = {name: _hparam(name, value) for name, value in given.items() if value is not None}
    choices: dict[str, list[Value]] = {}
    for name, domain in domains.items():
        if name not in given or not isinstance(domain, (list, tuple)):
            raise TypeError(
                f"hparam_domain_discrete[{name!r}] must be a list, for a key of hparam_dict"
            )
        choices[name] = [_hparam(name, choice) for choice in domain if choice is not None]
        if name in values and any(type(c) is not type(values[name]) for c in choices[name]):
            raise TypeError(f"hparam_domain_discrete[{name!r}] must have the type of its hparam")
    return [(name, value, choices.get(name)) for name, value in values.items()]


def _hparam(name: str, value: Any) -> Value:
    if not isinstance(name, str):
        raise TypeError(f"the name of an hparam must be a str, not {name!r}")
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if not isinstance(value, numbers.Real) and not hasattr(value, "shape"):
        kind = type(value).__name__
        raise ValueError(f'hparam "{name}" must be a number, a str or a tensor, not a {kind}')
    return arrays.to_scalar(name, value, "hparam")


def layout(given: Mapping[str, Mapping[str, Sequence[Any]]]) -> list[tuple[str, list[Any]]]:
    try:
        categories = [
            (title, [_chart(*chart) for chart in charts.items()]) for title, charts in given.items()
        ]
        names = [title for title, _ in categories]
        names += [
            text for _, charts in categories for title, _, tags in charts for text in (title, *tags)
        ]
        if all(isinstance(name, str) for name in names):
            return categories
    except (AttributeError, TypeError, IndexError):
        pass
    raise TypeError('the layout must be {category: {title: ["Multiline" or "Margin", [tags]]}}')


def _chart(title: str, chart: Sequence[Any]) -> tuple[str, bool, list[str]]:
    is_margin, tags = (
        chart[0] == "Margin",
        [chart[1]] if isinstance(chart[1], str) else list(chart[1]),
    )
    if is_margin and len(tags) != 3:
        raise ValueError(f'the margin chart "{title}" needs 3 tags: value, lower and upper')
    return title, is_margin, tags
