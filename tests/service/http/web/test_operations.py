"""Watching the service and managing its versions on the page."""

import os
import re
import sqlite3
from contextlib import closing, contextmanager

import pytest
from playwright.sync_api import expect

from support.browser import card, file, polls_until, press, refit, unlock
from support.data import encoded, npy, npz, picture, synthetic, validation_file
from support.server import ADMIN, TOKEN

SMALL = file("small.npz", validation_file(rows=300))


def newest(site):
    return site.admin("GET", "calibrations").json()["versions"][0]["version"]


@contextmanager
def refit_held_up(page, site):
    """Start a refit, which cannot end while this holds the store's lock for writing."""
    with closing(sqlite3.connect(site.folder / "calibserve.db")) as store:
        store.execute("BEGIN IMMEDIATE")
        refit(page, SMALL)
        expect(page.locator("#refit-status")).to_have_text("Fitting “small.npz”…")
        polls_until(page, page.locator("#switches"), "A refit is running")
        yield


def test_an_operator_refits_and_switches_versions_by_keyboard_at_phone_width(visit, site):
    page, version = visit(site, width=320), newest(site) + 1
    page.fill("#token", "wröng ✗")
    press(page, "Unlock")
    expect(page.locator("#admin-error")).to_have_text("That is not the admin token.")
    expect(page.locator("#admin-error")).to_be_in_viewport(ratio=1)
    unlock(page)
    for chosen, text in [
        (file("other.npz", validation_file(rows=300, classes=7)), "^No version was made from “other.npz”.*7 classes"),
        (file("few.npz", validation_file(rows=100)), f"^Version {version} was stored, but not activated.*too few"),
    ]:
        with page.expect_file_chooser() as chooser:
            press(page, "Validation file")
        chooser.value.set_files(chosen)
        press(page, "Refit")
        expect(page.locator("#refit-status")).to_have_text(re.compile(text))
        expect(page.locator("#refit-status")).to_be_in_viewport(ratio=1)
    expect(page.locator("#report h3").first).to_have_text(f"Version {version}")
    expect(page.locator("#report polyline")).to_have_count(2)
    expect(page.locator("#report .key")).to_have_text(["uncalibrated", "calibrated"])

    for control, active in ((f"Activate version {version}", version), ("Roll back to version 1", 1)):
        expect(page.locator("#rollback")).to_be_enabled()
        press(page, control)
        expect(page.locator("#switch-status")).to_have_text(f"Version {active} is active.")
        expect(page.locator("#switch-status")).to_be_in_viewport(ratio=1)
        assert site.version() == active
    assert not re.search("activate=|/admin/|Bearer|undefined|NaN", page.inner_text("main"))
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


@pytest.mark.parametrize("milliseconds_apart", [0, 300])
def test_a_double_click_rolls_back_one_version(visit, site, milliseconds_apart):
    for version in (2, 3):
        site.admin("POST", f"calibrations/{version}/activate")
    page = visit(site)
    unlock(page)
    expect(page.locator("#rollback")).to_have_text("Roll back to version 2")
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 1)
    page.click("#rollback")
    if milliseconds_apart:  # The first click has been answered, and the button names a new version, before the second.
        expect(page.locator("#rollback")).to_have_text("Roll back to version 1")
        page.clock.run_for(milliseconds_apart)
    page.dispatch_event("#rollback", "click")
    page.clock.resume()
    expect(page.locator("#rollback")).to_be_enabled()
    expect(page.locator("#switch-status")).to_have_text("Version 2 is active.")
    assert site.version() == 2


def test_a_rollback_of_a_version_that_is_no_longer_active_changes_nothing(page, site):
    unlock(page)
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 1)
    site.admin("POST", "calibrations/2/activate")
    page.click("#rollback")
    expect(page.locator("#switch-status")).to_contain_text("nothing changed. Version 2 is active.")
    assert site.version() == 2


@pytest.mark.parametrize("mishap", ["lost connection", "forgotten token", "reload", "reload and unlock"])
def test_the_outcome_of_a_refit_is_reported_whatever_happens_meanwhile(page, site, mishap):
    status, version = page.locator("#refit-status"), newest(site) + 1
    unlock(page)
    with refit_held_up(page, site):
        if mishap == "lost connection":
            page.context.set_offline(True)
            page.evaluate("window.stop()")
            expect(status).to_contain_text("The connection was lost, but the refit may be going on")
        elif mishap == "forgotten token":
            page.click("#lock")
            expect(page.locator("#refit")).to_be_hidden()
        else:
            page.reload()
            expect(status).to_contain_text("A refit of “small.npz” was under way")
        if mishap == "reload and unlock":
            unlock(page)
            expect(status).to_have_text("The service is still fitting “small.npz”…")
    page.context.set_offline(False)
    polls_until(page, status, f"Version {version} was made and activated.")
    polls_until(page, page.locator("#model"), f"version {version}")
    assert TOKEN not in page.evaluate("JSON.stringify([sessionStorage, localStorage, document.cookie, location])")


def test_an_upload_that_never_arrived_is_reported_as_making_no_version(page):
    unlock(page)
    page.route("**/admin/refit?*", lambda route: route.fulfill(status=504, body="<h1>Gateway Timeout</h1>"))
    refit(page, SMALL)
    expect(page.locator("#refit-status")).to_contain_text("No version has come from “small.npz”")


def test_a_refusal_names_the_file_and_is_not_written_for_programmers(page):
    logits, labels = synthetic(rows=300)
    unlock(page)
    page.select_option("[name=layout]", "LNC")
    for name, content, words in [
        ("notes.txt", b"hello", "no table of numbers"),
        ("stated.npz", npz(logits=logits, labels=labels, layout="NLC"), "its own axis order"),
        ("bare.npy", npy(logits), "in a second file"),
    ]:
        refit(page, file(name, content))
        expect(page.locator("#refit-status")).to_have_text(re.compile(f"^No version was made from “{name}”.*{words}"))
        assert not re.search(r"`|\['", page.inner_text("#refit-status"))


def test_a_rewritten_file_is_named_and_can_be_chosen_again_and_labels_can_be_removed(page, tmp_path):
    status, path, (logits, labels) = page.locator("#refit-status"), tmp_path / "rows.npz", synthetic(rows=300)
    unlock(page)
    path.write_bytes(b"half written")
    os.utime(path, (1e9, 1e9))  # A browser notices a change by the file's time, to the second.
    refit(page, path)
    expect(status).to_contain_text("No version was made from “rows.npz”")
    path.write_bytes(npz(logits=logits, labels=labels))
    page.click("#start-refit")
    expect(status).to_contain_text("“rows.npz” has changed or moved since you chose it")

    page.get_by_label("Separate labels, if any", exact=True).set_input_files(file("short.npy", npy(labels[:7])))
    refit(page, path)
    expect(status).to_contain_text("from “rows.npz” and “short.npy”. There are 7 labels")
    page.get_by_role("button", name="Remove the separate labels").click()
    page.click("#start-refit")
    expect(status).to_contain_text("was made and activated")


def test_rolling_back_to_no_calibration_leaves_a_guess_with_no_decision(page, site):
    while site.admin("GET", "calibrations").json()["rollback_to"]:
        site.admin("POST", "rollback")
    page.set_input_files("#image", file("a.png", encoded(picture())))
    unlock(page)
    page.get_by_role("button", name="Roll back to no calibration").click()
    expect(page.locator("#switch-status")).to_have_text("The service is uncalibrated.")
    expect(page.locator("#rollback")).to_be_hidden()
    expect(card(page, "a.png").locator("h3")).to_have_text("There is no decision, as the model is not calibrated.")
    expect(page.locator("#drift")).to_contain_text("Drift is not being watched")
    assert not re.search("undefined|null|NaN", page.text_content("main"))


def test_a_service_with_no_model_shows_its_monitor_and_refits_from_the_audit(visit, serve):
    server = serve("--model", "none", "--audit-share", 1)
    page = visit(server, prefix="")
    expect(page.locator("#model")).to_have_text("no model · not calibrated")
    expect(page.locator("#no-model")).to_be_visible()
    expect(page.locator("#try")).to_be_hidden()
    expect(page.locator("#audit")).to_contain_text("There are no labels yet")

    unlock(page)
    refit(page, file("v.npz", validation_file(passes=1)), activate="auto")
    expect(page.locator("#refit-status")).to_contain_text("Version 1 was made and activated")
    rows = server.get("/v1/model").json()["calibration"]["guarantees"]["3"]["accept"]
    expect(page.locator("#guarantees tbody").first.locator("td + td")).to_contain_text(
        [f"{row['rows_needed']:,}" if row["rows_needed"] else f"{row['share_accepted']:.1%}" for row in rows]
    )

    def send(logits, labels):
        answers = server.post("/v1/recalibrate", content=npy(logits)).json()["predictions"]
        pairs = zip(answers, labels.tolist(), strict=True)
        feedback = {"labels": [{"audit_id": each["audit_id"], "label": label} for each, label in pairs]}
        assert server.post("/v1/feedback", json=feedback, headers=ADMIN).json()["stored"] == len(labels)

    send(*synthetic(rows=400, passes=1, seed=1))
    audit = server.get("/v1/monitor").json()["audit"]
    polls_until(page, page.locator("#audit"), "400 labels")
    expect(page.locator("#audit tbody tr").first).to_have_text(
        "Accuracy{:.1%}{:.1%} to {:.1%}".format(audit["accuracy"], *audit["accuracy_interval"])
    )
    expect(page.locator("#drift")).to_contain_text("The traffic looks like the validation images")

    logits, labels = synthetic(rows=400, passes=1, seed=2)
    send(5 * logits, labels)
    polls_until(page, page.locator("#audit"), "A guarantee is broken")
    expect(page.locator("#drift")).to_contain_text("Too many recent images are unfamiliar")
    page.select_option("#source", "feedback")
    page.click("#start-refit")
    expect(page.locator("#refit-status")).to_contain_text("Version 2 was")


def test_words_suit_their_numbers_and_reasons_lose_what_is_for_api_callers(page):
    def words(call):
        return page.evaluate(f"import('./web/words.js').then((words) => words.{call})")

    assert [words(f"count({number}, 'pass', 'passes')") for number in (1, 1000)] == ["1 pass", "1,000 passes"]
    assert [words(f"chance({each})") for each in (0, 0.5, 1)] == ["under 0.1%", "50.0%", "over 99.9%"]
    assert [words(f"rank({each})").removesuffix(" of the validation images.") for each in (0, 0.31, 0.994, 1)] == [
        "Lower than almost all",
        "Lower than 69%",
        "Higher than 99%",
        "Higher than almost all",
    ]
    assert words("setting(0.07)") == "7%"
    assert words("finding('activate=always; worse than version 1')") == "Worse than version 1."
