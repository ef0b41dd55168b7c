"""Tests the console in Chromium. A thread drives the browser, because the system runs on the test's event loop."""

import asyncio

from selenium.common import WebDriverException
from selenium.webdriver.support.wait import WebDriverWait

from ray_notify.store.keys import create_key
from tests.console.support import start_chromium


class Browser:
    def __init__(self, driver):
        self.driver = driver
        self.wait_until = WebDriverWait(driver, 30, 0.05, [WebDriverException]).until

    def find_element(self, selector):
        return self.wait_until(lambda driver: driver.find_element("css selector", selector))

    def fill_fields(self, **fields):
        for name, text in fields.items():
            self.find_element(f"[name='{name}']").send_keys(text)

    def click_label(self, label):
        path = f"//*[self::a or self::button][normalize-space()='{label}' or b='{label}']"
        self.wait_until(lambda driver: driver.find_element("xpath", path).click() or True)

    def wait_for_text(self, text):
        script = "return document.body.innerText"
        self.wait_until(
            lambda driver: text in " ".join(driver.execute_script(script).split()), f"no {text!r}"
        )

    def wait_for_email_text(self, text):
        self.driver.switch_to.frame(self.find_element("iframe.email-frame"))
        self.driver.switch_to.frame(self.find_element("iframe[srcdoc]"))
        self.wait_for_text(text)
        # The email's inline styles apply.
        assert self.find_element(".button").value_of_css_property("display") == "inline-block"
        assert self.driver.execute_script("return origin") == "null"
        self.driver.switch_to.default_content()


def run_campaign(url, key, file):
    with start_chromium() as driver:
        browser = Browser(driver)
        driver.get(f"{url}/console/campaigns")
        browser.fill_fields(key=key + "\n")
        browser.click_label("New campaign")
        browser.click_label("offer")
        browser.fill_fields(name="spring", file=str(file), canary="30")
        browser.click_label("Preview and dry run")
        browser.wait_for_text("Reach 20 of 20")
        browser.wait_for_text("line 22: no user has this id")
        browser.wait_for_email_text("Take 35% off")

        browser.click_label("Launch…")
        browser.click_label("Launch")
        browser.click_label("Pause")
        browser.wait_for_text("spring paused")
        browser.click_label("Resume")
        browser.wait_for_text("spring running")
        browser.click_label("Approve the rest")
        browser.click_label("Approve")
        browser.wait_for_text("spring finished")
        browser.wait_for_text("Total 20 Sent 20")

        browser.click_label("Inbox")
        browser.wait_for_text("Simulated inbox")
        browser.wait_for_email_text("Take 35% off")
        browser.click_label("Live")
        # A rate needs two readings, so a line proves that the page has polled.
        browser.find_element("[data-chart=sent] path.line")
        assert driver.get_log("browser") == []


async def test_a_campaign_from_upload_to_results(system, api, tmp_path):
    users = await system.create_users(18)
    users += [await system.create_user(email=f"reader{n}@example.com") for n in range(2)]
    file = tmp_path / "spring.csv"
    file.write_text("id,percent\n" + "".join(f"{id},35\n" for id in [*users, "nobody"]))
    key = await create_key(system.backend, "marketing", ["admin"])
    await asyncio.to_thread(run_campaign, str(api.base_url), key, file)
    assert (system.simulator.count("ios"), system.simulator.count("email")) == (18, 2)
