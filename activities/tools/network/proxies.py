"""The one rule for which proxy, if any, a request to a model, an HTTP tool or an MCP server goes through.

A request to this machine never uses a proxy, which could not reach it and must not see its keys. Any other
follows `HTTP_PROXY` or `HTTPS_PROXY`, by its scheme, and else `ALL_PROXY`, unless `NO_PROXY` names its
host. Lower-case variables win. Without any, the system's settings apply on macOS and Windows.
"""

import base64
import re
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from ipaddress import ip_address, ip_network
from urllib.parse import SplitResult, quote, unquote, urlsplit
from urllib.request import getproxies

from perdure.activities.redaction import remember
from perdure.activities.tools.network.addresses import leads_here
from perdure.core.errors import ConfigurationError

_SETTING = re.compile(r"(?:(?P<scheme>\w+)://)?(?:(?P<login>.*)@)?(?P<host>[^@]*?)/?", re.DOTALL)


@dataclass(frozen=True)
class Proxy:
    """A proxy. As text it names its address and its variable, and never its password."""

    url: str = field(repr=False)
    """With any user and password, for a client's `proxy=`."""
    address: str
    variable: str

    def __str__(self) -> str:
        return f"the proxy {self.address}, which {self.variable} sets"


def proxy_for(url: str) -> Proxy | None:
    """The proxy for a URL, or None to connect directly. Raises `ConfigurationError` if it is unusable."""
    target = urlsplit(url)
    if leads_here(target.hostname or ""):
        return None
    settings = getproxies()
    kind = next((kind for kind in (target.scheme, "all") if settings.get(kind, "").strip()), None)
    if kind is None or any(
        _exempts(entry, target) for entry in re.findall(r"[^,\s]+", settings.get("no", ""))
    ):
        return None
    return _proxy(settings[kind].strip(), f"{kind.upper()}_PROXY")


def _exempts(entry: str, target: SplitResult) -> bool:
    """Whether an entry of `NO_PROXY` covers a URL: `*`, a network, or a domain with any port."""
    host = (target.hostname or "").rstrip(".")
    with suppress(ValueError):
        return ip_address(host) in ip_network(entry.strip("[]"), strict=False)
    with suppress(ValueError):
        named = urlsplit(entry if "://" in entry else f"//{entry}")
        domain = (named.hostname or "").strip("*.").encode("idna").decode()
        port = target.port or (443 if target.scheme == "https" else 80)
        if domain and named.scheme in ("", target.scheme) and named.port in (None, port):
            return f".{host.encode('idna').decode()}".endswith(f".{domain}")
    return entry == "*"


def _proxy(setting: str, variable: str) -> Proxy:
    parts = _SETTING.fullmatch(setting)
    assert parts is not None
    scheme, login = (parts["scheme"] or "http").lower(), ""
    if parts["login"]:
        # People leave `#`, `/` and `@` in a password unescaped, and a URL parser's error would quote it.
        user, _, password = map(unquote, parts["login"].partition(":"))
        remember(password or user)
        remember(base64.b64encode(f"{user}:{password}".encode(errors="replace")).decode())
        login = f"{quote(user, safe='', errors='replace')}:{quote(password, safe='', errors='replace')}@"
    if scheme in ("socks5", "socks5h") and not find_spec("socksio"):
        raise ConfigurationError(
            f"{variable} names a SOCKS proxy. Run `pip install socksio`, or add the host to NO_PROXY."
        )
    with suppress(ValueError):
        address = urlsplit(f"{scheme}://{parts['host']}")
        if scheme in ("http", "https", "socks5", "socks5h") and address.hostname and address.port != 0:
            return Proxy(f"{scheme}://{login}{address.netloc}", f"{scheme}://{address.netloc}", variable)
    raise ConfigurationError(f"{variable} is not a proxy's address, such as http://proxy.example.com:3128.")
