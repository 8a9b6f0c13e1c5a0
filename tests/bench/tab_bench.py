"""How quick the Numerics tab stays, and its pictures for the docs."""

import time

from playwright.sync_api import expect

from support import showcase
from support.board import Board
from support.browser import Tab, chromium
from support.sandbox import BUILD


def timed(name, action):
    started = time.perf_counter()
    action()
    print(f"{name:58} {time.perf_counter() - started:.2f} s")


def tab(box):
    box.run(showcase.LARGE)
    with chromium() as browser:
        opened = Tab(browser, Board.start(box, box.path / "runs", "true"))
        opened.readout.get_by_text("step 140").wait_for()
        frame = opened.page.frames[-1]

        def reload():
            frame.evaluate("location.reload()")
            opened.runs.wait_for(state="detached")
            opened.readout.get_by_text("step 140").wait_for()

        def choose(key, text):
            opened.runs.press(key)
            opened.readout.get_by_text(text).wait_for()

        def scroll():
            for _ in range(20):
                opened.grid.press("PageUp")

        timed("opening it on 100 runs, 1,000 incidents and 500 layers", reload)
        timed("going to another run", lambda: choose("ArrowDown", "loss"))
        timed("going back to the one with 500 layers", lambda: choose("ArrowUp", "step 140"))
        timed("paging through the heat map 20 times", scroll)


def pictures(box):
    # So that the source line has no path of this machine.
    box.run(f"exec(compile({showcase.SWEEP!r}, 'model.py', 'exec'))")
    board = Board.start(box, box.path / "runs", "true")
    with chromium() as browser:
        for name, query in (("numerics", ""), ("numerics-dark", "?darkMode=true")):
            opened = Tab(browser, board, query)
            expect(opened.readout).to_contain_text("+Inf")
            opened.page.screenshot(path=BUILD.parent / f"{name}.png")
    print("The pictures for docs/ are build/numerics*.png")
