"""What a worker's load and its cache count for in a placement, in prompt tokens to compute.

A look-up in a worker's pages waits for main memory, and a search is about ten of them. So a worker
is first asked only for the page that it would need to come out ahead, and searched if it has that.
"""

import math
import sys
from collections.abc import Iterable, Sequence
from itertools import compress

from kvrelay_router.known_pages import KnownPages, PromptNames
from kvrelay_router.worker_link import WorkerLink

PULLED_TOKEN = 0.25

# A first round among one worker in so many leaves few that can still come out ahead. Without it,
# where the busier hold more, every one would in its turn.
_SAMPLED = 8


def load_cost(link: WorkerLink) -> tuple[float, int]:
    """With its last turn, which settles ties."""
    return link.load.cost, link.load.last_chosen


def cheapest(links: Sequence[WorkerLink], prompt: PromptNames) -> WorkerLink:
    """The one cost function. Among equals, the one whose turn it is."""
    by_load = sorted(links, key=lambda link: link.load.last_chosen)
    by_load.sort(key=lambda link: link.load.cost)  # as by `load_cost`, but tuples compare slowly
    best, most = longest_holder(by_load, prompt)
    if best is None or best is by_load[0]:
        return by_load[0]
    # One that is busier than `best` holds no more, so it cannot be cheaper.
    return _cheapest_up_to_best(by_load[: by_load.index(best) + 1], prompt, most)


def longest_holder(
    links: Sequence[WorkerLink],
    prompt: PromptNames,
    most: int = 0,
    or_expected: bool = True,
    wanted: int = sys.maxsize,
) -> tuple[WorkerLink | None, int]:
    """The first to hold most of the `wanted` tokens, and how many. None: none has over `most`."""
    if most >= wanted:
        return None, most
    holder, to_pass = None, most
    if len(links) > _SAMPLED:
        sample = [*links[:-1:_SAMPLED], links[-1]]
        holder, most = longest_holder(sample, prompt, most, or_expected, wanted)
        after = links.index(holder) + 1 if holder else 0
        equals = _holding(links[:after], prompt, most, or_expected)
        betters = _holding(links[after:], prompt, most + 1, or_expected) if most < wanted else []
        links, to_pass = equals + betters, max(to_pass, most - 1)
    for holder, most in ever_longer(links, prompt, to_pass, or_expected).items():
        if most >= wanted:
            return holder, wanted
    return holder, most


def ever_longer(
    links: Iterable[WorkerLink], prompt: PromptNames, most: int = 0, or_expected: bool = True
) -> dict[WorkerLink, int]:
    """The tokens held by each that holds more than `most`, and more than all before it.

    Any other costs one look-up: of the page that it would need to come out ahead.
    """
    held: dict[WorkerLink, int] = {}
    model_id = None
    for link in links:
        if link.model_id != model_id:
            model_id, worker = link.model_id, link.description
            names, size = prompt.on(worker), worker.page_size or 1
            page, pages = most // size, len(names)
        if page < pages and link.pages.has(names[page], or_expected):
            page = link.pages.leading(names, or_expected, page + 1)
            held[link] = most = page * size
    return held


def _cheapest_up_to_best(by_load: list[WorkerLink], prompt: PromptNames, most: int) -> WorkerLink:
    """The last of them holds `most` tokens, and the others fewer."""
    best, rivals = by_load[-1], len(by_load) - 1
    pullable = min(most, best.tokens_held(prompt, or_expected=False))
    least, least_turn = best.load.cost, (best.load.last_chosen, rivals)
    model_id = None
    for stride in (_SAMPLED**2, _SAMPLED, 1):
        for rank in range(0, rivals, stride):
            link = by_load[rank]
            if (slack := least - link.load.cost) < 0:
                break
            if link.model_id != model_id:
                model_id, worker = link.model_id, link.description
                names, size = prompt.on(worker), worker.page_size or 1
            # The cost below, solved for the tokens held at which it equals `least`.
            for_pulling = slack - (most - pullable)
            to_tie = pullable - for_pulling / PULLED_TOKEN if for_pulling > 0 else most - slack
            turn = link.load.last_chosen, rank
            pages = math.ceil(to_tie / size) if turn < least_turn else math.floor(to_tie / size) + 1
            if pages <= 0 or (pages <= len(names) and link.pages.has(names[pages - 1])):
                held = size * link.pages.leading(names, known=max(0, pages))
                pulled = max(0, pullable - held)
                computed = most - held - pulled  # beyond what it would be on any worker
                least, least_turn = computed + PULLED_TOKEN * pulled + link.load.cost, turn
    return by_load[least_turn[1]]


def _holding(
    links: Sequence[WorkerLink], prompt: PromptNames, tokens: int, or_expected: bool
) -> list[WorkerLink]:
    """Those that may hold `tokens` or more: all, if their pages have different names."""
    if not links:
        return []
    model_id, worker = links[0].model_id, links[0].description
    known = [link.pages for link in links if link.model_id == model_id]
    if len(known) < len(links):
        return list(links)
    names, page = prompt.on(worker), (tokens - 1) // (worker.page_size or 1)
    if page >= len(names):
        return []
    return list(compress(links, KnownPages.which_have(known, names[page], or_expected)))
