"""The chat page in headless Chromium."""

import re
from contextlib import contextmanager

import pytest
from support import real
from support.frontends import metric, serving, wait_until

pytestmark = pytest.mark.oracle

MARKUP = "<img src=x onerror=\"document.title='hit'\"><b>é</b> &amp;"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    # The browser can resolve no name, so it reaches nothing but the server under test.
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=real.program("chromium"), args=flags)


@contextmanager
def chat_page(browser, model, **settings):
    with serving(model, **settings) as url, browser.new_page() as page:
        page.on("pageerror", (errors := []).append)
        page.goto(url)
        yield page
        assert errors == []
        assert all(request.url.startswith(url) for request in page.requests())


def send(page, text):
    """Returns the messages that the page posts."""
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/chat/completions") as posted:
        page.keyboard.press("Enter")
    return [message["content"] for message in posted.value.post_data_json["messages"]]


def test_markup_stays_text_and_the_conversation_is_kept(browser, model):
    with chat_page(browser, model, name=MARKUP, defaults={"schema": [MARKUP]}) as page:
        assert send(page, MARKUP) == [MARKUP]
        page.get_by_text("Send").wait_for()
        assert page.locator("#model, .user, .answer").all_text_contents() == [MARKUP] * 3
        assert (page.locator("img, b").count(), page.title()) == (0, "pyengine")
        assert send(page, "more") == [MARKUP, MARKUP, "more"]
        page.get_by_text("Send").wait_for()
        page.get_by_text("New chat").click()
        assert send(page, "afresh") == ["afresh"]


def test_streaming_shows_its_speed_and_can_be_stopped(browser, model):
    with chat_page(browser, model, defaults={"ignore_eos": True}) as page:
        send(page, "go on")
        page.locator(".speed", has_text="tokens/s").wait_for()
        assert page.locator(".answer").text_content()
        page.get_by_role("button", name="Stop").click()
        page.get_by_role("button", name="Send").wait_for()
        assert re.fullmatch(r".* [\d.]+ tokens/s, stopped", page.locator(".speed").text_content())
        wait_until(lambda: metric(page.url.rstrip("/"), "queue_size") == 0)


def test_it_asks_for_the_key_and_keeps_a_refused_message(browser, model):
    with chat_page(browser, model, api_key="secret", defaults={"schema": ["Hello."]}) as page:
        send(page, "hi")
        assert "API key" in page.locator(".error").text_content()
        assert page.get_by_label("Message").input_value() == "hi"
        page.get_by_label("API key").fill("secret")
        assert send(page, "hi") == ["hi"]
        page.locator(".answer", has_text="Hello.").wait_for()
