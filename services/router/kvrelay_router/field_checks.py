"""Refusals that name a request's field and its limit."""

from collections.abc import Collection, Sized

from kvrelay.errors import InvalidRequest


def invalid(field: str, complaint: str) -> InvalidRequest:
    return InvalidRequest(f"{field} {complaint}.", field)


def check_range(field: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not low <= value <= high:  # NaN fails too
        raise invalid(field, f"must be from {low} to {high}")


def check_size(field: str, items: Sized, most: int, unit: str) -> None:
    if len(items) > most:
        raise invalid(field, f"may hold at most {most} {unit}, not {len(items)}")


def check_token_ids(field: str, token_ids: Collection[int], vocab_size: int) -> None:
    if token_ids and not (min(token_ids) >= 0 and max(token_ids) < vocab_size):
        raise invalid(field, f"may hold only token ids from 0 to {vocab_size - 1}")
