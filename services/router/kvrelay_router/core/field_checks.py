"""Refusals that name a request's field and its limit."""

from collections.abc import Collection, Iterator, Sized
from contextlib import contextmanager

from kvrelay.errors import InvalidRequest, NotFound

CONTEXT_EXCEEDED = "context_length_exceeded"


def invalid(field: str, complaint: str) -> InvalidRequest:
    return InvalidRequest(f"{field} {complaint}.", field)


def too_long(field: str, complaint: str, max_length: int) -> InvalidRequest:
    """In the words that LiteLLM and LangChain look for, to shorten a conversation and try again."""
    return InvalidRequest(
        f"This model's maximum context length is {max_length} tokens ({CONTEXT_EXCEEDED}): "
        f"{field} {complaint}.",
        field,
    )


def check_range(field: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not low <= value <= high:  # NaN fails too
        raise invalid(field, f"must be from {low} to {high}")


def check_size(field: str, items: Sized, max_size: int, unit: str) -> None:
    if len(items) > max_size:
        raise invalid(field, f"may hold at most {max_size} {unit}, not {len(items)}")


def check_token_ids(field: str, token_ids: Collection[int], vocab_size: int) -> None:
    if token_ids and not (min(token_ids) >= 0 and max(token_ids) < vocab_size):
        outside = min(token_ids) if min(token_ids) < 0 else max(token_ids)
        raise invalid(
            field,
            f"may hold only token ids from 0 to {vocab_size - 1}: {outside} is out of vocabulary",
        )


@contextmanager
def naming_prompt(index: int, prompts: int) -> Iterator[None]:
    """Where a call has several prompts, a refusal says which one is at fault."""
    try:
        yield
    except (InvalidRequest, NotFound) as error:
        if prompts == 1:
            raise
        raise type(error)(f"At index {index} of the batch: {error.message}", error.param) from None
