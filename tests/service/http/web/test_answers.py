"""Trying images on the page."""

import re

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from calibserve.calibrators import Calibration
from support.browser import card, drop, file, polls_until, press, unlock
from support.data import CLASSES, encoded, picture

IMAGE = encoded(picture())


def answer(site, image, **query):
    return site.predict(image, **query)["predictions"][0]


def first_picture(site, decision):
    """A familiar picture that gets this decision, and its answer."""
    for seed in range(100):
        found = answer(site, image := encoded(picture(seed)))
        if found["decision"] == decision and not found["ood"]["flagged"] and found["confidence"] < 0.999:
            return image, found
    return pytest.fail(f"no picture gets the decision {decision}")


def test_a_card_leads_with_the_decision_then_familiarity_and_the_possible_classes(page, site):
    (sure, accepted), (unsure, reviewed) = first_picture(site, "accept"), first_picture(site, "review")
    page.set_input_files("#image", [file("sure.png", sure), file("unsure.png", unsure)])
    expect(card(page, "sure.png").locator("h3")).to_have_text(f"Accept this answer: “{accepted['label']}”.")
    expect(card(page, "sure.png")).to_contain_text(f"{accepted['confidence']:.1%} sure. At most 10% of accepted")
    shown = card(page, "unsure.png")
    expect(shown.locator("h3")).to_have_text("Review this: the model is not sure enough.")
    expect(shown.locator(".familiarity h4")).to_have_text("The image is familiar")
    expect(shown.locator(".chips li")).to_have_text(
        [f"{each['label']} {each['probability']:.1%}" for each in reviewed["prediction_set"]]
    )

    shown.get_by_text("Probabilities and scores").click()
    before = answer(site, unsure, calibrated=False)["probabilities"][reviewed["class_index"]]
    expect(shown.locator("th")).to_have_text(["Class", "Uncalibrated", "Calibrated"])
    expect(shown.locator("tbody tr").first.locator("td")).to_have_text(
        [reviewed["label"], f"{before:.1%}", f"{reviewed['confidence']:.1%}"]
    )
    expect(shown.locator(".scores li").first).to_contain_text(f"Entropy {reviewed['entropy']:.2f}How widely")
    expect(shown.locator("tbody")).to_contain_text(CLASSES[3])
    expect(page.locator("#knowledge")).to_contain_text("The model knows 5 classes")

    page.get_by_label("Coverage").select_option("99%")
    expect(shown.locator(".chips li")).to_have_count(len(answer(site, unsure, coverage=0.99)["prediction_set"]))
    expect(shown).to_contain_text("at least 99% of the time")
    page.get_by_label("Error allowed").select_option("1%")
    expect(card(page, "sure.png").locator("h3")).to_have_text("Review this: nothing can be accepted yet.")


def test_a_drawn_sample_is_flagged_and_seen_by_keyboard_at_phone_width(visit, site):
    page = visit(site, width=320)
    press(page, "Stripes")
    shown = card(page, "stripes.png")
    expect(shown.locator("h3")).to_have_text("Review this: the image is unfamiliar.")
    expect(shown.locator("h3")).to_be_in_viewport(ratio=1)
    expect(shown).to_contain_text("More unusual than almost all of the validation images")
    press(page, "Probabilities and scores")
    expect(shown.locator(".scores")).to_be_visible()
    assert not re.search(r"than 100%|100\.0%|undefined|null|NaN", shown.inner_text())
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    press(page, "Clear the answers")
    expect(page.locator("article")).to_have_count(0)
    expect(page.get_by_label("Choose images")).to_be_focused()


def test_each_dropped_file_gets_an_answer_or_a_named_error_and_names_stay_text(page):
    hostile = "<img src=x onerror=alert(1)>'\"): .png"
    files = {"a.png": IMAGE, "it's.txt": b"hello", hostile: IMAGE[:200], "empty.png": b"", "b.png": IMAGE}
    drop(page, "h1", files)
    expect(page.locator("article .verdict .quiet")).to_have_text(list(files))
    for name in ("a.png", "b.png"):
        expect(card(page, name)).to_contain_text("possible class")
    for name, error in (("it's.txt", "^Not an image"), (hostile, "^The image is trunc"), ("empty.png", "is empty")):
        expect(card(page, name).locator("h3 + p")).to_have_text(re.compile(error))


def test_choosing_the_same_file_again_answers_it_as_it_now_is(page, tmp_path):
    path = tmp_path / "photo.png"
    path.write_bytes(b"half written")
    page.set_input_files("#image", path)
    expect(card(page, "photo.png")).to_contain_text("Not an image")
    # A browser reports no change if the input still holds the file.
    assert page.input_value("#image") == ""
    path.write_bytes(IMAGE)
    page.set_input_files("#image", path)
    expect(card(page, "photo.png").first).to_contain_text("possible class")


def test_a_slow_failure_shows_as_under_way_and_never_over_a_later_answer(page):
    held = []
    page.route("**/v1/predict*", lambda route: held.append(route), times=1)
    large = encoded(Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)))
    with page.expect_request("**/v1/predict*"):
        page.set_input_files("#image", file("damaged.png", large[:-9999]))
    expect(card(page, "damaged.png")).to_contain_text("Asking the model…")
    page.set_input_files("#image", file("good.png", IMAGE))
    expect(card(page, "good.png")).to_contain_text("possible class")
    answered = card(page, "good.png").inner_text()
    held[0].continue_()
    expect(card(page, "damaged.png")).to_contain_text("truncated or damaged")
    assert card(page, "good.png").inner_text() == answered


def test_the_page_recovers_from_failed_requests_by_itself(visit, site):
    def break_requests(page):
        page.route("**/web/card.js", lambda route: route.abort(), times=1)
        page.route("**/v1/**", lambda route: route.abort())

    page = visit(site, prepare=break_requests)
    polls_until(page, page.locator("#connection"), "The service cannot be reached. The page keeps trying.")
    page.set_input_files("#image", file("a.png", IMAGE))
    expect(card(page, "a.png")).to_contain_text("cannot be reached")
    page.unroute("**/v1/**")
    polls_until(page, page.locator("#model"), "tiny · 4 passes on cpu · calibration version 1")
    expect(page.locator("#connection")).to_be_empty()
    page.get_by_role("button", name="Try again").click()
    expect(card(page, "a.png")).to_contain_text("possible class")


def test_the_header_and_every_card_follow_a_version_that_someone_else_activates(page, site):
    page.set_input_files("#image", file("earlier.png", IMAGE))
    expect(card(page, "earlier.png")).to_contain_text("with version 1")
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 1)  # No poll may do the answer's work for it.
    site.admin("POST", "calibrations/2/activate")
    page.set_input_files("#image", file("later.png", IMAGE))
    expect(card(page, "later.png")).to_contain_text("with version 2")
    assert page.inner_text("#model").endswith("version 2")
    expect(card(page, "earlier.png")).to_contain_text("with version 2")


def test_a_version_of_format_1_gives_a_guess_and_says_why_there_is_no_decision(page, site):
    old = Calibration.parse(site.admin("GET", "calibrations/1/file").content).as_format_1()
    unlock(page)
    page.select_option("#source", "calibration")
    drop(page, "#calibration", {"old.json": old.encode()})
    page.select_option("[name=activate]", "always")
    page.get_by_role("button", name="Upload").click()
    expect(page.locator("#refit-status")).to_contain_text("was made and activated")
    expect(page.locator("#guarantees")).to_contain_text("has no error bound")
    page.set_input_files("#image", file("a.png", IMAGE))
    expect(card(page, "a.png")).to_contain_text(f"Version {site.version()} has no error bound")
    expect(card(page, "a.png").locator(".familiarity, .possible")).to_have_count(0)
    expect(page.get_by_label("Error allowed")).to_be_hidden()
    assert not re.search("undefined|null|NaN", page.text_content("main"))
