import pytest
from playwright.sync_api import expect, sync_playwright

from support import program
from support.data import CLASSES, encoded, picture, validation_file
from support.server import TOKEN

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


@pytest.fixture
def visit():
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium"), args=QUIET).new_page()
        problems = []
        page.on("pageerror", problems.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
        page.on("request", lambda request: "//127.0.0.1:" in request.url or problems.append(request.url))

        def visit(server, width=1100):
            page.set_viewport_size({"width": width, "height": 800})
            page.goto(server.url)
            expect(page.locator("#model")).to_contain_text("tiny")
            return page

        yield visit
        assert problems == []


def file(name, content):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


def test_an_image_shows_classes_before_and_after_and_names_stay_text(visit, server):
    page, image, name = visit(server), encoded(picture()), "<img src=x onerror=alert(1)>.png"
    dropped = page.evaluate_handle(
        """([name, bytes]) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], name));
            return transfer;
        }""",
        [name, list(image)],
    )
    page.dispatch_event("#drop", "drop", {"dataTransfer": dropped})
    before, after = (server.predict(image, calibrated=each)["predictions"][0] for each in (False, True))
    expect(page.locator("#classes li").first).to_have_text(
        f"{after['label']}{before['confidence']:.1%} → {after['confidence']:.1%}"
    )
    expect(page.locator("#classes")).to_contain_text(CLASSES[3])
    expect(page.locator("#image-name")).to_have_text(name)
    expect(page.locator("#scores li").first).to_contain_text(f"Entropy {after['entropy']:.2f}above")

    page.set_input_files("#image", file("notes.txt", b"hello"))
    expect(page.locator("#predict-error")).to_have_text(server.post("/v1/predict", content=b"hello").json()["error"])
    expect(page.locator("#answer")).to_be_hidden()


def test_an_operator_refits_and_rolls_back_by_keyboard_at_phone_width(visit, serve, tiny_model):
    server = serve("--model", tiny_model)
    page = visit(server, width=360)

    def press(name):
        """Reach a control with Tab alone, and press Enter on it."""
        for _ in range(60):
            page.keyboard.press("Tab")
            if page.evaluate("(e => e.ariaLabel ?? e.textContent)(document.activeElement)") == name:
                return page.keyboard.press("Enter")
        return pytest.fail(f"Tab never reaches {name}")

    with page.expect_file_chooser() as chooser:
        press("Image to classify")
    chooser.value.set_files(file("a.png", encoded(picture())))
    expect(page.locator("#scores")).to_contain_text("no fit yet")
    for token, shows, text in (("wrong", "#admin-error", "missing or wrong"), (TOKEN, "#admin", "Versions")):
        page.fill("#token", token)
        press("Show versions")
        expect(page.locator(shows)).to_contain_text(text)
    for content, shows, text in [
        (validation_file(classes=7), "#admin-error", "7 classes"),
        (validation_file(), "#status", "Version 1 is active"),
        (validation_file(t=0.3), "#status", "Version 2 is active"),
    ]:
        page.set_input_files("#logits", file("v.npz", content))
        press("Refit")
        expect(page.locator(shows)).to_contain_text(text, timeout=30_000)
    expect(page.locator("#report polyline")).to_have_count(2)
    expect(page.locator("#scores")).to_contain_text("above")
    for control, version in (("Roll back", 1), ("Activate version 2", 2)):
        press(control)
        expect(page.locator("#status")).to_have_text(f"Version {version} is active.")
        assert server.version() == version
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
