"""The origins of the web pages that may call the server."""

from urllib.parse import urlsplit

from paddle_infer.errors import RequestError

ANY_ORIGIN = "*"

_DEFAULT_PORTS = {"http": 80, "https": 443}


def checked_origins(origins: object) -> tuple[str, ...]:
    """Spells each as a browser does in its Origin header, since the two are compared as text."""
    listed = [origins] if isinstance(origins, str) else origins
    if not isinstance(listed, list | tuple) or not all(isinstance(each, str) for each in listed):
        raise RequestError(f"allow_origins must be a list such as ['http://localhost:3000'], not {origins!r}.")
    return tuple(_checked_origin(origin.strip()) for each in listed for origin in each.split(","))


def _checked_origin(origin: str) -> str:
    if origin == ANY_ORIGIN:
        return origin
    if origin == "null" or origin.startswith("file:"):
        raise RequestError(
            "A page that is opened as a file has the origin null, which any web site can claim too. Serve the page, "
            "as with `python -m http.server 3000`, and allow http://localhost:3000."
        )
    refusal = RequestError(
        f"{origin!r} is not an origin. Give a page's scheme, host and port, as in http://localhost:3000, or * alone "
        "for every page."
    )
    try:
        url = urlsplit(origin)
        host, port = (url.hostname or "").encode("idna").decode(), url.port
    except ValueError:
        raise refusal from None
    if not url.scheme or not host or any(sign in url.netloc for sign in "*@ "):
        raise refusal
    host = f"[{host}]" if ":" in host else host
    spelt = f"{url.scheme}://{host}" + ("" if port in (None, _DEFAULT_PORTS.get(url.scheme)) else f":{port}")
    if url.path.strip("/") or url.query or url.fragment:
        raise RequestError(f"{origin!r} is one page, but a browser tells the server only its origin. Give {spelt}.")
    return spelt
