"""Every request here goes to our own server on loopback; only its headers name other places."""

import pytest
from support.frontends import fetch, request, serving

from pyengine.server.settings import Settings


@pytest.fixture(scope="module")
def guarded(model):
    allowed = {"allowed_hosts": ["Box.invalid"], "allowed_origins": ["https://app.invalid"]}
    with serving(model, api_key="sécret", max_body_bytes=1000, **allowed) as url:
        yield url


KEY = {"Authorization": "Bearer sécret".encode()}


@pytest.mark.parametrize(
    "host", ["0.0.0.0", "::", "", "192.0.2.1", "fe80::1%br-lan", "localhost.invalid"]
)
def test_other_addresses_need_a_key_or_consent(host):
    """Settings are plain data: making them binds nothing."""
    with pytest.raises(ValueError, match="--allow-anyone-without-key"):
        Settings(host=host)
    assert Settings(host=host, api_key="key").host == host
    assert Settings(host=host, allow_anyone_without_key=True).host == host


@pytest.mark.parametrize(
    "setting",
    [
        {"host": "http://localhost"},
        {"host": "localhost:8000"},
        {"allowed_hosts": ["box.invalid:8000"]},
        {"allowed_hosts": ["*"]},
        {"allowed_origins": ["*"]},
        {"allowed_origins": ["app.invalid"]},
        {"allowed_origins": ["https://app.invalid/"]},
    ],
)
def test_a_host_or_origin_that_could_never_match_is_refused(setting):
    with pytest.raises(ValueError, match=r"a host is|an origin is"):
        Settings(**setting)


def test_the_default_is_loopback_and_an_empty_key_is_no_key():
    assert Settings().host == "127.0.0.1"
    with pytest.raises(ValueError, match="empty"):
        Settings(api_key="")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "box.invalid"}, 200),
        ({"Host": "rebound.invalid"}, 403),
        ({"Host": "localhost.rebound.invalid"}, 403),
        ({"Host": "rebound.invalid", "Origin": "http://rebound.invalid"}, 403),
        ({"Host": "["}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "https://app.invalid"}, 200),
        ({"Origin": "https://site.invalid"}, 403),
        ({"Origin": "null"}, 403),
        ({"Authorization": ""}, 401),
        ({"Authorization": "Bearer s"}, 401),
        ({"Authorization": "Basic sécret".encode()}, 401),
    ],
)
def test_host_origin_and_key(guarded, headers, status):
    assert fetch(guarded, "/v1/completions", {"prompt": "hi"}, KEY | headers)[0] == status


def test_a_page_cannot_post_to_a_server_without_a_key(url):
    headers = {"Origin": "https://site.invalid", "Content-Type": "text/plain"}
    assert fetch(url, "/v1/completions", {"prompt": "hi"}, headers)[0] == 403


def test_only_an_allowed_origin_may_read_responses(guarded):
    for origin, granted in [("https://app.invalid",) * 2, ("https://site.invalid", None)]:
        with request(guarded, "/health", headers={"Origin": origin}) as response:
            assert response.headers["Access-Control-Allow-Origin"] == granted


def test_only_the_page_and_health_need_no_key(guarded):
    for path, status in {"/": 200, "/health": 200, "/metrics": 401, "/v1/models": 401}.items():
        with request(guarded, path) as response:
            assert response.status == status


def test_large_bodies_are_refused_whether_declared_or_not(guarded):
    declared = fetch(guarded, "/v1/completions", b"", KEY | {"Content-Length": str(2**40)})
    chunked = fetch(guarded, "/v1/completions", iter([b" " * 600] * 2), KEY)
    assert declared == chunked
    assert declared[0] == 413 and "1,000 bytes" in declared[1]["error"]["message"]
