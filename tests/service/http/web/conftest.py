from contextlib import ExitStack

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from calibserve.service.inference.predictor import Predictor
from support import program
from support.browser import QUIET
from support.data import npz, picture
from support.server import Server

PREFIX = "/vision"


@pytest.fixture(scope="session")
def validation(tiny_model):
    """The tiny model's outputs for smooth pictures, with labels that it gets right unless it is unsure."""
    model = Predictor.load(tiny_model, engine="plain", device="cpu", passes=4).model
    logits, features = model.sample([np.asarray(picture(seed, (16, 16))) for seed in range(100, 1600)])
    noise = np.random.default_rng(0).gumbel(size=(len(logits), logits.shape[2]))
    labels = (3 * logits.mean(1) + noise).argmax(1)
    return npz(logits=logits, labels=labels, features=features, early_features=model.sampler.early_features)


@pytest.fixture(scope="session")
def shared_site(tiny_model, validation, tmp_path_factory):
    flags = ("--model", tiny_model, "--engine", "plain", "--passes", 4, "--root-path", PREFIX, "--max-error", 0.1)
    with Server(tmp_path_factory.mktemp("site"), *flags) as server:
        assert server.refit(validation, method="ts").status_code == 201
        fitted = server.admin("GET", "calibrations/1/file").content
        for version in (2, 3):
            assert server.admin("POST", "calibrations", content=fitted).json()["version"] == version
        yield server


@pytest.fixture
def site(shared_site):
    """A server under a path prefix. It has at least three versions, and the first is active."""
    assert shared_site.admin("POST", "calibrations/1/activate").status_code == 200
    return shared_site


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running, which would disturb other tests if it lasted for the whole session."""
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens the page in a new browser profile. A script error, or a request to anywhere else, fails the test."""
    problems = []

    def visit(server, prefix=PREFIX, width=1100, prepare=None):
        page = pages.enter_context(browser.new_page(viewport={"width": width, "height": 700}))
        home = f"{server.url}{prefix}/"
        page.on("pageerror", problems.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
        page.on("request", lambda request: request.url.startswith((home, "blob:")) or problems.append(request.url))
        page.clock.install()
        if prepare:
            prepare(page)
        page.goto(home)
        if not prepare:
            expect(page.locator("#model")).to_contain_text("calibrat")
        return page

    expect.set_options(timeout=15_000)
    with ExitStack() as pages:
        yield visit
    assert problems == []


@pytest.fixture
def page(visit, site):
    return visit(site)
