"""What libraries reach for behind PyTorch's writer, to log summaries that they built themselves."""

from __future__ import annotations

from typing import Any

from summaryd import _lazy, _plugins

_NO_STATS = [0.0] * 8
_DT_STRING = 7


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
        if event.WhichOneof("what") != "summary":
            raise ValueError(f"only an event with a summary can be added, not {event!r:.80}")
        self.add_summary(event.summary, event.step if step is None else step, walltime)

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
        with _lazy.importing:
            from tensorboard.util.tensor_util import make_ndarray

        writer, tag, tensor, metadata = self._writer, value.tag, value.tensor, value.metadata
        plugin = metadata.plugin_data.plugin_name
        if plugin == "scalars":
            writer.add_scalar(tag, make_ndarray(tensor), step, time, new_style=True)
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
                metadata.data_class,
            )
            shape = tuple(dim.size for dim in tensor.tensor_shape.dim)
            if tensor.dtype in (0, _DT_STRING):
                data = (tensor.dtype, shape, b"", list(tensor.string_val))
            else:
                data = _plugins.tensor(tag, make_ndarray(tensor))[:4]
            writer._add_tensor(tag, about, *data, _NO_STATS, step, time)
