"""Validates a sequence. The router checks all this too, but a kernel never relies on a peer."""

from array import array
from collections.abc import Collection, Container
from dataclasses import dataclass

from kvrelay.core.media_layout import AXES, CROSS_PREFIX_ALIGNMENT, MediaLayout, View
from kvrelay.errors import InvalidRequest, Unavailable
from kvrelay.scheduler.sequence import Kind, Sequence


@dataclass(frozen=True)
class EngineLimits:
    vocab_size: int
    context_length: int
    pool_tokens: int
    max_queued: int
    hidden_size: int = 0
    generates: bool = True  # it has a language-model head, and no --is-embedding
    labels: int = 0  # outputs of its score head, if it has one
    adapters: Container[str] = frozenset()  # the ids of those loaded at the moment
    has_encoder: bool = False
    input_vocab_size: int = 0  # if not `vocab_size`, which is that of the logits
    cross_prefix_page_size: int = 0  # the size of its pages, if the model has cross-attention
    max_bidirectional_rows: int = 0  # of an image, if attention goes both ways within one
    has_per_layer_inputs: bool = False

    def check(self, sequence: Sequence) -> None:
        kind, tokens, sampling = sequence.kind, sequence.tokens, sequence.sampling
        if not tokens:
            raise InvalidRequest("The prompt is empty.")
        _check_ids(tokens, self.input_vocab_size or self.vocab_size)
        if sequence.adapter and sequence.adapter not in self.adapters:
            raise Unavailable("The worker does not have that adapter.")
        if sequence.input_embeds:
            self._check_embeds(sequence)
        if kind in (Kind.GENERATE, Kind.SCORE) and not self.generates:
            raise InvalidRequest("This model only embeds or classifies: it has no logits to give.")
        biased = [token for token, _ in sampling.logit_bias]
        if not all(sampling.bad_words):
            raise InvalidRequest("A bad word has no tokens.")
        for ids in (sampling.allowed_token_ids, *sampling.bad_words):
            _check_ids(ids, self.vocab_size)
        _check_ids(
            [*sampling.stop_token_ids, *sampling.logprob_token_ids, *biased], self.vocab_size
        )
        last_position = len(tokens) if kind is Kind.POOL else len(tokens) - 1
        if sequence.reports_prompt and not 1 <= sequence.next_to_score <= last_position:
            raise InvalidRequest(f"Scoring must start at a position from 1 to {len(tokens) - 1}.")
        if kind is Kind.SCORE:
            self._check_scored(tokens[sequence.next_to_score :])
        to_generate = sampling.max_new_tokens - sequence.generated if kind is Kind.GENERATE else 0
        if kind is Kind.GENERATE and to_generate < 1:
            raise InvalidRequest("max_new_tokens must be at least 1.")
        length = len(tokens) + to_generate
        for limit, flag in (
            (self.context_length, "--context-length"),
            (self.pool_tokens, "--max-total-tokens"),
        ):
            if length > limit:
                raise InvalidRequest(f"{length} tokens are over the worker's {flag} of {limit}.")
        if sequence.media:
            self._check_media(sequence.media, length, to_generate)
            check_cross_prefix(sequence, self.cross_prefix_page_size)

    def _check_media(self, media: MediaLayout, length: int, to_generate: int) -> None:
        if not self.has_encoder:
            raise InvalidRequest("This model takes no images or video.")
        bounds = [bound for run in media.runs for bound in (run.start, run.stop)]
        if to_generate:  # no rows are fetched for the answer's tokens
            bounds.append(length - to_generate)
        if bounds != sorted(bounds) or len(media.positions) % (4 * AXES):
            raise InvalidRequest("The layout of the request's media is malformed.")
        longest = max((run.stop - run.start for run in media.runs), default=0)
        if 0 < self.max_bidirectional_rows < longest:
            raise InvalidRequest(
                f"An image or frame has {longest} tokens, over the model's limit of "
                f"{self.max_bidirectional_rows}."
            )
        positions = [*array("i", media.placed(0, length)), media.position(length - 1)]
        if not 0 <= min(positions) <= max(positions) < self.context_length:
            raise InvalidRequest(
                f"The media put a token at position {max(positions)}, past the worker's "
                f"--context-length of {self.context_length}."
            )

    def _check_embeds(self, sequence: Sequence) -> None:
        if self.has_per_layer_inputs:
            raise InvalidRequest(
                "This model takes no input_embeds: each of its layers also embeds the token ids.",
                "input_embeds",
            )
        rows, left_over = divmod(len(sequence.input_embeds), 4 * self.hidden_size or 1)
        # A prefill lacks the prompt's last token, but has all its embeddings for its page hashes.
        is_prefill = sequence.kind in (Kind.PREFILL, Kind.CACHE_PIN)
        if left_over or rows > len(sequence.tokens) - sequence.generated + is_prefill:
            raise InvalidRequest(
                f"input_embeds must have {self.hidden_size} numbers for each token of the prompt.",
                "input_embeds",
            )

    def _check_scored(self, tokens: list[int]) -> None:
        if (token := max(tokens)) >= self.vocab_size:
            raise InvalidRequest(
                f"The model reads token {token} but cannot output it, so it has no logprob: "
                "start the prompt's logprobs after it."
            )


def check_cross_prefix(sequence: Sequence, page_size: int) -> None:
    """Cross-attention must read only KV that was written for it. `page_size` is 0 for a model
    that has none."""
    layout = sequence.media
    if not (layout and layout.cross_prefix):
        return
    if not page_size:
        raise InvalidRequest("The media are laid out for cross-attention, which the model lacks.")
    if CROSS_PREFIX_ALIGNMENT % page_size:
        raise InvalidRequest(
            f"Images for this model need a --page-size that divides {CROSS_PREFIX_ALIGNMENT}."
        )
    starts = [view.token for view in layout.views]
    if not (
        layout.cross_prefix % page_size == 0
        and starts[:1] == [layout.cross_prefix]
        and starts == sorted(starts)
        and all(view.first % page_size == 0 and _is_stored(layout, view) for view in layout.views)
    ):
        raise InvalidRequest("The media's views do not fit their cross-attention prefix.")
    first_drawn = sequence.next_to_score if sequence.reports_prompt else len(sequence.tokens)
    if (
        sequence.kind is Kind.GENERATE or sequence.reports_prompt
    ) and first_drawn <= layout.cross_prefix:
        raise InvalidRequest("A cross-attention prefix has no logits or hidden states.")


def _is_stored(layout: MediaLayout, view: View) -> bool:
    stored = sum(run.stop - run.start for run in layout.runs_within(view.first, view.stop))
    return 0 <= view.first < view.stop <= layout.cross_prefix and stored == view.stop - view.first


def _check_ids(ids: Collection[int], vocab_size: int) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        raise InvalidRequest(f"Token ids must be from 0 to {vocab_size - 1}.")
