"""A client's API key and TLS credentials."""

import os
import re
import ssl

import grpc

from jkv.client.options import TlsOptions
from jkv.errors import InvalidConfig
from jkv.userfiles import MAX_CONFIG_CHARS, read_text


def authorization(api_key: str | None = None) -> dict[str, str]:
    """The header for this key, or for the one in JKV_API_KEY."""
    key = (os.environ.get("JKV_API_KEY", "") if api_key is None else api_key).strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise InvalidConfig("an API key holds only printable ASCII characters, and no spaces")
    return {"authorization": f"Bearer {key}"} if key else {}


def tls_context(options: TlsOptions) -> ssl.SSLContext | None:
    """None without TLS. Building it checks the files, which gRPC would only report as a failed connection."""
    if not (options.tls or options.tls_ca or options.tls_cert):
        return None
    try:
        context = ssl.create_default_context(cafile=options.tls_ca)
    except OSError:
        raise InvalidConfig(f"cannot read a PEM certificate from {options.tls_ca}") from None
    try:
        if options.tls_cert:
            context.load_cert_chain(options.tls_cert, options.tls_key, password="")
    except OSError:
        raise InvalidConfig(
            f"cannot read a PEM certificate from {options.tls_cert} and its key, with no passphrase, "
            f"from {options.tls_key}"
        ) from None
    return context


def channel_credentials(options: TlsOptions) -> grpc.ChannelCredentials | None:
    if not tls_context(options):
        return None
    paths = options.tls_ca, options.tls_key, options.tls_cert
    return grpc.ssl_channel_credentials(
        *(read_text(path, max_chars=MAX_CONFIG_CHARS).encode() if path else None for path in paths)
    )
