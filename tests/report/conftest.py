import json
import os
import shutil

import pytest
from selenium import webdriver


@pytest.fixture(scope="session")
def browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in ("headless", "no-sandbox", "disable-dev-shm-usage", "window-size=1300,900"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        yield chromium


@pytest.fixture
def opened(browser):
    """Opens a report. Afterwards, the console must be empty and nothing else may have loaded."""
    addresses = []

    def opened(report):
        addresses.append(report.file.as_uri())
        browser.get(addresses[-1])
        return browser

    browser.get_log("performance")
    yield opened
    events = (json.loads(entry["message"])["message"] for entry in browser.get_log("performance"))
    urls = [
        e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"
    ]
    assert [url for url in urls if not url.startswith("data:")] == addresses
    assert browser.get_log("browser") == []
