"""Turns a prompt's files into tensors and tokens, off the router's event loop."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path

from cachetools import LRUCache

from kvrelay.core.media_layout import media_digest
from kvrelay.errors import InvalidRequest, Overloaded, Unavailable
from kvrelay_router.core.media import Media, MediaFile, MediaPrompt, Modality
from kvrelay_router.multimodal.budget import MediaBudget
from kvrelay_router.multimodal.frame_sampling import VIDEO_OPTIONS, FrameSampling
from kvrelay_router.multimodal.limits import MediaLimits
from kvrelay_router.multimodal.messages import JobMessage, prompt_message, read_prompt
from kvrelay_router.multimodal.processes import JobRunner
from kvrelay_router.multimodal.registry import MediaSupport
from kvrelay_router.multimodal.splicing import Options, Prepared, check_counts, splice

_ITEM_BYTES, _TOKEN_BYTES = 1024, 40  # roughly, as Python objects


class MediaPool:
    def __init__(
        self,
        folder: Path,
        support: MediaSupport,
        limits: MediaLimits,
        trust_remote_code: bool,
        tokenizer_folder: Path | None,
    ) -> None:
        self.support, self.limits = support, limits
        setup = {
            "folder": str(folder),
            "tokenizer_folder": str(tokenizer_folder or folder),
            "trust_remote_code": trust_remote_code,
            "family": support.family,
            "new_tokens": support.new_tokens,
            "limits": asdict(limits),
        }
        self._processes = JobRunner(setup, limits)
        # So that a chat's images are not decoded again with every message.
        self._cache: LRUCache[bytes, list[Prepared]] = LRUCache(limits.cache_bytes, _cached_bytes)
        self._free = asyncio.Semaphore(limits.processes)
        self._prompts = 0
        self._markers: dict[Modality, int] = {}
        self._arranges = False

    async def start(self) -> None:
        """Loads the model's processors, which takes seconds. Raises `SetupError`."""
        fields = (await self._processes.start()).fields
        self._markers, self._arranges = fields["markers"], fields["arranges"]

    async def close(self) -> None:
        await self._processes.close()

    async def prepare(
        self,
        tokens: list[int],
        files: Sequence[MediaFile],
        options: Options,
        *,
        salt: bytes,
        max_tokens: int,
    ) -> MediaPrompt:
        """Only prompts with one `salt` share work or memory, here or on a worker."""
        if not self._markers:
            raise Unavailable("the model's processors have not been loaded yet")
        options = {name: value for name, value in options.items() if value is not None}
        self._check_supported(files, options)
        budget = MediaBudget(tokens, self._markers.values(), max_tokens, self.limits)
        budget.check_files(files)
        check_counts(tokens, self._markers, files)
        if self._prompts >= self.limits.max_queued:
            raise Overloaded(f"{self._prompts} prompts are waiting for their media to be decoded")
        self._prompts += 1
        try:
            items = await self._all_items(files, options, salt, budget)
            prompt = splice(tokens, self._markers, items)
            field = files[-1].field if files else None
            budget.check_length(len(prompt.tokens), field)
            if self._arranges:
                async with self._free_process():
                    job = prompt_message(prompt, job="arrange", options=options)
                    prompt = read_prompt(await self._run(job, None))
                budget.check_length(prompt.layout.cross_prefix + len(prompt.tokens), field)
        finally:
            self._prompts -= 1
        tensors = {item.digest: item.tensors for _, item in items if item.tokens}
        return MediaPrompt(prompt.tokens, Media(prompt.layout, tensors))

    def _check_supported(self, files: Sequence[MediaFile], options: Options) -> None:
        for file in files:
            if file.kind not in self.support.placeholders:
                field = file.field
                raise InvalidRequest(f"{field}: this model takes no {file.kind}", field)
        known = self.support.options + VIDEO_OPTIONS * ("video" in self.support.placeholders)
        for name, value in options.items():
            if name not in known:
                those = ", ".join(known) or "none"
                raise InvalidRequest(f"{name[:40]!r} is not a media option; this model has {those}")
            if not isinstance(value, int | float):  # they are copied into the job of every file
                raise InvalidRequest(f"{name} must be a number", name)
        FrameSampling.read(options, self.limits)

    async def _all_items(
        self, files: Sequence[MediaFile], options: Options, salt: bytes, budget: MediaBudget
    ) -> list[tuple[str, Prepared]]:
        several = sum(file.kind == "image" for file in files) > 1
        found: dict[int, list[Prepared]] = {}
        waiting = enumerate(files)

        async def prepare_waiting() -> None:
            for index, file in waiting:
                found[index] = await self._items(file, several, options, salt)
                for item in found[index]:
                    budget.spend(file.field, item)

        # No more at once than there are processes, so that other prompts can run in between.
        tasks = [asyncio.create_task(prepare_waiting()) for _ in files[: self.limits.processes]]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return [(one.field, item) for index, one in enumerate(files) for item in found[index]]

    async def _items(
        self, file: MediaFile, several: bool, options: Options, salt: bytes
    ) -> list[Prepared]:
        kind = file.kind
        fields = {
            "job": "items",
            "kind": kind,
            "is_processed": file.is_processed,
            "several": several and kind == "image",
            "options": options,
            "salt": sha256(salt).hexdigest() if salt else "",
        }
        job = JobMessage(fields, [file.data])
        key = await asyncio.to_thread(_key, job)
        if items := self._cache.get(key):
            return items
        async with self._free_process():
            if items := self._cache.get(key):  # another prompt had it, and went first
                return items
            reply = await self._run(job, file.field)
            items = await asyncio.to_thread(_read_items, kind, reply)
            if _cached_bytes(items) <= self._cache.maxsize:
                self._cache[key] = items
        return items

    @asynccontextmanager
    async def _free_process(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(2 * self.limits.timeout):
                await self._free.acquire()
        except TimeoutError:
            raise Overloaded("the processes that decode media are all busy") from None
        try:
            yield
        finally:
            self._free.release()

    async def _run(self, job: JobMessage, field: str | None) -> JobMessage:
        try:
            reply = await self._processes.run(job)
            if "error" in reply.fields:
                raise InvalidRequest(reply.fields["error"], reply.fields.get("param"))
        except (InvalidRequest, Unavailable) as error:
            if field is None:
                raise
            raise type(error)(f"{field}: {error.message}", field) from None
        return reply


def _key(job: JobMessage) -> bytes:
    key = sha256(json.dumps(job.fields, sort_keys=True).encode())
    key.update(job.blobs[0])
    return key.digest()


def _read_items(kind: Modality, reply: JobMessage) -> list[Prepared]:
    """Hashed here: a process that a file has taken over must not choose page hashes."""
    return [
        Prepared(kind, tensors, media_digest(tensors), *described)
        for described, tensors in zip(reply.fields["items"], reply.blobs, strict=True)
    ]


def _cached_bytes(items: list[Prepared]) -> int:
    return sum(_ITEM_BYTES + len(item.tensors) + _TOKEN_BYTES * len(item.tokens) for item in items)
