"""Opens reports in headless Chromium: the one on PATH, or the one that CHROMIUM names."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest
from launching import cli
from playwright.sync_api import expect, sync_playwright

_NAMES = ("chromium", "chromium-browser", "google-chrome")
# Without these, Chromium itself goes to the network as it starts.
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
expect.set_options(timeout=30_000)


def _browser_path():
    names = [os.environ["CHROMIUM"]] if os.environ.get("CHROMIUM") else _NAMES
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    give_up = pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip
    give_up(f"no browser ({', '.join(names)}): install Chromium, or set CHROMIUM to its path")


def report(*arguments):
    return Path(cli("report", *arguments).strip())


@contextlib.contextmanager
def chromium():
    """Yields a tab. Fork no ranks meanwhile: they would inherit Playwright's threads."""
    path = _browser_path()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_FLAGS)
        yield browser.new_page(offline=True)
        browser.close()


@contextlib.contextmanager
def opened(tab, file, width=1280, color_scheme="light"):
    """Yields the page, and then fails if it logged anything or asked for anything but itself."""
    problems = []
    listeners = {
        "console": lambda message: problems.append(message.text),
        "pageerror": lambda error: problems.append(str(error)),
        "request": lambda sent: sent.url == file.as_uri() or problems.append(sent.url),
    }
    tab.goto("about:blank")
    tab.set_viewport_size({"width": width, "height": 900})
    tab.emulate_media(color_scheme=color_scheme)
    with contextlib.ExitStack() as stack:
        for event, listener in listeners.items():
            tab.on(event, listener)
            stack.callback(tab.remove_listener, event, listener)
        tab.goto(file.as_uri(), timeout=120_000)
        yield tab
    assert not problems


def chart(page, title):
    card = page.locator(".chart", has=page.get_by_role("heading", name=title, exact=True))
    expect(card.locator(".trace path").first).to_be_attached()
    return card


def plotted(card):
    """Each series' values, by name."""
    return card.locator("div.plot").evaluate(
        "p => Object.fromEntries(p.data.map(t => [t.name, t.y]))"
    )


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")
