"""The `file_writer` of a SummaryWriter, through which libraries log summaries that they built."""

from __future__ import annotations

from typing import Any

from summaryd import _native
from summaryd._process.import_lock import importing
from summaryd._writer import plugins

_NO_STATS = _native.Stats()
_DT_FLOAT, _DT_STRING = 1, 7
_TENSOR_CLASS = 2


class FileWriter:
    """Takes TensorBoard's `Summary` messages, as `torch.utils.tensorboard.summary` makes them."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer
        self._metadata: dict[str, Any] = {}  # TensorFlow 1 gives it with a tag's first value only.
        self.get_logdir, self.flush, self.close = writer.get_logdir, writer.flush, writer.close

    @property
    def event_writer(self) -> FileWriter:
        return self

    def add_summary(
        self, summary: Any, global_step: Any = None, walltime: float | None = None
    ) -> None:
        for value in summary.value:
            self._add(value, 0 if global_step is None else global_step, walltime)

    def add_event(self, event: Any, step: Any = None, walltime: float | None = None) -> None:
        kind, step = event.WhichOneof("what"), event.step if step is None else step
        if kind == "summary":
            self.add_summary(event.summary, step, walltime or event.wall_time or None)
        elif kind == "graph_def":
            _native.add_graph(self._writer, event.graph_def, False)
        elif kind == "tagged_run_metadata":
            _native.add_graph(self._writer, event.tagged_run_metadata.run_metadata, True)
        elif kind == "session_log":
            if event.session_log.status == event.session_log.START:
                _native.purge(self._writer, step)
        elif kind != "file_version":
            raise ValueError(f"an event of the kind {kind} cannot be added")

    def _add(self, value: Any, step: Any, time: float | None) -> None:
        writer, tag, kind = self._writer, value.tag, value.WhichOneof("value")
        if kind == "simple_value":
            writer.add_scalar(tag, value.simple_value, step, time)
        elif kind == "histo":
            h = value.histo
            buckets = list(h.bucket_limit), list(h.bucket)
            writer.add_histogram_raw(
                tag, h.min, h.max, h.num, h.sum, h.sum_squares, *buckets, step, time
            )
        elif kind == "image":
            i = value.image
            shape = (i.height, i.width, i.colorspace)
            _native.add_image_file(
                writer, tag, i.encoded_image_string, shape, _NO_STATS, step, time
            )
        elif kind == "audio":
            a = value.audio
            _native.add_wav(
                writer,
                tag,
                a.encoded_audio_string,
                a.sample_rate,
                a.num_channels,
                a.length_frames,
                step,
                time,
            )
        else:
            self._add_tensor(value, step, time)

    def _add_tensor(self, value: Any, step: Any, time: float | None) -> None:
        if value.HasField("metadata"):
            self._metadata[value.tag] = value.metadata
        metadata = self._metadata.get(value.tag, value.metadata)
        self._add_array(value.tag, metadata, _to_array(value.tensor), step, time)

    def _add_array(
        self, tag: str, metadata: Any, array: Any, step: Any, time: float | None = None
    ) -> None:
        """`array` is an array of objects for strings, and None for a value with no tensor."""
        writer, plugin = self._writer, metadata.plugin_data.plugin_name
        if plugin == "scalars":
            writer.add_scalar(tag, array, step, time, new_style=True)
            return
        if plugin == "text" and tag.endswith("/text_summary"):
            text = b"\n\n".join(array.flat).decode(errors="replace")
            writer.add_text(tag.removesuffix("/text_summary"), text, step, time)
            return
        data: tuple[int, tuple[int, ...], bytes, list[bytes], _native.Stats]
        if array is None:
            data = (0, (), b"", [], _NO_STATS)
        elif array.dtype.kind == "O":
            data = (_DT_STRING, array.shape, b"", list(array.flat), _NO_STATS)
        else:
            data = plugins.tensor(tag, array.astype(float) if plugin == "histograms" else array)
        if plugin == "histograms" and data[4].kinds:  # One bad edge would blank the whole card.
            data = (data[0], (0, 3), b"", [], data[4])
        # TensorBoard infers the class of its own plugins' data.
        is_tensor = getattr(metadata, "data_class", 0) == _TENSOR_CLASS and plugin != "text"
        data_class = _TENSOR_CLASS * is_tensor
        about = (
            plugin or "tensor",
            metadata.plugin_data.content,
            metadata.display_name,
            data_class,
        )
        _native.add_tensor(writer, tag, about, *data, step, time)


def _to_array(tensor: Any) -> Any:
    with importing:
        import numpy as np

        shape = [dim.size for dim in tensor.tensor_shape.dim]
        if tensor.dtype == 0:
            return None
        # tensorboardX writes no others, and may be installed without TensorBoard.
        if tensor.dtype == _DT_STRING:
            return np.array(list(tensor.string_val), object).reshape(shape)
        if tensor.dtype == _DT_FLOAT and tensor.float_val:
            return np.resize(np.array(tensor.float_val, np.float32), shape)
        from tensorboard.util.tensor_util import make_ndarray

    return make_ndarray(tensor)
