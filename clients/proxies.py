"""Which proxy the environment names for a server."""

from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

from loomwork.clients.errors import JobError


def proxy_for(url: str) -> str | None:
    """By HTTP_PROXY, HTTPS_PROXY and NO_PROXY, in either case. This machine never needs one."""
    target, proxies = urlsplit(url), getproxies_environment()
    proxy = proxies.get(target.scheme)
    if (
        not proxy
        or _is_direct(target.hostname or "", proxies.get("no", ""))
        or proxy_bypass_environment(target.netloc, proxies)
    ):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    with suppress(ValueError):
        parts = urlsplit(proxy)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return proxy
    # Not quoted, since it may hold a password.
    raise JobError(f"{target.scheme.upper()}_PROXY must be an http:// or https:// URL")


def _is_direct(host: str, no_proxy: str) -> bool:
    """What urllib leaves out: loopback, and ranges such as 10.0.0.0/8."""
    try:
        address = ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    for entry in no_proxy.split(","):
        with suppress(ValueError):
            if address in ip_network(entry.strip(), strict=False):
                return True
    return address.is_loopback or address.is_unspecified
