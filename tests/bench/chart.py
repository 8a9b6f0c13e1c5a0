"""Draws the writer's figures for docs/performance.md."""

import matplotlib
from matplotlib.figure import Figure


def draw(figures, path):
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "summaryd"})
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    places = range(len(figures))
    for column, (label, colour) in enumerate(
        [("in the caller", "#e8710a"), ("in total CPU", "#425066")]
    ):
        ratios = [pair[column] for pair in figures.values()]
        bars = axes.barh(
            [p + 0.4 * column - 0.2 for p in places], ratios, 0.38, label=label, color=colour
        )
        axes.bar_label(bars, [f"{ratio:.0f}x" for ratio in ratios], padding=3, fontsize=9)
    axes.set_yticks(places, list(figures))
    axes.invert_yaxis()
    axes.set_xlabel("Times faster than PyTorch (photos: than the faster of it and tensorboardX)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right")
    figure.savefig(path, metadata={"Date": None, "Creator": None})
