"""The HTML that the page takes from the server, read by Python's own parser."""

from html.parser import HTMLParser

import pytest
from support.frontends import fetch
from support.markup import HOSTILE

from pyengine.server.page.markdown import MAX_CHARACTERS

TAGS = {"p", "br", "a", "pre", "code", "table", "thead", "tbody", "tr", "th", "td", "em"}


@pytest.mark.parametrize("markdown", HOSTILE)
def test_nothing_in_it_runs_or_loads(url, markdown):
    elements = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: elements.append((tag, dict(attributes)))
    parser.feed(fetch(url, "/markdown", {"markdown": markdown})[1]["html"])
    assert elements
    for tag, attributes in elements:
        assert tag in TAGS
        assert attributes.keys() <= {"class", "href", "title", "target", "rel"}
        assert tag != "a" or attributes["href"].startswith("https://")


def test_a_text_has_a_limit(url):
    assert fetch(url, "/markdown", {"markdown": "a" * (MAX_CHARACTERS + 1)})[0] == 400
