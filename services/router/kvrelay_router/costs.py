"""What a worker's load and its cache count for in a placement, in prompt tokens to compute."""

from collections.abc import Iterable

from kvrelay_router.known_pages import PromptNames
from kvrelay_router.worker_link import WorkerLink

PULLED_TOKEN = 0.25
_QUEUED_TOKEN = 0.5  # below 1, so that waiting for a prefix beats computing it a second time
_SEQUENCE = 64
_WAITING_SEQUENCE = 256


def load_cost(link: WorkerLink) -> tuple[float, int]:
    """With its last turn, which settles ties."""
    load = link.load
    return load.weighed(_QUEUED_TOKEN, _SEQUENCE, _WAITING_SEQUENCE), load.last_chosen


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
