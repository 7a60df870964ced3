"""Reads the YAML file of `--config`. No error quotes a value, which may be a secret."""

import json
from pathlib import Path

import yaml

from kvrelay.config.settings import flag_name, secret_fields
from kvrelay.errors import SetupError

_MAX_CHARACTERS = 1 << 20
_NULL = "tag:yaml.org,2002:null"


def read_config(path: Path) -> list[tuple[str, list[str]]]:
    """Each flag that the file sets, with its values as they would be typed."""
    text = ""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARACTERS + 1)
        if len(text) > _MAX_CHARACTERS:
            raise SetupError(f"--config {path} is too large to be a file of flags.")
        return _flags(path, yaml.compose(text, yaml.SafeLoader))
    except OSError as error:
        raise SetupError(f"Cannot read --config {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SetupError(f"--config {path} is not UTF-8 text: save it as UTF-8.") from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise SetupError(f"--config {path} is not valid YAML{where}. {_advice(text)}") from None


def _advice(text: str) -> str:
    """Text from a web page or a chat brings characters with it that are hard to spot."""
    for number, line in enumerate(text.split("\n"), 1):
        if line.startswith("```"):
            return f"Remove the Markdown fence on line {number}."
        if "\N{NO-BREAK SPACE}" in line:
            return f"Line {number} has a no-break space: replace it with a plain one."
    return "Check its quotes, and indent with spaces."


def _flags(path: Path, root: yaml.Node | None) -> list[tuple[str, list[str]]]:
    if not isinstance(root, yaml.MappingNode):
        raise SetupError(f"--config {path} sets no flag. Write one `flag: value` on each line.")
    flags: dict[str, list[str]] = {}
    for key, value in root.value:
        name = "--" + _as_typed(key).lower().replace("_", "-").lstrip("-")
        if name in flags:  # YAML loaders silently keep the last
            line = key.start_mark.line + 1
            raise SetupError(f"--config {path} sets {name} a second time, on line {line}.")
        items = value.value if isinstance(value, yaml.SequenceNode) else [value]
        flags[name] = [_as_typed(item) for item in items if item.tag != _NULL]
        # An empty key counts as unset, but an empty secret must not turn authentication off.
        if not flags[name] and name in map(flag_name, secret_fields()):
            raise SetupError(f"--config {path} leaves {name} empty: give it a value, or remove it.")
    return [(name, values) for name, values in flags.items() if values]


def _as_typed(node: yaml.Node) -> str:
    """A scalar stays text: YAML's own types would turn the revision 0123 into 83."""
    if isinstance(node, yaml.ScalarNode):
        return str(node.value).strip()
    return json.dumps(yaml.SafeLoader("").construct_document(node))
