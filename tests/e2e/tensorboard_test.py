"""Stock TensorBoard, reading runs while they are live."""

import io
import re
import signal

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from torch.utils.tensorboard import SummaryWriter as TorchWriter

from support import events
from support.board import LOADERS, Board
from support.waiting import wait_for

EDGES = np.concatenate([-(side := 1e-12 * 1.1 ** np.arange(774))[::-1], [0], side])


def assert_buckets(rows, values):
    occupied = [row for row in rows if row[2] > 0]
    counts, _ = np.histogram(values, EDGES)
    (at,) = np.nonzero(counts)
    expected = np.stack([EDGES[at], EDGES[at + 1], counts[at]], axis=1)
    expected[-1, 1] = values.max()
    # Each loader has its own idea of the first bucket's left edge.
    assert occupied[0][0] in (pytest.approx(expected[0, 0]), pytest.approx(values.min()))
    expected[0, 0] = occupied[0][0]
    np.testing.assert_allclose(occupied, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("loader", "tensorflow"), [("true", False), ("false", False), ("false", True)]
)
def test_shows_every_value_bucket_and_pixel_of_a_live_run(box, loader, tensorflow):
    box.serve()
    board = Board.start(box, box.logdir, loader, tensorflow)
    trainer = box.trainer()
    random = np.random.default_rng(0)
    losses = random.normal(size=200).astype(np.float32).tolist()
    weights = random.normal(size=(4, 500))
    images = random.integers(0, 256, (4, 9, 7, 3), np.uint8)
    trainer.do("import numpy")

    for part in range(4):
        upto = 50 * (part + 1)
        trainer.do(
            f"for step in range({upto - 50}, {upto}): w.add_scalar('loss', {losses}[step], step)"
        )
        trainer.do(
            f"w.add_histogram('weights', {weights[part].tolist()} + [nan] * {part // 3}, {part})"
        )
        trainer.do(
            f"w.add_image('image', numpy.uint8({images[part].tolist()}), {part}, dataformats='HWC')"
        )
        trainer.do(f"w.add_text('note', 'part **{part}**', {part})")
        if part in (0, 3):
            board.expect_scalars("run", list(enumerate(losses[:upto])))
    trainer.do("for step, value in enumerate([nan, inf, -inf]): w.add_scalar('odd', value, step)")
    board.expect_scalars("run", [(0, "NaN"), (1, "Infinity"), (2, "-Infinity")], "odd")

    histograms = board.json("plugin/histograms/histograms", run="run", tag="weights")
    assert [step for _, step, _ in histograms] == [0, 1, 2, 3]
    for (_, _, rows), values in zip(histograms, weights, strict=True):
        assert_buckets(rows, values)
    for entry, pixels in zip(
        board.json("plugin/images/images", run="run", tag="image"), images, strict=True
    ):
        key = entry["query"].removeprefix("blob_key=")
        png = board.get("plugin/images/individualImage", blob_key=key)
        assert np.array_equal(Image.open(io.BytesIO(png)), pixels)
    texts = board.texts("run")
    notes = [re.findall("<p>.*</p>", html) for html in texts.pop("note/text_summary")]
    assert notes == [[f"<p>part <strong>{part}</strong></p>"] for part in range(4)]
    ((alert,),) = texts.values()
    assert re.search("(NaN|Inf) in run <code>run</code> at step 3: <code>weights</code> has", alert)


@pytest.mark.parametrize("loader", LOADERS)
def test_a_running_tensorboard_shows_everything_across_kills(box, loader):
    daemon = box.serve()
    board = Board.start(box, box.logdir, loader)
    trainer = box.trainer()
    for start in range(0, 12_000, 3000):
        trainer.log(range(start, start + 2000))
        wait_for(lambda start=start: len(board.scalars("run")) > start)
        trainer.log(range(start + 2000, start + 3000))
        if start % 6000 == 0:
            daemon.kill()
            # A kill in mid-write leaves half a record.
            last = events.event_files(box.logdir / "run")[-1]
            with last.open("ab") as file:
                file.write(last.read_bytes()[:20])
            daemon = box.serve()
        else:
            box.kill_helpers()
            wait_for(lambda: trainer.do("w.flush()"))
    trainer.finish()
    board.expect_scalars("run", [(step, step) for step in range(12_000)])


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("first_writer", ["summaryd", "pytorch"])
def test_purge_step_hides_the_steps_of_the_attempt_before(box, loader, first_writer):
    board = Board.start(box, box.logdir, loader)
    if first_writer == "pytorch":
        with TorchWriter(box.logdir / "run") as peer:
            for step in range(10):
                peer.add_scalar("loss", step, step)
                peer.add_scalar("stale", step, step)
    else:
        first = box.trainer("'logs/run'")
        first.do("for i in range(10): w.add_scalar('loss', i, i); w.add_scalar('stale', i, i)")
        first.finish()
    board.expect_scalars("run", [(step, step) for step in range(10)], "stale")

    box.trainer("'logs/run', purge_step=5").log(range(5, 8), offset=100)
    board.expect_scalars("run", [(step, step if step < 5 else step + 100) for step in range(8)])
    # The fast loader knows no purge: it only drops the points of a tag that is written again.
    assert len(board.scalars("run", "stale")) == (10 if loader == "true" else 5)


def test_serve_starts_tensorboard_whose_pages_draw_in_a_browser(box):
    daemon = box.serve("--tensorboard")
    box.run("""
        import numpy
        w = summaryd.SummaryWriter("run")
        for step in range(20):
            weights = numpy.random.default_rng(step).normal(size=1000)
            weights[: max(0, step - 15) * 300] = nan
            w.add_scalar("loss", nan if step > 15 else 1 / (step + 1), step)
            w.add_histogram("weights", weights, step)
            w.add_image("image", weights[:400].reshape(1, 20, 20), step)
    """)
    board = Board(re.search(r"TensorBoard is at (\S+)", daemon.read_line())[1])
    wait_for(lambda: board.texts("run"))

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path="/usr/bin/chromium", args=["--no-proxy-server"]
        )
        page = browser.new_page(viewport={"width": 1400, "height": 1600})
        page.goto(board.url + "?tagFilter=.#timeseries")
        shapes = page.locator("histogram-card path")
        expect(shapes.first).to_be_attached(timeout=90_000)

        def outlines():
            return shapes.evaluate_all("paths => paths.map(path => path.getAttribute('d') || '')")

        wait_for(lambda: sum(len(outline) > 200 for outline in outlines()) >= 16)
        assert not any("NaN" in outline for outline in outlines())
        expect(page.locator("scalar-card line-chart")).to_be_visible(timeout=30_000)
        expect(page.locator("image-card img")).to_have_js_property(
            "naturalWidth", 20, timeout=30_000
        )
        page.get_by_role("tab", name="text").click()
        expect(page.get_by_text("is NaN in run run at step 16")).to_be_visible(timeout=30_000)
        browser.close()

    daemon.signal(signal.SIGTERM)
    daemon.finish()
    with pytest.raises(OSError, match="refused"):
        board.get("runs")
