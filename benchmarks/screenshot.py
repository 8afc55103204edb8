"""Remake docs/page.png: the bundled model's page, with an accepted image beside a flagged one."""

import shutil
from pathlib import Path

from harness import real_images
from playwright.sync_api import expect, sync_playwright
from servers import calibserve

PICTURE = Path(__file__).resolve().parents[1] / "docs" / "page.png"
# The bundled calibration was fitted on the first 80 test images of each class, so it has not seen this one.
CLASS, INDEX = "sunflower", 85
WIDTH = 1120
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


def main():
    image = sorted((real_images() / "cifar100-test" / CLASS).iterdir())[INDEX]
    with calibserve() as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(viewport={"width": WIDTH, "height": 900}, device_scale_factor=1.5)
        page.goto(str(server.base_url))
        page.get_by_role("button", name="Noise").click()
        expect(page.locator("article.flagged")).to_be_visible()
        page.set_input_files("#image", {"name": "photo.png", "mimeType": "image/png", "buffer": image.read_bytes()})
        expect(page.locator("article.accepted")).to_be_visible()
        page.mouse.move(0, 0)
        section = page.locator("#try").bounding_box()
        page.screenshot(
            path=PICTURE, clip={"x": 0, "y": 0, "width": WIDTH, "height": section["y"] + section["height"] + 14}
        )
    print(f"Wrote {PICTURE}.")


if __name__ == "__main__":
    main()
