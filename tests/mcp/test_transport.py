from contextlib import contextmanager

import pytest
from starlette.requests import Request
from starlette.responses import Response

from tests.fakes.loopback import serve
from vault.egress.client import EgressError
from vault.mcp.transport import MAX_REDIRECTS, open_following, resolve_endpoint
from vault.urls import parse_url

pytestmark = pytest.mark.anyio


@contextmanager
def redirecting(redirects):
    """Yields the base URL, and the list of requests that the server has seen."""
    seen = []

    async def app(scope, receive, send):
        if scope["type"] == "http":
            request = Request(scope, receive)
            seen.append((request.method, scope["path"], request.headers["proof"], await request.body()))
            status, location = redirects.get(scope["path"], (200, ""))
            await Response(None, status, {"Location": location})(scope, receive, send)

    with serve(app) as base:
        yield base, seen


async def post(egress, url):
    final, response = await open_following(
        egress, "POST", parse_url(url), headers=lambda hop: [("Proof", hop.path)], body=b"{}"
    )
    response.close()
    return final.text, response.status


@pytest.mark.parametrize("status", [307, 308])
async def test_same_origin_redirect_repeats_the_request_with_fresh_headers(egress, status):
    with redirecting({"/mcp": (status, "mcp/?a=1#top")}) as (base, seen):
        assert await post(egress, f"{base}/mcp") == (f"{base}/mcp/?a=1", 200)
    assert seen == [("POST", path, path, b"{}") for path in ("/mcp", "/mcp/")]


@pytest.mark.parametrize(
    ("status", "location", "problem"),
    [
        *[(status, "/next", f"HTTP {status}") for status in (300, 301, 302, 303)],
        (307, "{other}/next?canary", "another origin"),
        (308, "//{other_host}/next", "another origin"),
        (307, "https://{own_host}/next", "another origin"),
        (307, "http://{own_host}@{other_host}/", "valid Location"),
        (307, "http://[", "valid Location"),
        (307, "", "valid Location"),
    ],
)
async def test_any_other_redirect_is_refused(egress, status, location, problem):
    redirects = {}
    with redirecting({}) as (other, leaked), redirecting(redirects) as (base, seen):
        redirects["/mcp"] = status, location.format(other=other, other_host=other[7:], own_host=base[7:])
        with pytest.raises(EgressError, match=problem) as caught:
            await post(egress, f"{base}/mcp")
    assert (len(seen), leaked) == (1, [])
    assert "canary" not in str(caught.value)


async def test_redirects_are_bounded(egress):
    last = MAX_REDIRECTS + 1
    with redirecting({f"/{n}": (307, f"/{n + 1}") for n in range(last)}) as (base, _):
        assert await post(egress, f"{base}/1") == (f"{base}/{last}", 200)
        with pytest.raises(EgressError, match="more than"):
            await post(egress, f"{base}/0")


STREAM = parse_url("https://mcp.example/v1/sse?key=1")


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"/messages/?session_id=a%2Fb", "https://mcp.example/messages/?session_id=a%2Fb"),
        (b"messages ", "https://mcp.example/v1/messages"),
        (b"?session=1", "https://mcp.example/v1/sse?session=1"),
        (b"https://MCP.example:443/m", "https://MCP.example:443/m"),
    ],
)
def test_endpoint_is_resolved_against_its_stream(data, expected):
    assert resolve_endpoint(STREAM, data).text == expected


@pytest.mark.parametrize(
    "data",
    [
        b"http://mcp.example/m",
        b"https://mcp.example:8443/m",
        b"https://a.mcp.example/m",
        b"//other.example/m",
        b"/\\other.example/m",
        b"https://mcp.example@other.example/m",
        b"/\xff",
        b"",
    ],
)
def test_endpoint_anywhere_else_is_refused(data):
    with pytest.raises(EgressError):
        resolve_endpoint(STREAM, data)
