"""Turns a prompt's attachments into tensors and tokens, off the router's event loop."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path

from kvrelay.errors import InvalidRequest, Overloaded, Unavailable
from kvrelay.media.budget import Budget
from kvrelay.media.frame_choice import VIDEO_OPTIONS, Sampling
from kvrelay.media.layout import media_digest
from kvrelay.media.limits import MediaLimits
from kvrelay.media.messages import Message, prompt_message, read_prompt
from kvrelay.media.processes import Processes
from kvrelay.media.prompt import Attachment, Kind, Media, MediaPrompt
from kvrelay.media.recent import RecentItems
from kvrelay.media.splicing import Options, Prepared, check_counts, splice
from kvrelay.media.support import MediaSupport

_DEFAULT_LIMITS = MediaLimits()


class MediaPool:
    def __init__(
        self,
        folder: Path,
        support: MediaSupport,
        limits: MediaLimits = _DEFAULT_LIMITS,
        trust_remote_code: bool = False,
        tokenizer_folder: Path | None = None,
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
        self._processes = Processes(setup, limits)
        self._recent = RecentItems(limits.cache_bytes)
        self._free = asyncio.Semaphore(limits.processes)
        self._prompts = 0
        self._markers: dict[Kind, int] = {}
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
        attachments: Sequence[Attachment],
        options: Options | None = None,
        *,
        salt: bytes = b"",
        max_tokens: int | None = None,
    ) -> MediaPrompt:
        """Only prompts with one `salt` share prepared files, so timing tells others nothing."""
        if not self._markers:
            raise Unavailable("the model's processors have not been loaded yet")
        options = {name: value for name, value in (options or {}).items() if value is not None}
        self._check_taken(attachments, options)
        budget = Budget(tokens, self._markers.values(), max_tokens, self.limits)
        budget.check_files(attachments)
        check_counts(tokens, self._markers, attachments)
        if self._prompts >= self.limits.max_queued:
            raise Overloaded(f"{self._prompts} prompts are waiting for their media to be decoded")
        self._prompts += 1
        try:
            items = await self._all_items(attachments, options, salt, budget)
            prompt = splice(tokens, self._markers, items)
            field = attachments[-1].field if attachments else None
            budget.check_length(len(prompt.tokens), field)
            if self._arranges:
                async with self._turn():
                    job = prompt_message(prompt, job="arrange", options=options)
                    prompt = read_prompt(await self._run(job, None))
                budget.check_length(prompt.layout.lead + len(prompt.tokens), field)
        finally:
            self._prompts -= 1
        tensors = {item.digest: item.tensors for _, item in items if item.tokens}
        return MediaPrompt(prompt.tokens, Media(prompt.layout, tensors))

    def _check_taken(self, attachments: Sequence[Attachment], options: Options) -> None:
        for attachment in attachments:
            if attachment.kind not in self.support.placeholders:
                field = attachment.field
                raise InvalidRequest(f"{field}: this model takes no {attachment.kind}", field)
        known = self.support.options + VIDEO_OPTIONS * ("video" in self.support.placeholders)
        for name in options:
            if name not in known:
                those = ", ".join(known) or "none"
                raise InvalidRequest(f"{name[:40]!r} is not a media option; this model has {those}")
        Sampling.read(options, self.limits)

    async def _all_items(
        self, attachments: Sequence[Attachment], options: Options, salt: bytes, budget: Budget
    ) -> list[tuple[str, Prepared]]:
        several = sum(attachment.kind == "image" for attachment in attachments) > 1
        found: dict[int, list[Prepared]] = {}
        waiting = enumerate(attachments)

        async def take_turns() -> None:
            for index, attachment in waiting:
                found[index] = await self._items(attachment, several, options, salt)
                for item in found[index]:
                    budget.spend(attachment.field, item)

        # No more at once than there are processes, so that other prompts get turns between.
        tasks = [asyncio.create_task(take_turns()) for _ in attachments[: self.limits.processes]]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return [(one.field, item) for index, one in enumerate(attachments) for item in found[index]]

    async def _items(
        self, attachment: Attachment, several: bool, options: Options, salt: bytes
    ) -> list[Prepared]:
        kind = attachment.kind
        fields = {
            "job": "items",
            "kind": kind,
            "is_processed": attachment.is_processed,
            "several": several and kind == "image",
            "options": options,
        }
        job = Message(fields, [attachment.data])
        key = await asyncio.to_thread(_key, job, salt)
        if items := self._recent.get(key):
            return items
        async with self._turn():
            if items := self._recent.get(key):  # another prompt had it, and went first
                return items
            reply = await self._run(job, attachment.field)
            items = await asyncio.to_thread(_read_items, kind, reply)
            self._recent.put(key, items)
        return items

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(2 * self.limits.timeout):
                await self._free.acquire()
        except TimeoutError:
            raise Overloaded("the processes that decode media are all busy") from None
        try:
            yield
        finally:
            self._free.release()

    async def _run(self, job: Message, field: str | None) -> Message:
        try:
            reply = await self._processes.run(job)
            if "error" in reply.fields:
                raise InvalidRequest(reply.fields["error"], reply.fields.get("param"))
        except (InvalidRequest, Unavailable) as error:
            if field is None:
                raise
            raise type(error)(f"{field}: {error.message}", field) from None
        return reply


def _key(job: Message, salt: bytes) -> bytes:
    key = sha256(json.dumps([salt.hex(), job.fields], sort_keys=True).encode())
    key.update(job.blobs[0])
    return key.digest()


def _read_items(kind: Kind, reply: Message) -> list[Prepared]:
    """Hashed here: a process that a file has taken over must not choose the names of pages."""
    return [
        Prepared(kind, tensors, media_digest(tensors), *described)
        for described, tensors in zip(reply.fields["items"], reply.blobs, strict=True)
    ]
