"""What libraries reach for behind PyTorch's writer, to log summaries that they built themselves."""

from __future__ import annotations

from typing import Any

from summaryd import _lazy, _plugins

_NO_STATS = [0.0] * 8
_DT_FLOAT, _DT_STRING = 1, 7


class FileWriter:
    """Takes TensorBoard's `Summary` messages, as `torch.utils.tensorboard.summary` makes them."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer
        self.get_logdir, self.flush, self.close = writer.get_logdir, writer.flush, writer.close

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
            self._writer._add_graph(event.graph_def, False)
        elif kind == "tagged_run_metadata":
            self._writer._add_graph(event.tagged_run_metadata.run_metadata, True)
        elif kind == "session_log":
            if event.session_log.status == event.session_log.START:
                self._writer._purge(step)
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
            writer._add_image_file(tag, i.encoded_image_string, shape, _NO_STATS, step, time)
        elif kind == "audio":
            a = value.audio
            writer._add_wav(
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
        writer, tag, tensor, metadata = self._writer, value.tag, value.tensor, value.metadata
        plugin = metadata.plugin_data.plugin_name
        if plugin == "scalars":
            writer.add_scalar(tag, _to_array(tensor), step, time, new_style=True)
        elif plugin == "text":
            text = b"\n\n".join(tensor.string_val).decode(errors="replace")
            writer.add_text(tag.removesuffix("/text_summary"), text, step, time)
        elif plugin in ("", "histograms", "images", "audio"):
            raise ValueError(
                f'tag "{tag}": use add_histogram, add_image or add_audio for this summary'
            )
        else:
            about = (
                plugin,
                metadata.plugin_data.content,
                metadata.display_name,
                getattr(metadata, "data_class", 0),
            )
            shape = tuple(dim.size for dim in tensor.tensor_shape.dim)
            if tensor.dtype in (0, _DT_STRING):
                data = (tensor.dtype, shape, b"", list(tensor.string_val))
            else:
                data = _plugins.tensor(tag, _to_array(tensor))[:4]
            writer._add_tensor(tag, about, *data, _NO_STATS, step, time)


def _to_array(tensor: Any) -> Any:
    with _lazy.importing:
        import numpy as np

        # tensorboardX writes no others, and may be installed without TensorBoard.
        if tensor.dtype == _DT_FLOAT and tensor.float_val:
            shape = [dim.size for dim in tensor.tensor_shape.dim]
            return np.resize(np.array(tensor.float_val, np.float32), shape)
        from tensorboard.util.tensor_util import make_ndarray

    return make_ndarray(tensor)
