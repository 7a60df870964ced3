"""How model families mark tool calls and reasoning in their text."""

import enum
import re
from dataclasses import dataclass, replace
from typing import Literal

from kvrelay.errors import SetupError

THINK_OPENER = "<think>"
THINK_CLOSER = "</think>"
ID_MARKER = "[CALL_ID]"
ARGUMENTS_MARKER = "[ARGS]"


@dataclass(frozen=True, slots=True)
class CallFormat:
    # tagged:  OPENER {"name": …, "arguments": …} CLOSER, for each call
    # single:  OPENER {"name": …, "parameters": …}
    # listed:  OPENER [{"name": …, "arguments": …}, …]
    # marked:  OPENER name [ARGS] {…}, for each call
    layout: Literal["tagged", "single", "listed", "marked"]
    opener: str
    closer: str = ""
    arguments_key: str = "arguments"
    may_omit_opener: bool = False  # at the start of a reply
    has_short_ids: bool = False  # its templates take only ids of nine letters and digits

    @property
    def markers(self) -> tuple[str, ...]:
        if self.layout in ("listed", "marked"):
            return (self.opener, ID_MARKER, ARGUMENTS_MARKER)
        return (self.opener, self.closer) if self.closer else (self.opener,)

    def object_head(self, name: str) -> str:
        """A call's JSON object, up to its arguments."""
        return f'{{"name": "{name}", "{self.arguments_key}": '

    def write(self, name: str, arguments: str) -> str:
        call = f"{self.object_head(name)}{arguments}}}"
        return {
            "tagged": f"{self.opener}\n{call}\n{self.closer}",
            "single": call,
            "listed": f"{self.opener}[{call}]",
            "marked": f"{self.opener}{name}{ARGUMENTS_MARKER}{arguments}",
        }[self.layout]


HERMES = CallFormat("tagged", "<tool_call>", "</tool_call>")
LLAMA3 = CallFormat("single", "<|python_tag|>", arguments_key="parameters", may_omit_opener=True)
MISTRAL = CallFormat("listed", "[TOOL_CALLS]", has_short_ids=True)
MISTRAL_MARKED = replace(MISTRAL, layout="marked")  # since Mistral Small 3.2

# The names are SGLang's.
_CALL_FORMATS = {
    "hermes": HERMES,
    "qwen": HERMES,
    "qwen25": HERMES,
    "llama3": LLAMA3,
    "mistral": MISTRAL,
}
_SIGNS = {
    HERMES: re.compile(r'<tool_call>\s*\{\s*"(name|arguments)"'),
    MISTRAL: re.compile(r"\[TOOL_CALLS\]"),
    LLAMA3: re.compile(r'<\|end_header_id\|>\s*\{"name": "[^"]*", "parameters": '),
}


def choose_call_format(name: str, sample: str) -> CallFormat | None:
    """`sample` is the chat template's rendering of a call. None if `auto` does not know it."""
    if name == "auto":
        chosen = next((each for each, sign in _SIGNS.items() if sign.search(sample)), None)
    elif name in _CALL_FORMATS:
        chosen = _CALL_FORMATS[name]
    else:
        raise SetupError(
            f"--tool-call-parser must be one of auto, {', '.join(_CALL_FORMATS)}, not {name!r}."
        )
    return MISTRAL_MARKED if chosen is MISTRAL and ARGUMENTS_MARKER in sample else chosen


class Thinking(enum.Enum):
    """Where a reply stands before its first token."""

    NEVER = enum.auto()  # the model does not reason, or the prompt has closed its reasoning
    OPTIONAL = enum.auto()  # it reasons if it begins with the opener
    ASSUMED = enum.auto()  # it reasons, with or without the opener
    OPENED = enum.auto()  # the prompt ends inside the reasoning


_REASONING_PARSERS = {
    "deepseek-r1": Thinking.ASSUMED,
    "qwen3": Thinking.OPTIONAL,
    "qwen3-thinking": Thinking.ASSUMED,
}


def choose_thinking(name: str | None) -> Thinking:
    """How replies begin where the prompt does not settle it."""
    if name is None:
        return Thinking.NEVER
    if name not in _REASONING_PARSERS:
        raise SetupError(
            f"--reasoning-parser must be one of {', '.join(_REASONING_PARSERS)}, not {name!r}."
        )
    return _REASONING_PARSERS[name]
