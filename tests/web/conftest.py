import contextlib

import pytest
from playwright.sync_api import expect

from nvml import Driver, G
from page import Web, chromium

expect.set_options(timeout=30_000)


@pytest.fixture
def server(shared, nvml_library):
    """A shared spool with three stand-in cards, and a running daemon."""
    shared.driver = Driver(shared.scratch / "driver")
    shared.driver.set(cards=[(16 * G, 0, 0)] * 3)
    shared.env |= {"LD_LIBRARY_PATH": str(nvml_library), "NVML_STAND_IN": str(shared.driver.path)}
    return shared.configure(cpus=8).start()


@pytest.fixture
def alice(server):
    return server.user("alice")


@pytest.fixture
def bob(server):
    return server.user("bob")


@pytest.fixture
def browse(server):
    """Opens a view of a user's own ``spoolctl web`` in Chromium. All pages share one profile, as a person's tabs do.

    The test fails if a page raises, breaks its content policy, opens an alert, or fetches from anywhere else.
    """
    faults, webs = [], {}
    with contextlib.ExitStack() as stack:
        profile = stack.enter_context(chromium()).new_context(viewport={"width": 1280, "height": 800})

        def browse(user, path="/"):
            if user.name not in webs:
                webs[user.name] = stack.enter_context(Web(user))
            page, web = profile.new_page(), webs[user.name]
            page.web = web
            page.on("pageerror", lambda error: faults.append(error))
            page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
            page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
            page.on("request", lambda asked: asked.url.startswith(web.origin) or faults.append(asked.url))
            page.goto(web.at(path))
            return page

        yield browse
    assert not faults
