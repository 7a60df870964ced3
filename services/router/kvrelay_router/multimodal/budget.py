"""Stops work on a prompt as soon as it is known to be too large."""

from collections.abc import Iterable, Sequence

from kvrelay.errors import InvalidRequest
from kvrelay_router.core.media import MediaFile
from kvrelay_router.multimodal.limits import MediaLimits
from kvrelay_router.multimodal.splicing import Prepared


class MediaBudget:
    def __init__(
        self, tokens: list[int], markers: Iterable[int], max_tokens: int, limits: MediaLimits
    ) -> None:
        self._max_tokens, self._limits = max_tokens, limits
        self.check_length(len(tokens))
        self._tokens = len(tokens) - sum(map(tokens.count, set(markers)))
        self._items = self._bytes = 0

    def check_files(self, files: Sequence[MediaFile]) -> None:
        limit = self._limits.max_bytes
        for count, file in enumerate(files, 1):
            field, size = file.field, len(file.data)
            self._check_count(count, field)
            if size > limit:
                raise InvalidRequest(f"{field}: {size} bytes are over the limit of {limit}", field)

    def spend(self, field: str, item: Prepared) -> None:
        self._items += 1
        self._check_count(self._items, field)
        # Only rows, as the item's other tokens are already counted if the caller expanded it.
        self._tokens += sum(token == item.row_token for token in item.tokens)
        self.check_length(self._tokens, field)
        self._bytes += len(item.tensors)
        if self._bytes > (limit := self._limits.max_prepared_bytes):
            raise InvalidRequest(
                f"{field}: the prompt's tensors are over the limit of {limit} bytes", field
            )

    def check_length(self, tokens: int, field: str | None = None) -> None:
        if tokens > self._max_tokens:
            raise InvalidRequest(
                f"with its media, the prompt has at least {tokens} tokens, "
                f"over the context length of {self._max_tokens}",
                field,
            )

    def _check_count(self, count: int, field: str) -> None:
        if count > (limit := self._limits.max_items):
            raise InvalidRequest(
                f"{field}: the prompt is over the limit of {limit} images and videos", field
            )
