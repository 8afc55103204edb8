"""What a person does on the web page."""

import pytest
from playwright.sync_api import expect

from .server import TOKEN

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


def file(name, content):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


def card(page, name):
    return page.get_by_role("article", name=name, exact=True)


def drop(page, target, files):
    transfer = page.evaluate_handle(
        """(files) => {
            const transfer = new DataTransfer();
            for (const [name, bytes] of files) transfer.items.add(new File([new Uint8Array(bytes)], name));
            return transfer;
        }""",
        [[name, list(content)] for name, content in files.items()],
    )
    page.dispatch_event(target, "drop", {"dataTransfer": transfer})


def unlock(page):
    page.fill("#token", TOKEN)
    page.keyboard.press("Enter")
    expect(page.locator("#refit")).to_be_visible()


def refit(page, source, activate="always"):
    """Start a refit from a path or a `file`, with the quickest method."""
    page.get_by_label("Validation file", exact=True).set_input_files(source)
    page.select_option("[name=method]", "ts")
    page.select_option("[name=activate]", activate)
    page.click("#start-refit")


def press(page, name):
    """Reach a control with Tab alone, and press Enter on it."""
    for _ in range(150):
        page.keyboard.press("Tab")
        if page.evaluate("(e => e.ariaLabel ?? e.textContent)(document.activeElement)") == name:
            return page.keyboard.press("Enter")
    return pytest.fail(f"Tab never reaches {name}")


def polls_until(page, locator, text):
    """Let the page poll, without the waits between, until `locator` holds the text."""
    for _ in range(300):
        if text in locator.inner_text():
            break
        page.clock.fast_forward(5000)
        page.wait_for_timeout(100)
    expect(locator).to_contain_text(text)
