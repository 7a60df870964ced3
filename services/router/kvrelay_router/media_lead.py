"""Under cross-attention, a sequence begins with tokens that hold its media's KV. Workers treat them
as any others, and callers never see them."""

from dataclasses import replace
from typing import TypeVar

from kvrelay_router.cluster import Pooled, PoolRequest, Route, ScoreRequest, Scores, TokenRequest

Request = TypeVar("Request", TokenRequest, ScoreRequest, PoolRequest)
Counted = TypeVar("Counted", Route, Scores, Pooled)


def with_lead(request: Request, lead: int) -> Request:
    if isinstance(request, ScoreRequest):
        scoring = replace(request.scoring, start=request.scoring.start + lead)
        request = replace(request, scoring=scoring)
    return replace(request, prompt=[0] * lead + request.prompt)


def without_lead(result: Counted, lead: int) -> Counted:
    """`cached_tokens` is a part of the prompt. `transferred_tokens` stays a measure of traffic."""
    return replace(result, cached_tokens=max(0, result.cached_tokens - lead))
