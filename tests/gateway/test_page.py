"""The page at /ui, in Chromium."""

import http.server
import shutil
import threading
from contextlib import contextmanager

import pytest

from ray_ckpt.pool.placement import GPU_RESERVE
from tests.support.gateway import Gateway, key_entry, on_gpu, small

pytestmark = pytest.mark.long

MARKUP = "<img src=x onerror=alert(1)> <b>bold</b>"
PHONE = {"width": 360, "height": 740}


@pytest.fixture(scope="module")
def playwright():
    from playwright import sync_api

    sync_api.expect.set_options(timeout=60_000)
    return sync_api


@pytest.fixture(scope="module")
def browser(playwright):
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


@contextmanager
def page_of(browser, gateway, **settings):
    """Fails if the page calls anything but the gateway, throws, or opens a dialog."""
    with browser.new_context(**settings) as context:
        page = context.new_page()
        problems = []
        page.on("request", lambda it: it.url.startswith(gateway.url) or problems.append(it.url))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: problems.append(dialog))
        page.goto(f"{gateway.url}/ui")
        yield page
        assert problems == []


def tab_to(page, target):
    for _ in range(30):
        if target.evaluate("it => it === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail(f"The keyboard does not reach {target}")


def test_an_administrator_works_by_keyboard(simulated, folder, browser, playwright):
    expect = playwright.expect
    simulated.equip(capacity=GPU_RESERVE + (120 << 20))
    failing = {"command": ["sh", "-c", f"echo '{MARKUP}'; exit 1"], "port": 1, "gpus": 0}
    models = {"a": on_gpu("a", 64), "<i>b": on_gpu("b", 64), "failing": failing}
    keys = {"operations": key_entry("admin", admin=True), "search": key_entry("a", models="a")}
    with (
        Gateway(folder, {"models": models, "keys": keys}) as gateway,
        page_of(browser, gateway) as page,
    ):

        def enter_key(key):
            expect(page.get_by_label("API key")).to_be_focused()
            page.keyboard.type(f"{key}\n")

        def press(name):
            tab_to(page, page.get_by_role("button", name=name, exact=True))
            page.keyboard.press("Enter")

        def row(name):
            heading = page.get_by_role("heading", name=name, exact=True)
            return page.locator("#models li").filter(has=heading)

        enter_key("wrong")
        expect(page.locator("#notice")).to_contain_text("does not accept")
        enter_key("admin")
        expect(row("a")).to_contain_text("stopped")

        press("Load a")
        expect(row("a")).to_contain_text("Why it started cold: there is no snapshot yet")
        expect(page.get_by_role("button", name="Load a", exact=True)).to_be_focused()
        expect(page.locator("#memory")).to_contain_text("a ")
        press("Load <i>b")
        expect(row("<i>b").locator(".state")).to_have_text("awake")
        expect(page.locator("#memory")).to_contain_text("<i>b ")
        expect(page.locator(".track").first.locator(".waiting").first).to_be_attached()
        press("Unload <i>b")
        expect(row("<i>b").locator(".state")).to_have_text("asleep")
        press("Load failing")
        expect(row("failing")).to_contain_text(MARKUP)

        for label in ("The model whose log is shown", "The model to chat with"):
            tab_to(page, page.get_by_label(label))
            page.keyboard.type("a")
        tab_to(page, page.get_by_label("Your message"))
        page.keyboard.type(f"{MARKUP}\n")
        expect(page.locator("#messages")).to_contain_text(f"says {MARKUP}")
        expect(page.locator("#log")).to_contain_text(f"says {MARKUP}")
        assert page.locator("img").count() == page.get_by_text("bold", exact=True).count() == 0

        press("Change key")
        enter_key("a")
        expect(page.locator("#models li")).to_have_count(1)
        expect(page.locator("#log")).to_contain_text("needs the administrator's key")
        expect(page.get_by_role("button", name="Load a")).to_have_count(0)
        expect(page.locator("#messages")).to_be_empty()


def test_a_phone_needs_no_key_on_a_gateway_that_has_none(folder, browser, playwright):
    name = "an-organisation/a-model-with-a-very-long-name-that-has-no-place-to-break-Instruct"
    with (
        Gateway(folder, {"models": {name: small("a")}}) as gateway,
        page_of(browser, gateway, viewport=PHONE, has_touch=True) as page,
    ):
        page.get_by_role("button", name=f"Load {name}", exact=True).tap()
        playwright.expect(page.locator("#log")).to_contain_text("is listening")
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]

        gateway.process.kill()
        playwright.expect(page.locator("#notice")).to_contain_text("out of date")


def test_another_page_may_call_only_if_its_origin_is_allowed(folder, browser):
    other = http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
    threading.Thread(target=other.serve_forever, daemon=True).start()
    origin = f"http://127.0.0.1:{other.server_port}"
    config = {"models": {"a": small("a")}}
    fetch = """url => fetch(url, {
        method: "POST", body: '{"model": "a"}', headers: {"X-Ray-Ckpt-Page": "1"}
    }).then(answer => answer.status, () => "blocked")"""
    with other, Gateway(folder, config) as gateway, browser.new_page() as page:
        page.goto(origin)
        assert page.evaluate(fetch, f"{gateway.url}/v1/completions") == "blocked"
        gateway.reload({**config, "allowed_origins": origin})
        assert page.evaluate(fetch, f"{gateway.url}/v1/completions") == 200
        assert page.evaluate(fetch, f"{gateway.url}/admin/unload/a") == 403
        other.shutdown()
