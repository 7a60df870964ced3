"""Page names. A name covers all that the page's KV depends on, so it means the same everywhere."""

from array import array
from hashlib import blake2b
from struct import Struct

from kvrelay.media.layout import MediaLayout

PageName = bytes
NAME_BYTES = 16

_BLANK = blake2b(digest_size=NAME_BYTES)


def root_name(model_id: str, salt: str, adapter: str = "", embeds: bytes = b"") -> PageName:
    """The parent of every first page. `model_id` covers the weights and the page format."""
    digest = blake2b(digest_size=NAME_BYTES, person=b"kvrelay.root")
    extras = (adapter.encode(), embeds) if adapter or embeds else ()
    for part in (model_id.encode(), salt.encode(), *extras):
        digest.update(len(part).to_bytes(8, "little") + part)
    return digest.digest()


def extend_names(
    names: list[PageName],
    root: PageName,
    tokens: list[int],
    page_size: int,
    media: MediaLayout | None = None,
) -> None:
    """Append the names of those full pages of `tokens` that `names` lacks."""
    first, stop = len(names) * page_size, len(tokens) // page_size * page_size
    if first >= stop:
        return
    ids = array("I")
    ids.fromlist(tokens[first:stop])
    contents = split_evenly(ids.tobytes(), page_size * ids.itemsize)
    if media:
        for page, start in enumerate(range(first, stop, page_size)):
            contents[page] += media.mark(start, start + page_size)
    name = names[-1] if names else root
    for content in contents:
        digest = _BLANK.copy()  # quicker than a new one
        digest.update(name)
        digest.update(content)
        names.append(name := digest.digest())


def split_evenly(packed: bytes, width: int) -> list[bytes]:
    """Three times as quick as slicing. Bytes that do not make a whole piece are left out."""
    return list(Struct(f"{width}s" * (len(packed) // width)).unpack_from(packed))


def content_name(root: PageName, tokens: list[int], media: MediaLayout | None = None) -> PageName:
    """One name for a whole run of tokens, by which two workers check that they mean the same KV."""
    content = root + array("I", tokens).tobytes()
    if media and (mark := media.mark(0, len(tokens))):
        return blake2b(content + mark, digest_size=NAME_BYTES, person=b"kvrelay.media").digest()
    return blake2b(content, digest_size=NAME_BYTES, person=b"kvrelay.content").digest()
