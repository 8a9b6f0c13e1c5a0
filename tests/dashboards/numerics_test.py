import json
import shutil

import pytest
from playwright.sync_api import expect

from support import events, showcase
from support.board import LOADERS, Board
from support.browser import Tab, chromium
from support.waiting import wait_for


@pytest.fixture
def browser():
    with chromium() as opened:
        yield opened


def ask(board, **question):
    return board.json("plugin/numerics/ask", q=json.dumps(question))


@pytest.mark.parametrize(
    ("loader", "prefix"), list(zip(LOADERS, ["", "/some/prefix"], strict=True))
)
def test_a_copied_logdir_tells_what_went_first(box, browser, loader, prefix):
    box.run(showcase.SWEEP)
    (incident,) = box.alerts("runs", "--severity", "warning")
    step = incident["step"]
    shutil.move(box.path / "runs", box.logdir)
    events.append(
        box.logdir / "other/events.out.tfevents.1", events.scalar_frames([1, float("nan")])
    )
    board = Board.start(box, box.logdir, loader, flags=[f"--path_prefix={prefix}"])
    tab = Tab(browser, board)

    expect(tab.page.get_by_role("tab", name="Numerics")).to_be_visible()
    expect(tab.runs.get_by_role("option")).to_contain_text(
        [f"no-normCritical at step {step}", "baselineHealthy", "wideHealthy", "otherNot checked"]
    )
    expect(tab.detail.locator("h3")).to_contain_text('"variance"')
    for text in ("exp", incident["first"]["source"], "+Inf"):
        expect(tab.detail.locator("dl")).to_contain_text(text)
    expect(tab.detail.locator(".chain li")).to_contain_text(
        ["variance", 'output of "head"', "loss"]
    )
    expect(tab.detail.locator(".values")).to_contain_text(str(step - 1))
    expect(tab.detail.locator(".grown")).to_contain_text("→")

    # The keyboard alone gets to the heat map, along the growth, and to the other runs.
    expect(tab.readout).to_contain_text(f"variance, step {step}: +Inf")
    tab.frame.get_by_label("Filter runs").focus()
    for _ in range(12):
        if not tab.grid.evaluate("grid => grid === document.activeElement"):
            tab.page.keyboard.press("Tab")
    tab.page.keyboard.press("ArrowUp")
    sizes = []
    for back in range(1, 21):
        tab.page.keyboard.press("ArrowLeft")
        expect(tab.readout).to_contain_text(f"step {step - back}: ")
        sizes.append(float(tab.readout.inner_text().rpartition(": ")[2]))
    assert sizes[0] > 100 * sizes[-1]
    tab.runs.press("End")
    expect(tab.frame.locator("main")).to_contain_text("summaryd check")
    expect(tab.detail).to_be_hidden()
    expect(tab.frame.get_by_label("Tensors")).to_have_value("logged")
    tab.grid.press("End")
    tab.grid.press("End")
    expect(tab.readout).to_have_text("loss, step 1: NaN")
    # The cell is told by a white cross as well as by its red.
    assert tab.pixel(301, 30)[:3] == [255, 255, 255] and tab.pixel(290, 30)[:3] == [216, 27, 60]

    body = tab.frame.locator("body")
    expect(body).to_have_css("color", "rgb(33, 33, 33)")
    tab.page.evaluate("document.body.classList.add('dark-mode')")
    expect(body).to_have_css("color", "rgb(255, 255, 255)")
    assert tab.errors == []
    assert all(
        url.startswith((board.url.removesuffix(prefix + "/"), "blob:", "data:"))
        for url in tab.requests
    )


def test_it_goes_from_empty_to_live_and_tags_stay_text(box, browser):
    tab = Tab(browser, Board.start(box, box.path / "runs", "true"))
    expect(tab.frame.locator(".empty")).to_contain_text("summaryd.watch(")
    tag = "<img src=x onerror=alert(1)><b>bold</b>"
    ranks = [box.trainer(f"'runs/<i>a', rank={rank}", {"MASTER_ADDR": "here"}) for rank in (0, 1)]
    for trainer in ranks:
        trainer.do(f"[w.add_scalar({tag!r}, 0.25 * step, step) for step in range(5)]")
    expect(tab.runs.get_by_role("option")).to_contain_text(["<i>aHealthy"])
    for step, trainer in enumerate(reversed(ranks), 5):
        trainer.do(f"w.add_scalar({tag!r}, nan, {step})")
    expect(tab.detail.locator("h3")).to_contain_text(tag)
    expect(tab.detail.locator("dl")).to_contain_text("rank 1")
    expect(tab.detail.locator("dl")).to_contain_text("2 ranks affected")
    expect(tab.detail.locator(".values")).to_contain_text("0.75")
    expect(tab.frame.get_by_label("Folder")).to_have_value("<i>a/rank_1")
    expect(tab.readout).to_have_text(f"{tag}, step 5: NaN")
    assert tab.frame.locator("img, .name b, .name i").count() == 0 and tab.errors == []


def test_a_lost_check_shows_with_its_ranks_and_its_remedy(box, browser):
    for rank in (0, 1):
        trainer = box.trainer(f"'runs/a', rank={rank}", {"MASTER_ADDR": "here"})
        trainer.do(
            "summaryd._native.report_unchecked(w, 'the loss is not checked', 'TypeError', 3)"
        )
        trainer.do("w.flush(30)")
    tab = Tab(browser, Board.start(box, box.path / "runs", "true"))
    expect(tab.detail.locator("h3")).to_have_text(
        "The watch failed, so the loss is not checked (TypeError)"
    )
    expect(tab.detail.locator("dl")).to_contain_text("2 ranks affected")
    expect(tab.detail.locator("dl")).not_to_contain_text("undefined")
    expect(tab.detail.locator("details")).to_contain_text("goes on without that check")
    assert tab.errors == []


def test_every_incident_of_a_large_logdir_is_there(box, browser):
    box.run(showcase.LARGE)
    board = Board.start(box, box.path / "runs", "true")
    runs = ask(board, what="overview")["runs"]
    assert (len(runs), sum(len(run["incidents"]) for run in runs)) == (100, 1000)
    tab = Tab(browser, board)
    expect(tab.runs.get_by_role("option")).to_have_count(100)
    expect(tab.readout).to_have_text("400.bias, step 140: +Inf")
    assert len(ask(board, what="heat_map", folder="deep")["rows"]) == 502
    tab.runs.get_by_text("sweep/0", exact=True).click()
    expect(tab.incidents.get_by_role("option")).to_have_count(20)
    tab.incidents.press("Home")
    expect(tab.detail.locator("h3")).to_contain_text("loss0")
    assert tab.errors == []


def test_a_long_run_keeps_its_one_nan_and_the_steps_before_it(box):
    box.run("""
        w = summaryd.SummaryWriter("runs/a")
        for step in range(200_000):
            w.add_scalar("loss", nan if step == 77_777 else step, step)
    """)
    board = Board.start(box, box.path / "runs", "true")
    whole = wait_for(lambda: ask(board, what="heat_map", folder="a", columns=50))
    assert len(whole["steps"]) <= 50 and whole["rows"][0]["values"].count("nan") == 1
    near = ask(board, what="heat_map", folder="a", around=77_777)
    assert near["steps"] == [[step, step] for step in range(77_737, 77_785)]
    assert ask(board, what="heat_map", folder="../runs/a") == {"kinds": []}
    assert (
        board.get(
            "plugin/numerics/ask", q=json.dumps({"what": "incident", "run": "../runs/a", "id": "x"})
        ).strip()
        == b"null"
    )
    assert board.get("plugin/numerics/ask", q="[") is None
