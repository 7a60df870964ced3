"""From a request's prompt, in any form, to the tokens and media that workers take."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from kvrelay.media.prompt import Media
from kvrelay.text.chat import Chat
from kvrelay_router.abort_signals import AbortedOnRequest, AbortSignal
from kvrelay_router.cluster import Cluster
from kvrelay_router.float_rows import InputEmbeds
from kvrelay_router.media.intake import MediaIntake
from kvrelay_router.media.memory import Share
from kvrelay_router.prompts import PromptEncoder
from kvrelay_router.request import PromptRequest
from kvrelay_router.served_model import ServedModel


class PromptTokens:
    def __init__(self, cluster: Cluster, model: ServedModel, media: MediaIntake) -> None:
        self._cluster = cluster
        self._model = model
        self._media = media
        self._encoder = PromptEncoder(model.tokenizer) if model.tokenizer else None

    async def of_request(
        self, request: PromptRequest, share: Share, signal: AbortSignal, adds_special: bool = True
    ) -> tuple[Sequence[int], Media | None]:
        token_ids = await self._unexpanded(request, adds_special)
        if request.sources or request.media_options or self._model.makes_images:
            limits = self._cluster.limits()
            prepare = partial(self._media.prepare, request, token_ids, limits, share)
            with suppress(AbortedOnRequest):  # it then ends as any aborted one does, unstarted
                prepared = await signal.guard(prepare)
                return prepared.tokens, prepared.media
        return token_ids, None

    async def of_text(self, prompt: str | Chat, field: str, adds_special: bool) -> list[int]:
        self._model.tokenizer_for(field)
        assert self._encoder
        return await self._encoder.encode(prompt, field, self._cluster.limits(), adds_special)

    def close(self) -> None:
        if self._encoder:
            self._encoder.close()

    async def _unexpanded(self, request: PromptRequest, adds_special: bool) -> Sequence[int]:
        prompt, field, encoder = request.prompt, request.names.prompt, self._encoder
        if not isinstance(prompt, str | Chat):
            return [0] * len(prompt) if isinstance(prompt, InputEmbeds) else prompt
        if encoder and request.media and isinstance(prompt, str):
            prompt = encoder.with_placeholders(prompt, request.media)
        token_ids = await self.of_text(prompt, field, adds_special)
        if encoder and self._model.media and not request.sources:
            encoder.refuse_placeholders(token_ids, field)
        return token_ids
