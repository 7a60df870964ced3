"""Which rows go into a step."""

from dataclasses import dataclass

from kvrelay.cache.pages import PageCache
from kvrelay.scheduler.queue import Policy
from kvrelay.scheduler.sequence import Phase, Sequence
from kvrelay.scheduler.step import Step


@dataclass(frozen=True)
class SchedulerConfig:
    page_size: int
    max_running: int
    chunk_rows: int  # most prompt rows in a step
    # Likewise, drafts included, when decode rows share the step and so wait for them. It also
    # bounds the rows of logits that drafts and prompt logprobs add to a step.
    mixed_chunk_rows: int
    policy: Policy = "lpm"
    reuse_prefixes: bool = True
    hidden_size: int = 0


def build_step(
    config: SchedulerConfig, cache: PageCache, decoding: list[Sequence], active: list[Sequence]
) -> Step:
    """A row for every decoding sequence, with its draft; then prompt chunks."""
    step = Step(config.page_size, config.hidden_size)
    prompts = [s for s in active if s.planned < len(s.tokens) and _is_in_prompt(s)]
    prompts = [s for s in prompts if not s.media or s.planned < s.runnable_length]
    budget = config.mixed_chunk_rows if decoding else config.chunk_rows
    kept_for_prompts = budget - budget // 2 if prompts else 0
    undrafted = []
    for sequence in decoding:
        if sequence.drafter and (draft := _draft(sequence, budget - kept_for_prompts, step, cache)):
            step.add_draft(sequence, draft)
            budget -= len(draft)
        else:
            undrafted.append(sequence)
    step.add_decode_rows(undrafted)
    _add_chunks(step, prompts, budget, min(budget, config.mixed_chunk_rows))
    return step


def _is_in_prompt(sequence: Sequence) -> bool:
    return sequence.planned < sequence.prefix_length and sequence.phase is Phase.RUNNING


def _draft(sequence: Sequence, most_rows: int, step: Step, cache: PageCache) -> list[int]:
    """Its guesses, as far as there are rows and pages to spare. Nobody is retracted for them."""
    assert sequence.drafter and sequence.sampling
    size, length = step.page_size, len(sequence.tokens)
    room = (len(sequence.pages) + cache.available) * size - length
    wanted = sequence.sampling.max_new_tokens - sequence.generated - 1
    draft = sequence.drafter.propose(sequence.tokens, min(most_rows, room, wanted))
    while len(sequence.pages) * size < length + len(draft):
        sequence.pages.append(cache.allocate())
    return draft


def _add_chunks(step: Step, prompts: list[Sequence], budget: int, scored_rows: int) -> None:
    """Oldest first, but half the rows may go to prompts that end in them and need not wait."""
    kept_for_oldest, longer = budget - budget // 2, []
    for sequence in prompts:
        rows = sequence.runnable_length - sequence.planned
        if budget - rows >= kept_for_oldest and not sequence.scoring:
            step.add_chunk(sequence, rows)
            budget -= rows
        else:
            longer.append(sequence)
    for sequence in longer:
        if not budget:
            break
        rows = min(budget, sequence.runnable_length - sequence.planned)
        if sequence.scoring:
            unscored = max(0, sequence.reusable_length - sequence.planned)
            rows = min(rows, unscored + scored_rows - step.scored_rows)
        if rows:
            step.add_chunk(sequence, rows)
            budget -= rows
