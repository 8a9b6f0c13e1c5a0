"""The rest of the methods of PyTorch's writer. Each reads a tensor on a device at once."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from summaryd import _lazy, _native
from summaryd._core import CoreWriter, check_str


class MediaWriter(CoreWriter):
    log_dir: Any
    _told_of_projector = False

    def add_image_with_boxes(
        self,
        tag: str,
        img_tensor: Any,
        box_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        rescale: float = 1,
        dataformats: str = "CHW",
        labels: Sequence[str] | None = None,
    ) -> None:
        """Logs an image with boxes drawn on it, each as (x1, y1, x2, y2). Needs Pillow."""
        check_str(tag, "dataformats", dataformats)
        drawing = _lazy.load("drawing")
        pixels, stats = drawing.render(tag, img_tensor, dataformats)
        texts = [labels] if isinstance(labels, str) else labels
        pixels = drawing.with_boxes(tag, pixels, box_tensor, texts, rescale)
        with self._in_order(tag):
            self._add_image(tag, pixels, global_step, walltime, "HWC", stats)

    def add_figure(
        self,
        tag: str,
        figure: Any,
        global_step: Any = None,
        close: bool = True,
        walltime: float | None = None,
    ) -> None:
        """Logs a Matplotlib figure, or a list of them as a grid."""
        figures = figure if isinstance(figure, (list, tuple)) else [figure]
        pixels = _lazy.load("drawing").of_figures(tag, figures, close)
        self.add_image(tag, pixels, global_step, walltime, "NHWC")

    def add_video(
        self,
        tag: str,
        vid_tensor: Any,
        global_step: Any = None,
        fps: float = 4,
        walltime: float | None = None,
    ) -> None:
        """Logs a batch of videos, (N, T, C, H, W), as one animated grid. Needs Pillow."""
        file, shape, stats = _lazy.load("drawing").gif(tag, vid_tensor, fps)
        if not file:
            self.add_image(tag, [[]], global_step, walltime, "HW")  # Reports that it has no pixels.
            return
        with self._in_order(tag):
            self._add_image_file(tag, file, shape, stats, global_step, walltime)

    def add_audio(
        self,
        tag: str,
        snd_tensor: Any,
        global_step: Any = None,
        sample_rate: float = 44100,
        walltime: float | None = None,
    ) -> None:
        """Logs one channel of sound. Samples are clipped to -1 to 1."""
        rate = _lazy.load("plugins").mono(tag, snd_tensor, sample_rate)
        with self._in_order(tag):
            self._add_audio(tag, snd_tensor, rate, global_step, walltime)

    def add_tensor(
        self, tag: str, tensor: Any, global_step: Any = None, walltime: float | None = None
    ) -> None:
        """Stores a whole tensor, for scripts to read. No dashboard shows it."""
        parts = _lazy.load("plugins").tensor(tag, tensor)
        with self._in_order(tag):
            self._add_tensor(tag, ("tensor", b"", "", 0), *parts, global_step, walltime)

    def add_pr_curve(
        self,
        tag: str,
        labels: Any,
        predictions: Any,
        global_step: Any = None,
        num_thresholds: int = 127,
        weights: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Logs precision against recall, for labels of 0 or 1 and predictions from 0 to 1."""
        plugins = _lazy.load("plugins")
        weights, count = (
            plugins.pr_weights(tag, weights, predictions),
            plugins.thresholds(tag, num_thresholds),
        )
        with self._in_order(tag):
            self._add_pr_curve(tag, labels, predictions, weights, count, global_step, walltime)

    def add_pr_curve_raw(
        self,
        tag: str,
        true_positive_counts: Any,
        false_positive_counts: Any,
        true_negative_counts: Any,
        false_negative_counts: Any,
        precision: Any,
        recall: Any,
        global_step: Any = None,
        num_thresholds: int = 127,
        weights: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Logs a curve that you computed. As in PyTorch, `weights` has no effect."""
        plugins = _lazy.load("plugins")
        counts = (
            true_positive_counts,
            false_positive_counts,
            true_negative_counts,
            false_negative_counts,
        )
        rows = plugins.pr_rows(tag, *counts, precision, recall)
        with self._in_order(tag):
            self._add_raw_pr_curve(
                tag, rows, plugins.thresholds(tag, num_thresholds), global_step, walltime
            )

    def add_mesh(
        self,
        tag: str,
        vertices: Any,
        colors: Any = None,
        faces: Any = None,
        config_dict: Mapping[str, Any] | None = None,
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Logs a batch of meshes or point clouds. Each array is (B, N, 3)."""
        with _lazy.importing:
            import json

        config = json.dumps(config_dict or {}, sort_keys=True)
        with self._in_order(tag):
            self._add_mesh(tag, (vertices, faces, colors), config, global_step, walltime)

    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, Any],
        hparam_domain_discrete: Mapping[str, Sequence[Any]] | None = None,
        run_name: str | None = None,
        global_step: Any = None,
    ) -> None:
        """Logs hyperparameters and their results, in the sub-run `run_name`.

        That is the present time by default, and "." is this run itself.
        """
        arrays = _lazy.load("arrays")
        hparams = _lazy.load("plugins").hparams(hparam_dict, hparam_domain_discrete)
        if not isinstance(metric_dict, Mapping):
            raise TypeError("metric_dict must be a dict")
        for tag in metric_dict:
            check_str(tag, "the tag", tag)
        values = [arrays.to_scalar(tag, value, "value") for tag, value in metric_dict.items()]
        step = arrays.to_step("hparams", 0 if global_step is None else global_step)
        own = self._folder
        path = os.path.abspath(os.path.join(own, run_name or str(time.time())))
        if os.path.commonpath([own, path]) == own:
            subrun = "" if path == own else os.path.relpath(path, own)
            with self._in_order(*metric_dict):
                self._add_hparams(subrun, hparams, list(metric_dict), values, step)
        else:
            with _lazy.load("writer").SummaryWriter(path) as other:
                other._add_hparams("", hparams, list(metric_dict), values, step)

    def add_custom_scalars(self, layout: Mapping[str, Mapping[str, Sequence[Any]]]) -> None:
        """Lays out the Custom Scalars tab: {category: {title: ["Multiline" or "Margin", tags]}}."""
        self._add_layout(_lazy.load("plugins").layout(layout))

    def add_custom_scalars_multilinechart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        """A layout of one chart, with a line for each tag."""
        self.add_custom_scalars({category: {title: ["Multiline", tags]}})

    def add_custom_scalars_marginchart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        """A layout of one chart, from the tags of a value and of its lower and upper margins."""
        self.add_custom_scalars({category: {title: ["Margin", tags]}})

    def add_graph(
        self,
        model: Any,
        input_to_model: Any = None,
        verbose: bool = False,
        use_strict_trace: bool = True,
    ) -> None:
        """Logs the graph that PyTorch traces of a model. Needs PyTorch and TensorBoard."""
        with _lazy.importing:
            from torch.utils.tensorboard import _pytorch_graph

        trace: Any = _pytorch_graph.graph
        graph, run_metadata = trace(model, input_to_model, verbose, use_strict_trace)
        self._add_graph(graph.SerializeToString(), False)
        self._add_graph(run_metadata.SerializeToString(), True)

    def add_onnx_graph(self, prototxt: Any) -> None:
        """Logs the graph of an ONNX file. Needs PyTorch, TensorBoard and ONNX."""
        with _lazy.importing:
            from torch.utils.tensorboard import _onnx_graph

            load: Any = _onnx_graph.load_onnx_graph
            graph = load(prototxt)
        self._add_graph(graph.SerializeToString(), False)

    def add_embedding(
        self,
        mat: Any,
        metadata: Any = None,
        label_img: Any = None,
        global_step: Any = None,
        tag: str = "default",
        metadata_header: Sequence[str] | None = None,
    ) -> None:
        """Writes points for the projector, a row of `mat` each.

        They are files in `log_dir` on this host, and never reach a daemon that has an address.
        """
        _native.check_call(tag, None, None)
        step = global_step or 0  # Only a part of a name, so it may be any text.
        label = str(step.item() if hasattr(step, "item") else step).zfill(5)
        folder = self._folder
        if self._rank():
            folder = os.path.join(folder, f"rank_{self._rank()}")
        try:
            _lazy.load("projector").add(
                folder, tag, label, mat, metadata, metadata_header, label_img
            )
        except OSError as error:
            _native.warn(f"the embedding {tag!r} was not written: {error}")
            return
        if self._has_address() and not self._told_of_projector:
            self._told_of_projector = True
            _native.warn(
                "embeddings are side files, which do not reach the daemon. They are in "
                f"{folder!r} on this host; point TensorBoard there to see them"
            )
