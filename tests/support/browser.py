"""The Numerics tab in Debian's Chromium."""

import contextlib

from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path="/usr/bin/chromium", args=["--no-proxy-server"]
        )
        yield browser
        browser.close()


class Tab:
    def __init__(self, browser, board, query="", height=1080, fragment=""):
        self.page = browser.new_page(viewport={"width": 1400, "height": height})
        self.errors, self.requests = [], []
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.goto(f"{board.url}{query}#numerics{fragment}")
        self.frame = self.page.frame_locator("iframe")
        self.runs = self.frame.get_by_role("listbox", name="Runs")
        self.incidents = self.frame.get_by_role("listbox", name="Incidents")
        self.detail = self.frame.locator(".incident")
        self.grid = self.frame.locator(".grid")
        self.readout = self.frame.locator(".readout")

    def pixel(self, x, y):
        return self.grid.locator("canvas").evaluate(
            f"canvas => [...canvas.getContext('2d').getImageData({x}, {y}, 1, 1).data]"
        )
