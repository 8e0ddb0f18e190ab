"""Opens ports, for the server and for the coordinator of several hosts."""

import socket


def listen(host: str, port: int) -> socket.socket:
    """A listening socket that shares its port with no other. The host "::" covers IPv4 too."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")


def cause(error: Exception) -> str:
    """The system's message for why a socket failed, without the number and address that Python adds."""
    return str(getattr(error, "strerror", None) or error).partition(" (while")[0] or "the connection closed"
