"""Client options, spelled the same as keyword, `--flag` and TOML key."""

from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from jkv.settings import Settings


class TlsOptions(Settings):
    """How to secure a connection."""

    tls: bool = False
    """Connect with TLS. The other tls options imply it."""
    tls_ca: Path | None = None
    """PEM certificates of the authorities to trust. Unset: the public ones."""
    tls_cert: Path | None = None
    """PEM certificate chain to show to a server that asks for one."""
    tls_key: Path | None = None
    """PEM private key of tls_cert."""

    @model_validator(mode="after")
    def _compatible(self) -> Self:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ValueError("tls_cert and tls_key go together")
        return self


class ClientOptions(TlsOptions):
    """How to reach servers, and how hard to try."""

    max_in_flight: int | None = Field(None, ge=1)
    """Most requests sent and not yet answered. Unset: 512 for each server, or its max_requests if less."""
    retry_seconds: float = Field(60, ge=0)
    """How long a request waits for a server that is up and has room."""
