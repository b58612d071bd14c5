"""Work out which Temporal to use, from Temporal's own variables and profiles."""

import os
import re
from dataclasses import dataclass, field

from temporalio.envconfig import ClientConfigProfile
from temporalio.service import TLSConfig

from perdure.activities.redaction import remember, scrub_error
from perdure.activities.tools.network.addresses import is_loopback
from perdure.core.base import tidy
from perdure.core.errors import ConfigurationError
from perdure.worker.settings import Settings

_ADDRESS = re.compile(
    r"((?P<scheme>https?|grpcs?)://)?(?P<host>[\w.-]+|\[[0-9a-f:.]+\])(:(?P<port>\d{1,5}))?/?", re.IGNORECASE
)


@dataclass(frozen=True)
class TemporalTarget:
    """A Temporal server's address and credentials. An empty address means the embedded server."""

    address: str = ""
    namespace: str = "default"
    api_key: str | None = field(default=None, repr=False)
    tls: bool | TLSConfig = field(default=False, repr=False)
    metadata: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def is_local(self) -> bool:
        """Whether the server is on this machine's loopback."""
        return not self.address or is_loopback(self.address.rpartition(":")[0])

    @property
    def ui_url(self) -> str | None:
        """The web UI's URL if the address is Temporal Cloud's, else None."""
        return (
            "https://cloud.temporal.io"
            if re.search(r"\.(tmprl\.cloud|temporal\.io):", self.address)
            else None
        )


def find_target(settings: Settings) -> TemporalTarget:
    """Combine `settings` with `TEMPORAL_*` and the profile, or raise `ConfigurationError`."""
    variables = {
        name: tidy(value)
        for name, value in os.environ.items()
        if name.startswith("TEMPORAL_") and tidy(value)
    }
    try:
        profile = ClientConfigProfile.load(variables.get("TEMPORAL_PROFILE"), override_env_vars=variables)
        config = profile.to_client_connect_config()
    except (RuntimeError, OSError, ValueError) as error:
        # A parser's later lines quote the file, keys included.
        cause = scrub_error(str(error)).partition("\n")[0]
        raise ConfigurationError(
            f"Temporal's settings cannot be read: {cause}. "
            "Check TEMPORAL_PROFILE, TEMPORAL_CONFIG_FILE and the TEMPORAL_TLS_* variables."
        ) from None
    api_key = remember(profile.api_key) if profile.api_key else None
    metadata = {name: remember(value) for name, value in profile.grpc_meta.items()}
    address = settings.address or profile.address
    namespace = settings.namespace or profile.namespace or "default"
    tls = config.get("tls", False)
    if not address:
        if api_key or (profile.tls and profile.tls.client_cert):
            raise ConfigurationError(
                "Temporal credentials are set, but TEMPORAL_ADDRESS is not. "
                "Set it, or unset the credentials to use the embedded server."
            )
        return TemporalTarget(namespace=namespace)
    found = _ADDRESS.fullmatch(address)
    if found is None or not 0 < int(found["port"] or 1) < 65536:
        raise ConfigurationError(
            f"{'PERDURE' if settings.address else 'TEMPORAL'}_ADDRESS must be HOST:PORT, such as "
            f"localhost:7233, not {scrub_error(address)!r}."
        )
    scheme = (found["scheme"] or "").lower()
    port = found["port"] or (443 if scheme == "https" else 7233)
    return TemporalTarget(
        f"{found['host']}:{port}", namespace, api_key, tls or scheme.endswith("s"), metadata
    )
