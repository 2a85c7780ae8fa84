"""Authenticates clients, and decides what each may learn about the requests of others.

An API key may be shared, and NAT and proxies merge addresses and connections, so none of these identifies a client.
"""

import functools
import hmac

from aiohttp import HttpVersion11, web
from yarl import URL

from moe.distributed.multihost import is_loopback
from moe.serving.errors import APIError

_PROXY_HEADERS = ("forwarded", "via", "x-real-ip")


@functools.lru_cache(64)
def _is_loopback_url(url: str) -> bool:
    try:
        return is_loopback(URL(url).host or "")
    except ValueError:
        return False


def _encode_header_value(value: str) -> bytes:
    return value.encode(errors="surrogateescape")


def _has_bearer_token(http_request: web.Request, key: str | None) -> bool:
    if not key:
        return False
    scheme, _, token = http_request.headers.get("Authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(_encode_header_value(token), _encode_header_value(key))


class AccessPolicy:
    """The access rules of one server.

    Args:
        api_key: The Bearer token for all paths. If it is None or empty, the server must listen on loopback.
        metrics_key: The Bearer token for all of `/metrics`, or None.
    """

    def __init__(self, api_key: str | None, metrics_key: str | None) -> None:
        self._api_key = api_key
        self._metrics_key = metrics_key

    def get_authentication_error(self, http_request: web.Request) -> APIError | None:
        """Returns a 401 error if `http_request` lacks a valid key for its path, and None if it is authorized.

        A server without an API key returns a 403 error unless the Host and Origin headers are loopback.
        """
        if http_request.path == "/metrics" and _has_bearer_token(http_request, self._metrics_key):
            return None
        if self._api_key:
            if _has_bearer_token(http_request, self._api_key):
                return None
            return APIError(401, "invalid_api_key", "send the server's API key as a Bearer token")
        # A web page in the user's browser can reach loopback, by a cross-origin request or by DNS rebinding.
        host_url = f"//{http_request.headers.get('Host', 'localhost')}"
        origin_url = http_request.headers.get("Origin", "//localhost")
        if _is_loopback_url(host_url) and _is_loopback_url(origin_url):
            return None
        return APIError(403, "forbidden_host", "without MOE_API_KEY, the Host and Origin headers must be loopback")

    def _is_local_client(self, http_request: web.Request) -> bool:
        """Returns whether the server has no API key, and `http_request` shows no sign of a proxy."""
        # Some proxies add no header, and forward in HTTP/1.0.
        if self._api_key or http_request.version < HttpVersion11:
            return False
        header_names = map(str.lower, http_request.headers)
        return not any(name in _PROXY_HEADERS or name.startswith("x-forwarded-") for name in header_names)

    def get_client_id(self, http_request: web.Request) -> bytes | None:
        """Returns a value that only one client's requests have, or None if the client cannot be identified.

        Only a local client is identified. Its id is the Authorization header, which a proxy may have authenticated.
        """
        if not self._is_local_client(http_request):
            return None
        return _encode_header_value(http_request.headers.get("Authorization", ""))

    def can_read_expert_load(self, http_request: web.Request) -> bool:
        """Returns whether the client may read the per-expert counters, whose increments reveal each token's routing."""
        if self._metrics_key:
            return _has_bearer_token(http_request, self._metrics_key)
        return self._is_local_client(http_request)
