"""The gRPC calls that return no generated text: tokenizing, aborts, pins, facts and traces."""

import asyncio
import os
import tempfile
import time
from concurrent.futures import Future
from importlib import metadata
from pathlib import Path
from typing import Any

from jkv.errors import Error, InvalidRequest, Overloaded
from jkv.options import EngineOptions
from jkv.params import MAX_BEAM_WIDTH, MAX_SAMPLES
from jkv.protocol import limits
from jkv.server.rpc.calls import Calls, Context, rpc
from jkv.server.visits import Visit
from jkv.v1 import inference_pb2 as pb


class UtilityCalls(Calls):
    _trace: Future[None] | None = None

    @rpc
    async def Tokenize(
        self, request: pb.TokenizeRequest, context: Context, visit: Visit
    ) -> pb.TokenizeResponse:
        if request.prompt.HasField("token_ids"):
            raise InvalidRequest("tokenize takes text or chat messages, not token ids")
        if request.prompt.ByteSize() > limits.MAX_TOKENIZE_BYTES:
            raise InvalidRequest(f"tokenize takes at most {limits.MAX_TOKENIZE_BYTES} bytes at a time")
        async with self.gateway.admit(visit) as llm:
            prompt = await self.prompt(request, visit)
            special = request.add_special_tokens or not request.HasField("add_special_tokens")
            token_ids = await llm.tokenize(prompt, add_special_tokens=special)
            return await self.read(visit, lambda: pb.TokenizeResponse(token_ids=token_ids))

    @rpc
    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context, visit: Visit
    ) -> pb.DetokenizeResponse:
        if visit.size > limits.MAX_TOKENIZE_BYTES:
            raise InvalidRequest(f"detokenize takes at most {limits.MAX_TOKENIZE_BYTES} bytes at a time")
        async with self.gateway.admit(visit) as llm:
            response = pb.DetokenizeResponse(text=await llm.detokenize(request.token_ids))
            if request.spell:
                spellings = map(llm.token_bytes, request.token_ids)
                await self.read(visit, lambda: response.token_bytes.extend(spellings))
            return response

    @rpc
    async def Abort(self, request: pb.AbortRequest, context: Context, visit: Visit) -> pb.AbortResponse:
        return pb.AbortResponse(aborted=self.gateway.abort(visit.key, request.id))

    @rpc
    async def PinPrefix(
        self, request: pb.PinPrefixRequest, context: Context, visit: Visit
    ) -> pb.PinPrefixResponse:
        async with self.gateway.admit(visit) as llm:
            prefix = await llm.prefix_ids(await self.prompt(request, visit))
            handle = await llm.pin(prefix, request.seconds, cache_salt=request.cache_salt)
        spare = len(prefix) % self.gateway.backend.info.options.page_size
        return pb.PinPrefixResponse(pin_id=handle, pinned_tokens=len(prefix) - spare)

    @rpc
    async def UnpinPrefix(
        self, request: pb.UnpinPrefixRequest, context: Context, visit: Visit
    ) -> pb.UnpinPrefixResponse:
        return pb.UnpinPrefixResponse(released=await self.gateway.llm(visit.key).unpin(request.pin_id))

    @rpc
    async def GetModelInfo(self, request: object, context: Context, visit: Visit) -> pb.GetModelInfoResponse:
        gateway = self.gateway
        described = await gateway.llm(visit.key).info()
        info = gateway.backend.info
        return pb.GetModelInfoResponse(
            model=gateway.name,
            fingerprint=described["fingerprint"],
            vocab_size=info.vocab_size,
            eos_token_ids=info.eos_token_ids,
            max_model_len=info.max_model_len,
            has_chat_template=described["has_chat_template"],
            device=info.device,
            kernels=info.kernels,
            options=_without_paths(info.options, described["options"]),
            version=next((each.version for each in metadata.distributions(name="jkv")), "unknown"),
            limits=pb.Limits(
                max_message_bytes=limits.MAX_MESSAGE_BYTES,
                max_requests=min(gateway.options.max_requests, visit.key.max_sequences or 2**30),
                batch_window=self.batch_window,
                max_samples=MAX_SAMPLES,
                max_beam_width=MAX_BEAM_WIDTH,
            ),
        )

    @rpc
    async def GetStats(self, request: object, context: Context, visit: Visit) -> pb.GetStatsResponse:
        stats = await self.gateway.llm(visit.key).stats()
        return pb.GetStatsResponse(stats={k: v for k, v in stats.items() if isinstance(v, int | float)})

    @rpc
    async def Profile(self, request: pb.ProfileRequest, context: Context, visit: Visit) -> pb.ProfileResponse:
        self.gateway.llm(visit.key)  # Raises if there is no engine to trace yet.
        if not (root := self.gateway.options.profile_dir):
            raise InvalidRequest("the server was started without --profile-dir")
        if not 0 < request.seconds <= limits.MAX_PROFILE_SECONDS:
            raise InvalidRequest(f"seconds must be above 0 and at most {limits.MAX_PROFILE_SECONDS}")
        if self._trace and not self._trace.done():
            raise Overloaded("another trace is being taken")
        try:
            folder = tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=root.absolute())
        except OSError as error:
            raise Error(f"cannot write to the server's profile_dir: {error.strerror}") from None
        self._trace = self.gateway.backend.profile(Path(folder), request.seconds)
        await asyncio.wrap_future(self._trace)
        return pb.ProfileResponse(path=folder)


def _without_paths(options: EngineOptions, described: dict[str, Any]) -> dict[str, Any]:
    """A model in a folder goes by the folder's own name."""
    shown = {name: described[name] for name, value in options if not isinstance(value, Path)}
    for name in ("adapter", "speculative_model"):
        if (model := shown[name]) and ("://" in model or model[0] in "/~." or os.path.exists(model)):
            shown[name] = Path(model).absolute().name
    return shown
