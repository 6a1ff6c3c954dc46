"""Who may talk to the server."""

import hmac
import ipaddress
import re
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from keras_llm.serving.protocol.refusals import Refusal


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class Access:
    """`hosts` and `origins` are allowed besides this machine's own, and "*" stands for all."""

    api_key: str | None = None
    hosts: Collection[str] = ()
    origins: Collection[str] = ()

    def refusal_of_site(self, headers: Headers) -> Refusal | None:
        """A web page can point its own name at this address, or simply post to it."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        name = re.sub(r":\d*$", "", host)
        if not (is_loopback(name) or {"*", name, host} & {*self.hosts}):
            return Refusal(f"The host {name!r} is not allowed. See --allow-host.", 403)
        is_own = origin in (None, f"http://{host}", f"https://{host}")
        if not (is_own or {"*", origin} & {*self.origins}):
            return Refusal(f"The origin {origin!r} is not allowed. See --allow-origin.", 403)
        return None

    def refusal_of_key(self, headers: Headers) -> Refusal | None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        given = key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        own = self.api_key
        if own is None or any(
            hmac.compare_digest(k.encode("latin-1"), own.encode()) for k in given
        ):
            return None
        return Refusal("The API key is missing or wrong.", 401, code="invalid_api_key")


class Guard:
    """ASGI middleware that checks the host, origin and API key. `open_paths` need no key."""

    def __init__(self, app: ASGIApp, access: Access, open_paths: Collection[str]) -> None:
        self.app, self.access, self.open_paths = app, access, open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None
        if scope["type"] == "http":
            refusal = self.access.refusal_of_site(headers := Headers(scope=scope))
            if not refusal and scope["path"] not in self.open_paths:
                refusal = self.access.refusal_of_key(headers)
        await (refusal.response(scope["path"]) if refusal else self.app)(scope, receive, send)
