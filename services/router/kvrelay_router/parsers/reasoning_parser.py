"""The reasoning parser (--reasoning-parser), and the tags that model families reason between."""

import enum
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kvrelay.errors import SetupError
from kvrelay_router.core.chat import Chat
from kvrelay_router.parsers.cursor import WHITESPACE, Cursor, Reading
from kvrelay_router.parsers.formats import MARKER, TEMPLATE_PARSERS
from kvrelay_router.parsers.tool_call_parser import ToolCallParser, TrailingCalls

_NEWLINE = frozenset("\n")


class ReasoningMode(enum.Enum):
    """Whether an answer begins with reasoning."""

    NEVER = enum.auto()  # the model does not reason, or the prompt has closed its reasoning
    OPTIONAL = enum.auto()  # it reasons if it begins with the opener
    ASSUMED = enum.auto()  # it reasons, with or without the opener
    OPENED = enum.auto()  # the prompt ends inside the reasoning


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str
    after_closer: str = ""
    content_tags: tuple[tuple[str, str], ...] = ()  # the content is between any one pair
    other_framing: tuple[str, ...] = ()

    @cached_property
    def framing(self) -> tuple[str, ...]:
        """What is dropped from the content."""
        tags = [tag for pair in self.content_tags for tag in pair]
        return tuple(filter(None, [self.after_closer, *tags, *self.other_framing]))

    @cached_property
    def markers(self) -> tuple[str, ...]:
        texts = [self.opener, self.closer, *self.framing]
        return tuple(marker for text in texts for marker in MARKER.findall(text) or [text])


THINK = ReasoningFormat("<think>", "</think>")
HARMONY_CHANNELS = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    after_closer="<|start|>assistant",
    content_tags=(("<|channel|>final<|message|>", ""),),
    other_framing=(
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>commentary<|message|>",
        "<|end|>",
    ),
)
_COHERE = ReasoningFormat(
    "<|START_THINKING|>",
    "<|END_THINKING|>",
    content_tags=(("<|START_RESPONSE|>", "<|END_RESPONSE|>"), ("<|START_TEXT|>", "<|END_TEXT|>")),
)
_GEMMA4 = ReasoningFormat("<|channel>thought", "<channel|>")
_SEED_OSS = ReasoningFormat("<seed:think>", "</seed:think>")
_MISTRAL = ReasoningFormat("[THINK]", "[/THINK]")
_KIMI = ReasoningFormat("◁think▷", "◁/think▷")
_APERTUS = ReasoningFormat("<|inner_prefix|>", "<|inner_suffix|>")
_GRANITE = ReasoningFormat("Here is my thought process:", "Here is my response:")
_APRIEL = ReasoningFormat(
    "Here are my reasoning steps:",
    "[BEGIN FINAL RESPONSE]",
    other_framing=("[END FINAL RESPONSE]",),
)
_FORMATS = (
    *(HARMONY_CHANNELS, _COHERE, _GEMMA4, _SEED_OSS, _MISTRAL, _KIMI, _APERTUS, _GRANITE),
    *(_APRIEL, THINK),
)


class Reasoning(NamedTuple):
    format: ReasoningFormat = THINK
    mode: ReasoningMode = ReasoningMode.OPTIONAL  # where the prompt does not settle it


NO_REASONING = Reasoning(THINK, ReasoningMode.NEVER)
_ALWAYS = Reasoning(THINK, ReasoningMode.ASSUMED)

# With SGLang's and vLLM's. Each may be spelled with hyphens or with underscores.
REASONING_PARSERS = {
    **dict.fromkeys(["deepseek-r1", "qwen3-thinking"], _ALWAYS),
    "qwen3": Reasoning(),
    **dict.fromkeys(["minimax", "minimax-m2", "minimax-append-think"], _ALWAYS),
    **dict.fromkeys(["minimax-m2-append-think", "olmo3", "step3", "step3p5"], _ALWAYS),
    **dict.fromkeys(["deepseek-v3", "deepseek-v4", "glm45", "glm47", "holo2"], Reasoning()),
    **dict.fromkeys(["interns1", "kimi-k2", "mimo", "nano-v3", "nemotron-3"], Reasoning()),
    **dict.fromkeys(["nemotron-v3", "dots", "poolside-v1"], Reasoning()),
    **dict.fromkeys(["gpt-oss", "openai-gptoss"], Reasoning(HARMONY_CHANNELS)),
    **dict.fromkeys(["cohere-command3", "cohere-command4"], Reasoning(_COHERE)),
    "apertus2509": Reasoning(_APERTUS),
    "gemma4": Reasoning(_GEMMA4),
    "granite": Reasoning(_GRANITE),
    "kimi": Reasoning(_KIMI),
    "mistral": Reasoning(_MISTRAL),
    "seed-oss": Reasoning(_SEED_OSS),
}


def detect_reasoning(template: str) -> Reasoning:
    """`template` is the source, since many write the tags only under some variable."""
    for each in _FORMATS:
        # Some only strip `</think>` from the history. Harmony's closer also ends Phi's turns.
        if each.opener in template or (each is THINK and each.closer in template):
            return Reasoning(each)
    return NO_REASONING


def choose_reasoning(name: str | None, detected: Reasoning) -> Reasoning | None:
    if name is None:
        return None
    follows_templates = name.replace("-", "_") in ("auto", *TEMPLATE_PARSERS)
    chosen = detected if follows_templates else REASONING_PARSERS.get(name.replace("_", "-"))
    if chosen is None:
        names = ", ".join([*REASONING_PARSERS, *TEMPLATE_PARSERS])
        raise SetupError(f"--reasoning-parser must be one of {names}, auto, not {name!r}.")
    return chosen


def reasoning_mode_after(chat: Chat, prompt_end: bytes, reasoning: Reasoning) -> ReasoningMode:
    """Templates open the reasoning to force it, and close it to skip it."""
    opener, closer = reasoning.format.opener, reasoning.format.closer
    if chat.continue_final_message and (begun := chat.messages[-1].content.strip()):
        is_open = begun.startswith(opener) and closer not in begun
        return ReasoningMode.OPENED if is_open else ReasoningMode.NEVER
    prompt_end = prompt_end.rstrip()
    if prompt_end.endswith(opener.encode()):
        return ReasoningMode.OPENED
    return ReasoningMode.NEVER if prompt_end.endswith(closer.encode()) else reasoning.mode


class ReasoningParser:
    def __init__(
        self,
        cursor: Cursor,
        tags: ReasoningFormat,
        calls: ToolCallParser,
        output: list[str],
        *,
        keeps_tags: bool,
        streams: bool,
    ) -> None:
        """It appends the reasoning to `output`: as it arrives if it `streams`, else once whole."""
        self._cursor = cursor
        self._tags = tags
        self._calls = calls
        self._output = output
        self._keeps_tags = keeps_tags
        self._streams = streams

    def read(self, mode: ReasoningMode) -> Reading[None]:
        """Reads up to the content, which may be at once."""
        if not (yield from self._read_start(mode)):
            return
        cursor, trigger = self._cursor, self._calls.trigger
        held: list[str] = []
        collected = self._output if self._streams else held
        trailing: TrailingCalls | None = None
        while True:
            yield from cursor.read_while(_NEWLINE)
            is_closed = yield from cursor.accept(self._tags.closer)
            if is_closed or not (yield from cursor.peek()):
                break
            if not trailing and trigger and (yield from cursor.sees(trigger)):
                trailing = TrailingCalls(self._calls)
            cursor.read()
            if not trailing:
                collected.append(cursor.take())
            elif not trailing.feed(cursor.take()):
                collected.append(trailing.text)
                trailing = None
        if trailing and not is_closed and trailing.commit():
            cursor.take()
        elif trailing:
            collected.append(trailing.text)
        self._output.extend(held)
        if is_closed:
            yield from self._read_end_of_tag()
        else:
            self._output.append(cursor.take())

    def _read_start(self, mode: ReasoningMode) -> Reading[bool]:
        if mode in (ReasoningMode.NEVER, ReasoningMode.OPENED):
            return mode is ReasoningMode.OPENED
        yield from self._cursor.read_while(WHITESPACE)
        if not (yield from self._cursor.accept(self._tags.opener)):
            return mode is ReasoningMode.ASSUMED
        yield from self._read_end_of_tag()
        return True

    def _read_end_of_tag(self) -> Reading[None]:
        """The newlines beside a tag belong to it: templates put them back."""
        yield from self._cursor.read_while(_NEWLINE)
        tag = self._cursor.take()
        if self._keeps_tags:
            self._output.append(tag)
