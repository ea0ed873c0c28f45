"""Pages in a browser may call the server only from the origins that it was given."""

import contextlib

import pytest

from paddle_infer import Engine, RequestError
from paddle_infer.cli.serve import SERVER_FLAGS
from paddle_infer.serving.listener import announce
from paddle_infer.serving.settings import ServerSettings
from tests.support.server import CHAT, MODEL, LocalServer, user

PAGE, OTHER = "http://localhost:3000", "http://localhost:3001"
ALLOWED = "access-control-allow-origin"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
BODY = {"messages": user("Hi"), "max_tokens": 2}


def from_page(server, origin, body=None, headers=PREFLIGHT):
    connection = server.start(CHAT, body, "POST" if body else "OPTIONS", {"Origin": origin} | headers)
    with contextlib.closing(connection):
        response = connection.getresponse()
        response.read()
        return response.status, response.headers


def test_no_page_is_allowed_by_default(server):
    assert from_page(server, PAGE)[0] == 405
    assert ALLOWED not in from_page(server, PAGE)[1] and ALLOWED not in from_page(server, PAGE, BODY, {})[1]


def test_an_allowed_page_reads_answers_streams_and_errors_and_still_needs_the_key(folder):
    with LocalServer(Engine.from_pretrained(folder), api_key="sesame", allow_origins=[PAGE]) as server:
        status, headers = from_page(server, PAGE)
        assert (status, headers[ALLOWED]) == (200, PAGE) and "x-stainless-os" in headers["access-control-allow-headers"]
        for body, key, expected in (
            (BODY, server.headers, 200),
            (BODY | {"stream": True}, server.headers, 200),
            (BODY | {"max_tokens": -1}, server.headers, 400),
            (BODY, {}, 401),
        ):
            status, headers = from_page(server, PAGE, body, key)
            assert (status, headers[ALLOWED]) == (expected, PAGE) and "access-control-allow-credentials" not in headers
        assert ALLOWED not in from_page(server, OTHER)[1]
        assert ALLOWED not in from_page(server, OTHER, BODY, server.headers)[1]


def test_origins_are_spelt_as_a_browser_sends_them():
    given = ["HTTP://LocalHost:3000/", "https://a.example:443, http://[::1]:80", "https://bücher.example", "*"]
    expected = (PAGE, "https://a.example", "http://[::1]", "https://xn--bcher-kva.example", "*")
    assert SERVER_FLAGS.build(allow_origin=given).settings(MODEL).allow_origins == expected
    assert SERVER_FLAGS.build().settings(MODEL).allow_origins == ()
    assert ServerSettings(MODEL, allow_origins=PAGE).allow_origins == (PAGE,)


@pytest.mark.parametrize(
    ("origin", "remedy"),
    [
        *((each, "scheme, host and port") for each in ("", "localhost:3000", "https://*.a.example", "http://a:port")),
        (f"{PAGE}/chat.html", f"Give {PAGE}"),
        ("null", "Serve the page"),
        (3000, "must be a list"),
    ],
)
def test_what_no_browser_would_send_is_refused(origin, remedy):
    with pytest.raises(RequestError, match=remedy):
        ServerSettings(MODEL, allow_origins=[origin])


@pytest.mark.parametrize("key", [None, "sesame"])
def test_allowing_every_page_without_a_key_is_warned_of(capsys, key):
    announce("127.0.0.1", 8000, ServerSettings(MODEL, key, allow_origins=["*"]))
    assert ("Any web page" in capsys.readouterr().err) == (key is None)
