"""Which hosts and addresses a submitted tool may reach. Nothing here touches the network."""

import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import urlsplit

from perdure.core.errors import ConfigurationError

FORBIDDEN_NETWORKS = tuple(
    ip_network(network)
    for network in (
        "169.254.0.0/16",  # Link-local, where most clouds serve instance credentials
        "fe80::/10",
        "fd00:ec2::/32",  # AWS
        "fd20:ce::254/128",  # Google Cloud
        "fd00:c1::a9fe:a9fe/128",  # Oracle Cloud
        "192.0.0.192/32",
        "168.63.129.16/32",  # Azure
        "100.100.100.200/32",  # Alibaba Cloud
    )
)
_FORBIDDEN_NAMES = {"metadata.google.internal", "metadata.goog", "instance-data.ec2.internal"}
_CARRY_IPV4 = tuple(map(ip_network, ("::/96", "::ffff:0:0/96", "::ffff:0:0:0/96", "64:ff9b::/32")))


def is_forbidden(host: str) -> bool:
    """Whether a name or an address, in any spelling, is link-local or a metadata service."""
    name = _plain(host)
    return name in _FORBIDDEN_NAMES or any(
        address in network for address in _addresses(name) for network in FORBIDDEN_NETWORKS
    )


def is_loopback(host: str) -> bool:
    """Whether a name or an address, with no port, can only mean this machine."""
    name = _plain(host)
    with suppress(ValueError):
        address = ip_address(name)
        return bool((getattr(address, "ipv4_mapped", None) or address).is_loopback)
    return name == "localhost"


def leads_here(host: str) -> bool:
    """Whether a connection to a host, in any spelling, stays on this machine. One to 0.0.0.0 does."""
    name = _plain(host)
    return name.rpartition(".")[2] == "localhost" or any(
        address.is_loopback or address.is_unspecified for address in _addresses(name)
    )


class HostPatterns:
    """Hosts such as `api.example.com`, `*.example.com`, `localhost:8080` and `*`."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.patterns = (patterns,) if isinstance(patterns, str) else tuple(patterns)
        self._parsed = [_parsed(pattern) for pattern in self.patterns]

    def match(self, host: str, port: int) -> bool:
        name = _plain(host)
        return any(
            allowed_port in (None, port)
            and (name.endswith(allowed[1:]) if allowed.startswith("*") else name == allowed)
            for allowed, allowed_port in self._parsed
        )

    def __str__(self) -> str:
        return ", ".join(self.patterns) or "none"


def _parsed(pattern: str) -> tuple[str, int | None]:
    text = pattern.strip()
    with suppress(ValueError):
        return str(ip_address(text)), None
    with suppress(ValueError):
        url = urlsplit(text if "://" in text else f"//{text}")
        host = _plain(url.hostname or "")
        well_formed = host == "*" or not any(mark in host.removeprefix("*.") for mark in "*, ")
        if host and well_formed and url.path in ("", "/") and not url.username:
            return host.encode("idna").decode(), url.port or {"http": 80, "https": 443}.get(url.scheme)
    raise ConfigurationError(
        f"{pattern!r} is not a host pattern. Write api.example.com, *.example.com or localhost:8080."
    )


def _plain(host: str) -> str:
    return host.strip("[]").rstrip(".").lower()


def _addresses(host: str) -> Iterator[IPv4Address | IPv6Address]:
    """The address that a host spells, and any IPv4 address wrapped in it."""
    try:
        address = ip_address(host.partition("%")[0])
    except ValueError:
        with suppress(OSError, ValueError):
            yield IPv4Address(socket.inet_aton(host))  # Decimal, octal, hex and short forms
        return
    yield address
    if isinstance(address, IPv6Address):
        if any(address in network for network in _CARRY_IPV4):
            yield IPv4Address(address.packed[-4:])
        yield from filter(None, (address.sixtofour, *(address.teredo or ())))
