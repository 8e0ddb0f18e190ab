"""`jkv serve`."""

from jkv.options import DEFAULT_MODEL, EngineOptions
from jkv.server.options import ServerOptions

LOG_LEVEL = "info"


def run(*, model: str = DEFAULT_MODEL, server: ServerOptions, options: EngineOptions) -> None:
    """Serve a model over gRPC and, with --http-port, an OpenAI-compatible API.

    Parameters
    ----------
    model
        A hub id or a folder.
    """
    from jkv.server.lifecycle import serve

    serve(model, options, server)
