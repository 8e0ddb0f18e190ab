"""The handles that callers get for their pins. Only the engine keeps a record of the pins themselves."""

import hmac
import json
import re
import secrets


class PinHandles:
    """A handle is the id of the pin's request, followed by a signature of that id and the pin's owner.

    The signing key is random, so a handle is useless to another owner, and on another engine.
    """

    def __init__(self) -> None:
        self._key = secrets.token_bytes(32)

    def issue(self, request_id: int, owner: str) -> str:
        signature = hmac.digest(self._key, json.dumps([request_id, owner]).encode(), "sha256")
        return f"{request_id:016x}{signature[:16].hex()}"

    def request_id(self, handle: object, owner: str) -> int | None:
        """The id in a handle, or None if the handle was not issued here to this owner."""
        if not isinstance(handle, str) or not re.fullmatch("[0-9a-f]{48}", handle):
            return None
        request_id = int(handle[:16], 16)
        return request_id if hmac.compare_digest(handle, self.issue(request_id, owner)) else None
