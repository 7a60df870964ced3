"""Turns a tokenized prompt and its sources into the tokens and tensors that workers take."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial

from prometheus_client import CollectorRegistry

from kvrelay.config.settings import RouterSettings
from kvrelay.errors import InvalidRequest
from kvrelay_router.core.cluster import ModelLimits
from kvrelay_router.core.field_checks import check_token_ids, invalid, too_long
from kvrelay_router.core.media import MediaPrompt
from kvrelay_router.core.request import InferenceRequest, salt_of
from kvrelay_router.multimodal.fetch.reader import SourceReader
from kvrelay_router.multimodal.limits import MIB, MediaLimits
from kvrelay_router.multimodal.memory import MediaMemory, MediaReservation
from kvrelay_router.multimodal.metrics import MediaMetrics
from kvrelay_router.multimodal.pool import MediaPool
from kvrelay_router.serving.served_model import ServedModel


class MediaProcessor:
    def __init__(
        self, model: ServedModel, settings: RouterSettings, registry: CollectorRegistry
    ) -> None:
        self.memory = MediaMemory(settings.media_memory_mb * MIB)
        self._model = model
        self._limits = _limits_of(settings)
        self._reader = SourceReader(settings)
        self._metrics = MediaMetrics(registry, lambda: self.memory.held_bytes)
        self._pool = None
        if model.media and model.folder:
            self._pool = MediaPool(
                model.folder,
                model.media,
                self._limits,
                settings.trust_remote_code,
                model.media_tokenizer_folder,
            )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            if self._pool:
                await self._pool.start()
            yield
        finally:
            if self._pool:
                await self._pool.close()

    def check(self, request: InferenceRequest) -> None:
        """What can be refused before anything is tokenized or fetched."""
        kinds = self._model.media.placeholders if self._model.media else {}
        for source in request.sources:
            if source.kind not in kinds:
                takes = "text and images" if kinds else "text"
                raise InvalidRequest(
                    f"{source.field} cannot be used: the served model takes only {takes}.",
                    source.field.partition("[")[0],
                )
        if request.media_options and not kinds:
            raise invalid("media_options", "cannot be used: the served model takes only text")
        if len(request.sources) > (max_items := self._limits.max_items):
            limit = f"{max_items} images and videos in a prompt (--max-media-items)"
            raise invalid(request.sources[max_items].field, f"is over the limit of {limit}")

    async def prepare(
        self,
        request: InferenceRequest,
        token_ids: Sequence[int],
        limits: ModelLimits,
        share: MediaReservation,
    ) -> MediaPrompt:
        """For a request that has passed `check`, and has sources or options."""
        assert self._pool
        field, max_length = request.names.prompt, limits.max_length
        if len(token_ids) > max_length:
            limit = limits.describe_length()
            raise too_long(field, f"has {len(token_ids)} tokens, and must fit {limit}", max_length)
        if min(token_ids, default=0) < 0 or max(token_ids, default=0) >= 2**31:
            # The rest are checked later: a placeholder may be an id that the model lacks.
            check_token_ids(field, token_ids, limits.prompt_vocab_size)
        for source in request.sources:
            self._metrics.items.labels(source.kind).inc()
        share.hold_inline(request.sources)
        with self._metrics.measure("read"):
            read = partial(self._reader.read, request.sources, share.take)
            files = await share.files_of(request.sources, read)
        with self._metrics.measure("prepare"):
            prompt = await self._pool.prepare(
                list(token_ids),
                files,
                request.media_options,
                salt=salt_of(request).encode(errors="surrogatepass"),
                max_tokens=max_length,
            )
            return MediaPrompt(prompt.tokens, share.keep(prompt.media))


def _limits_of(settings: RouterSettings) -> MediaLimits:
    return MediaLimits(
        max_items=settings.max_media_items,
        max_bytes=settings.max_media_mb * MIB,
        max_pixels=settings.max_image_pixels,
        max_frames=settings.max_video_frames,
        max_prepared_bytes=settings.media_memory_mb * MIB,
        timeout=settings.media_prepare_timeout,
        processes=settings.media_processes,
        cache_bytes=settings.media_cache_mb * MIB,
    )
