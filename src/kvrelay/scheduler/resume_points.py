"""Where later requests are likely to resume a sequence, so that its tail there is worth caching."""

from bisect import bisect_left

from kvrelay.scheduler.config import SchedulerConfig
from kvrelay.scheduler.sequence import Kind, Phase, Sequence

# A chat's next turn often lacks the prompt's last few tokens, such as "<think>\n\n</think>\n\n".
TEMPLATE_MARGIN = 8
MIN_GAIN = 64  # tokens that a resume point must save, where prompts branch
MIN_INTERVAL = 512


def prompt_point(length: int, page_size: int) -> int:
    return max(0, length - TEMPLATE_MARGIN) // page_size * page_size


def handoff_length(sequence: Sequence, page_size: int) -> int:
    """How much of its prefix a prefill worker computes. It stops at the prompt's resume point, so
    the one tail that crosses to the decode worker is also the one for the next turn."""
    length = sequence.prefix_length
    point = prompt_point(length, page_size)
    leaves_media = sequence.media and any(sequence.media.runs_within(point, length))
    return length if leaves_media or not point else point


def first_points(sequence: Sequence, hit: int, stored: int, page_size: int) -> set[int]:
    """At admission: its own hit, the end of its prompt, and where it leaves a cached prompt."""
    length = sequence.prefix_length
    is_cut = sequence.kind in (Kind.PREFILL, Kind.CACHE_PIN) and length % page_size == 0
    end = length if is_cut else prompt_point(length, page_size)
    is_branch = stored - hit >= MIN_GAIN and stored < end
    return {hit, end, stored} if is_branch else {hit, end}


def snapshot_interval(config: SchedulerConfig) -> int:
    """Within a long prompt. Such snapshots take no more memory than the KV between them."""
    size = config.page_size
    return max(config.groups.state_pages, -(-max(MIN_INTERVAL, config.chunk_rows) // size)) * size


def waits_for(sequence: Sequence, other: Sequence, blocks: int, config: SchedulerConfig) -> bool:
    """Whether the active `other` will soon cache more of the first `blocks` of `sequence`.

    If there is still time, this asks it to keep its tail where the two prompts branch.
    """
    assert sequence.tail and other.tail
    ours, theirs, points = sequence.page_hashes, other.page_hashes, other.tail.resume_points
    common = range(min(blocks, len(theirs)))
    branch = bisect_left(common, True, key=lambda at: ours[at] != theirs[at]) * config.page_size
    if other.phase is Phase.PULLING and other.should_pull:
        if other.tail.handoff <= branch:
            return True
        if config.groups.state_pages and branch >= MIN_GAIN and branch not in points:
            # This one goes ahead, to show the prefill worker the branch. The next ones wait.
            points.add(branch)
            sequence.tail.resume_points.add(branch)
            return False
        return other.num_stored < branch
    near = [point for point in points if branch - MIN_GAIN < point <= branch]
    if not near and branch > other.num_scheduled:
        points.add(branch)
        near = [branch]
    return bool(near) and other.num_computed < max(near) <= other.row_limit
