"""An HTTP client that submits the forms parsed from console pages, and a Chromium launcher."""

import os
import shutil
from contextlib import contextmanager
from html.parser import HTMLParser

import httpx
import pytest
from selenium import webdriver

from ray_notify.store.keys import create_key

INJECTION_MARKUP = '"><script>alert(1)</script><b id="injected">'


class Page(HTMLParser):
    def __init__(self, response):
        super().__init__()
        self.status, self.html, self.headers = response.status_code, response.text, response.headers
        self.path = response.url.path.removeprefix("/console")
        self.tags, self.forms, self._text_parts, self._current_form = [], {}, [], {}
        self.feed(response.text)
        self.text = " ".join("".join(self._text_parts).split())

    def handle_starttag(self, tag, pairs):
        attributes = dict(pairs)
        self.tags.append((tag, attributes))
        self._text_parts.append(" ")
        if tag == "form":
            self._current_form = {}
        if action := attributes.get("action") or attributes.get("formaction"):
            self.forms.setdefault(action.removeprefix("/console"), self._current_form)
        input_type = attributes.get("type")
        is_unchecked = input_type in ("radio", "checkbox") and "checked" not in attributes
        if tag == "input" and input_type != "file" and not is_unchecked:
            self._current_form[attributes["name"]] = attributes.get("value", "")

    def handle_data(self, data):
        if self.lasttag != "title":  # skip the page title and the tooltips of bars
            self._text_parts.append(data)

    def list_attribute_values(self, attribute):
        return [attributes[attribute] for _, attributes in self.tags if attribute in attributes]


class ConsoleClient:
    def __init__(self, client: httpx.AsyncClient, backend):
        self.client, self._backend = client, backend

    async def get_page(self, path, **query):
        return Page(await self.client.get(f"/console{path}", params=query or None))

    async def submit_form(self, page, action, file=None, **fields):
        data = page.forms[action] | fields
        return Page(await self.client.post(f"/console{action}", data=data, files=file and {"file": file}))

    async def post_form(self, path, **fields):
        """Post `fields` with a valid CSRF token, whether or not a page contains the form."""
        csrf_field = (await self.get_page("/")).forms["/sign-out"]
        return Page(await self.client.post(f"/console{path}", data=csrf_field | fields))

    async def sign_in(self, scope):
        self.secret = await create_key(self._backend, scope, [scope])
        return await self.submit_form(await self.get_page("/sign-in"), "/sign-in", key=self.secret)


@contextmanager
def start_chromium():
    browser_path, driver_path = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser_path and driver_path):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium and chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = browser_path
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    for flag in (
        "headless=new",
        "no-sandbox",  # it cannot start as root otherwise
        "window-size=1280,900",
        "disable-gpu",
        "disable-background-networking",
        "disable-component-update",
        "disable-domain-reliability",
        "disable-sync",
        "no-pings",
        "no-proxy-server",
        "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ):
        options.add_argument(f"--{flag}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SE_OFFLINE", "true")
        patch.setenv("SE_AVOID_STATS", "true")
        with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as chrome:
            yield chrome
