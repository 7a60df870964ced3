"""A model's folder as transformers can read it, after an editor has saved files in it."""

import codecs
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kvrelay.errors import SetupError

_TEXT_FILES = ("*.json", "*.jinja", "*.txt", "additional_chat_templates/*.jinja")


@contextlib.contextmanager
def without_byte_order_marks(folder: Path) -> Iterator[Path]:
    """`folder`, or a temporary one that links to its files and has clean copies of the marked ones.

    Transformers takes no encoding: it refuses a marked JSON file, and puts a template's mark into
    every prompt.
    """
    files = (file for pattern in _TEXT_FILES for file in folder.glob(pattern))
    marked = {file for file in files if _is_marked(file)}
    if not marked:
        yield folder
        return
    with contextlib.ExitStack() as stack:
        try:
            clean = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvrelay-")))
            _mirror(folder, clean, marked)
        except OSError as error:
            raise SetupError(
                f"{min(marked)} begins with a byte-order mark, and no clean copy could be made "
                f"({error}): save it without one."
            ) from error
        yield clean


def _is_marked(file: Path) -> bool:
    try:
        with file.open("rb") as opened:
            return opened.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
    except OSError:  # whoever needs the file reports that
        return False


def _mirror(source: Path, target: Path, marked: set[Path]) -> None:
    for entry in source.iterdir():
        copy = target / entry.name
        if entry in marked:
            copy.write_bytes(entry.read_bytes().removeprefix(codecs.BOM_UTF8))
        elif any(file.parent == entry for file in marked):
            copy.mkdir()
            _mirror(entry, copy, marked)
        else:
            copy.symlink_to(entry.absolute())
