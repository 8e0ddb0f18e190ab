"""API keys and TLS, for both ports."""

import hashlib
import ipaddress
import logging
import os
import re
import ssl
from pathlib import Path

import grpc

from jkv.errors import InvalidConfig
from jkv.protocol.statuses import Unauthenticated
from jkv.server.options import ServerOptions
from jkv.userfiles import MAX_CONFIG_CHARS, read_text

log = logging.getLogger(__name__)

_KEY = re.compile(r"[A-Za-z0-9._~+/=-]+")  # what a bearer token may hold


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def _read_keys(path: Path | None) -> set[str]:
    """Returns the keys' digests. Comparing digests keeps the time of a check from revealing a key."""
    sources = {}
    if path:
        lines = read_text(path, max_chars=MAX_CONFIG_CHARS).split("\n")
        sources[f"{path}, line"] = [re.sub(r"(^|\s)#.*", "", line) for line in lines]
    if "JKV_API_KEYS" in os.environ:
        sources["JKV_API_KEYS, entry"] = os.environ["JKV_API_KEYS"].split(",")
    digests = set()
    for source, entries in sources.items():
        keys = {number: entry.strip() for number, entry in enumerate(entries, 1) if entry.strip()}
        if not keys:  # a secret that failed to load must not open the server
            raise InvalidConfig(f"{source.rpartition(',')[0]} holds no API key")
        for number, key in keys.items():
            if not _KEY.fullmatch(key):
                raise InvalidConfig(f"{source} {number}: an API key holds only letters, digits and ._~+/=-")
            digests.add(_digest(key))
    return digests


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _pem(path: Path | None) -> bytes | None:
    return read_text(path, max_chars=MAX_CONFIG_CHARS).encode() if path else None


class Security:
    """Reads the keys and certificates, and refuses options that would leave the server open."""

    def __init__(self, options: ServerOptions) -> None:
        self._digests = _read_keys(options.api_keys_file)
        if not _is_loopback(options.host):
            if not (self._digests or options.tls_client_ca or options.allow_unauthenticated):
                raise InvalidConfig(
                    f"anyone who can reach {options.host} could use this server: give --api-keys-file "
                    "or --tls-client-ca, or accept that with --allow-unauthenticated"
                )
            if self._digests and not options.tls_cert:
                log.warning("API keys travel in the clear without --tls-cert, unless a proxy adds TLS")
        self.grpc_credentials: grpc.ServerCredentials | None = None
        self.ssl_context: ssl.SSLContext | None = None
        if options.tls_cert:
            self._load_tls(options.tls_cert, options.tls_key, options.tls_client_ca)

    def owner(self, authorization: str | None) -> str:
        """Who sent an `authorization` header. Without keys, everyone is the same caller."""
        if not self._digests:
            return ""
        scheme, _, key = (authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated("this server needs an API key, as 'authorization: Bearer KEY'")
        if (digest := _digest(key.strip())) not in self._digests:
            raise Unauthenticated("the API key is not valid")
        return digest

    def _load_tls(self, cert: Path, key: Path | None, client_ca: Path | None) -> None:
        pair, authorities = (_pem(key), _pem(cert)), _pem(client_ca)
        self.ssl_context = context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(cert, key, password="")  # Without it, OpenSSL may prompt.
        except OSError:
            raise InvalidConfig(
                f"{cert} and {key} must be a PEM certificate and its own private key, with no passphrase"
            ) from None
        if client_ca:
            context.verify_mode = ssl.CERT_REQUIRED
            try:
                context.load_verify_locations(client_ca)
            except OSError:
                raise InvalidConfig(f"{client_ca} holds no PEM certificate") from None
        self.grpc_credentials = grpc.ssl_server_credentials(
            [pair], root_certificates=authorities, require_client_auth=bool(client_ca)
        )
