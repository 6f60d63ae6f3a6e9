"""A report in a real Chromium."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright
from support import program


@contextmanager
def opened(path, **options):
    """Fails on any console error, dialog, or request for anything but the file itself."""
    troubles = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        page = browser.new_page(**options)
        page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
        page.on("pageerror", troubles.append)
        page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url != path.as_uri() and troubles.append(request.url))
        page.goto(path.as_uri())
        yield page
        browser.close()
    assert troubles == []
