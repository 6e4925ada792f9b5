"""The chat page in headless Chromium. $PYENGINE_SCREENSHOTS names a folder for pictures of it."""

import base64
import io
import os
import re
from contextlib import contextmanager

import pytest
from support import real
from support.frontends import metric, serving, wait_until
from support.markup import HOSTILE
from support.models import CHATML
from support.pictures import drawing, tiny_seeing_model

import pyengine
from pyengine.server.registry import Registry
from pyengine.server.served import Served

pytestmark = pytest.mark.oracle

MARKUP = "<img src=x onerror=\"document.title='hit'\"><b>é</b> &amp;"
CODE = 'with open("notes.txt", encoding="utf-8") as file:\n    print(file.read())  # all at once'
ANSWER = f"""## Reading a file

Use `open` in a **with** block, as [the manual](https://manual.invalid/) shows:

```python
{CODE}
```

1. The file is closed for you.
2. Name the encoding.

| Method | Gives | Lines |
|---|---|--:|
| `read` | One string | all |
| `readline` | The next line | 1 |"""
SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 800}},
    "phone": {
        "viewport": {"width": 375, "height": 720},
        "is_mobile": True,
        "has_touch": True,
        "color_scheme": "dark",
    },
}


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    # The browser can resolve no name, so it reaches nothing but the server under test.
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=real.program("chromium"), args=flags)


@pytest.fixture(params=SCREENS)
def screen(request):
    return SCREENS[request.param]


@contextmanager
def chat_page(browser, models, screen=SCREENS["desktop"], **settings):
    permissions = ["clipboard-read", "clipboard-write"]
    with (
        serving(models, **settings) as url,
        browser.new_page(permissions=permissions, **screen) as page,
    ):
        page.on("pageerror", (errors := []).append)
        page.on("request", (requests := []).append)
        page.on("console", (logged := []).append)
        page.goto(url)
        page.locator("option, #lock:visible").first.wait_for(state="attached")
        yield page
        assert errors == []
        assert all(request.url.startswith((url, "data:")) for request in requests)
        assert not any("Content Security Policy" in message.text for message in logged)


def post(page, text):
    """Returns the request that the page makes."""
    page.get_by_label("Message", exact=True).fill(text)
    with page.expect_request("**/chat/completions") as posted:
        page.get_by_role("button", name="Send").click()
    return posted.value.post_data_json


def send(page, text):
    """Returns the messages that the page posts, once their reply has ended."""
    messages = post(page, text)["messages"]
    page.get_by_role("button", name="Send").wait_for()
    return [message["content"] for message in messages]


def reload(page):
    page.evaluate("store('readonly').then(chats => settled(chats.count()))")  # saves come first
    page.reload()
    page.locator("option").first.wait_for(state="attached")


def check_layout(page, name):
    """Nothing is wider than the screen, and the box for a message is in sight."""
    assert page.evaluate(
        "[document.documentElement, $('scroller')].every(e => e.scrollWidth <= e.clientWidth)"
    )
    box = page.locator("form").bounding_box()
    assert box["y"] + box["height"] <= page.viewport_size["height"]
    if folder := os.environ.get("PYENGINE_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}-{page.viewport_size['width']}.png")


def test_markdown_is_rendered_and_can_be_copied(browser, model, screen):
    with chat_page(browser, model, screen, name="talk", defaults={"schema": [ANSWER]}) as page:
        check_layout(page, "empty")
        send(page, "How do I read a file in Python?")
        for selector in ("h2", "strong", "li", "td.right", "pre", "a[rel~=noopener]"):
            assert page.locator(f".answer {selector}").count()
        page.get_by_label("Copy the code").click()
        page.get_by_text("Copied").wait_for()
        assert page.evaluate("navigator.clipboard.readText()") == CODE
        # A page that came over plain HTTP from another machine has no `clipboard`.
        page.evaluate("window.kept = navigator.clipboard; delete Navigator.prototype.clipboard")
        page.get_by_label("Copy the reply").click()
        assert page.evaluate("kept.readText()") == ANSWER
        check_layout(page, "markdown")


def test_hostile_text_neither_runs_nor_loads(browser, model, screen):
    text = "\n\n".join(HOSTILE)
    with chat_page(browser, model, screen, name=MARKUP, defaults={"schema": [text]}) as page:
        assert send(page, MARKUP) == [MARKUP]
        for _ in range(2):
            page.locator(".answer table").wait_for()
            assert page.locator("#model, .user").all_text_contents() == [MARKUP] * 2
            assert page.locator("#log :is(img, b, script, style, svg, iframe, meta)").count() == 0
            links = page.locator("#log a").evaluate_all("all => all.map(link => link.protocol)")
            assert (set(links), page.title()) == ({"https:"}, "pyengine")
            reload(page)
        page.locator(".answer table").wait_for()
        check_layout(page, "hostile")


def test_the_chat_its_system_message_and_its_model_survive_a_reload(browser, model, screen):
    registry = Registry([Served(name, model.info, model=model) for name in ("talk", "other")])
    with chat_page(browser, registry, screen, defaults={"schema": ["*Hi*"]}) as page:
        page.get_by_label("Model").select_option("other")
        page.get_by_role("button", name="System").click()
        page.get_by_label("System message").fill("Be brief.")
        assert send(page, "one") == ["Be brief.", "one"]
        check_layout(page, "system")
        page.get_by_label("Message", exact=True).fill("half a")
        reload(page)
        assert page.get_by_label("Message", exact=True).input_value() == "half a"
        page.locator(".answer em").wait_for()
        assert send(page, "two") == ["Be brief.", "one", "*Hi*", "two"]
        with page.expect_request("**/chat/completions") as again:
            page.get_by_role("button", name="Try again").click()
        request = again.value.post_data_json
        assert (request["model"], len(request["messages"])) == ("other", 4)
        assert page.locator(".user").all_text_contents() == ["one", "two"]
        page.get_by_text("New chat").click()
        reload(page)
        assert send(page, "afresh") == ["Be brief.", "afresh"]


def test_reasoning_is_folded(browser, folder):
    with (
        pyengine.load(folder, threads=1, chat_template=CHATML + "<think>") as model,
        chat_page(browser, model, defaults={"max_tokens": 12, "seed": 1}) as page,
    ):
        send(page, "hi")
        thoughts = page.locator(".reasoning p")
        assert thoughts.text_content() == model.chat("hi", max_tokens=12, seed=1).reasoning
        assert not thoughts.is_visible()
        page.get_by_text("Reasoning").click()
        assert thoughts.is_visible()
        check_layout(page, "reasoning")


def test_a_chat_that_outgrows_the_context_says_so(browser, folder):
    with (
        pyengine.load(folder, threads=1, context_length=256) as model,
        chat_page(browser, model, defaults={"schema": ["Yes."]}) as page,
    ):
        for _ in range(3):
            send(page, "x y " * 25)
        assert "oldest messages no longer fit" in page.locator(".speed").last.text_content()


def test_streaming_shows_its_speed_and_can_be_stopped(browser, model):
    with chat_page(browser, model, defaults={"ignore_eos": True}) as page:
        page.get_by_label("Message", exact=True).fill("go on")
        page.keyboard.press("Enter")
        page.locator(".speed", has_text="tokens/s").wait_for()
        assert page.locator(".answer").text_content()
        page.get_by_role("button", name="Stop").click()
        page.get_by_role("button", name="Send").wait_for()
        assert re.fullmatch(r".* [\d.]+ tokens/s · stopped", page.locator(".speed").text_content())
        wait_until(lambda: metric(page.url.rstrip("/"), "queue_size") == 0)


def test_it_asks_for_the_key_and_keeps_a_refused_message(browser, model):
    with chat_page(browser, model, api_key="secret", defaults={"schema": ["Hello."]}) as page:
        send(page, "hi")
        assert "API key" in page.get_by_role("alert").text_content()
        assert page.get_by_label("Message", exact=True).input_value() == "hi"
        check_layout(page, "key")
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Enter")
        page.locator("#lock").wait_for(state="hidden")
        assert send(page, "hi") == ["hi"]
        reload(page)
        page.locator(".answer p", has_text="Hello.").wait_for()


def test_a_photo_is_sent_upright_and_small_and_is_kept(browser, model, screen, tmp_path):
    from PIL import Image

    sideways = Image.Exif()
    sideways[0x0112] = 6
    drawing().resize((4032, 3024)).save(tmp_path / "photo.jpg", exif=sideways)
    with pyengine.load(tiny_seeing_model("smolvlm", tmp_path / "see"), threads=1) as seeing:
        models = [Served("talk", model.info, model=model), Served("see", seeing.info, model=seeing)]
        with chat_page(browser, Registry(models), screen, defaults={"schema": ["Art."]}) as page:
            assert not page.get_by_label("Add a picture").is_visible()
            page.get_by_label("Model").select_option("see")
            with page.expect_file_chooser() as choosing:
                page.get_by_label("Add a picture").click()
            choosing.value.set_files(tmp_path / "photo.jpg")
            page.get_by_label("Remove the picture").wait_for()
            [[picture, _]] = send(page, "What is this?")
            sent = base64.b64decode(picture["image_url"]["url"].partition(",")[2])
            assert Image.open(io.BytesIO(sent)).size == (1536, 2048)
            reload(page)
            page.locator(".answer p", has_text="Art.").wait_for()
            assert page.get_by_alt_text("Your picture").is_visible()
            check_layout(page, "picture")
