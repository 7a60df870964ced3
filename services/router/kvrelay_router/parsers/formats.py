"""How each model family writes its tool calls. The parser and the grammar both follow this data."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Literal

ID = "\0"  # in a format's text, where the model writes an id or a number for the call
END = "\1"  # the end of the reply

# vLLM's and SGLang's names for the parsers that follow a checkpoint's `response_template`.
TEMPLATE_PARSERS = ("hf", "response_template")

# What may be a token of its own. DeepSeek's is only a part of each tag.
MARKER = re.compile(r"(｜DSML｜|<(?!/?｜DSML)[^<>\s]+>|\[[A-Z_]+\])")  # noqa: RUF001
_WORD = re.compile(rf"{MARKER.pattern}|[][{{}}{ID}]|[^][{{}}<\s{ID}]+|<")


@cache
def words(text: str) -> tuple[str, ...]:
    """The parts of a format's text, between which a model may put any whitespace."""
    return tuple(match[0] for match in _WORD.finditer(text))


@dataclass(frozen=True, slots=True)
class TaggedArguments:
    """Each key and value between tags. Strings are bare, so only the schema tells 1 from "1"."""

    key_opener: str
    key_closer: str
    value_closer: str
    spacing: str = ""  # after each value's closer
    json_key_closer: str = ""  # replaces `key_closer` before a value that is no string

    def write(self, arguments: Mapping[str, Any]) -> str:
        return "".join(
            f"{self.key_opener}{key}{self._value(value)}{self.value_closer}{self.spacing}"
            for key, value in arguments.items()
        )

    def _value(self, value: Any) -> str:
        if isinstance(value, str):
            return self.key_closer + value
        return (self.json_key_closer or self.key_closer) + json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True, slots=True)
class LiteralArguments:
    """Bare keys and literal values, as in a Python call."""

    assignment: str
    separator: str
    quote: str = ""  # around strings, which then have no escapes. Nested keys are then bare too.

    def write(self, arguments: Mapping[str, Any]) -> str:
        return self.separator.join(
            f"{key}{self.assignment}{self._value(value)}" for key, value in arguments.items()
        )

    def _value(self, value: Any) -> str:
        if not self.quote:
            is_constant = value is None or isinstance(value, bool)
            return repr(value) if is_constant else json.dumps(value, ensure_ascii=False)
        if isinstance(value, dict):
            return f"{{{self.write(value)}}}"
        if isinstance(value, list):
            return f"[{self.separator.join(map(self._value, value))}]"
        return self.quote + value + self.quote if isinstance(value, str) else json.dumps(value)


@dataclass(frozen=True)
class ToolCallFormat:
    """Calls are written as: opener, before_name, NAME, after_name, ARGUMENTS, tail, closer."""

    name: str
    signature: str  # a regex that finds it in the chat template's rendering of a tool and a call
    opener: str
    before_name: str = ""
    after_name: tuple[str, ...] = ("",)  # any one of these. The first is the one that is written.
    arguments: TaggedArguments | LiteralArguments | None = None  # None for a JSON object
    tail: str = ""
    closer: str = ""
    separator: str | None = ""  # between calls. None if a turn holds only one.
    shares_opener: bool = False  # one opener and one closer enclose all the calls
    is_object: bool = False  # the name and the arguments are in one JSON object, in any order
    may_omit_opener: bool = False  # its trigger, at the start of a reply
    ids: Literal["any", "short", "indexed"] = "any"  # those that its templates take
    variants: tuple["ToolCallFormat", ...] = ()  # read as well, but never written or enforced

    @cached_property
    def trigger(self) -> str:
        """The part of the opener that tells calls from content."""
        return self.opener.rstrip("[ \n")

    @cached_property
    def after_trigger(self) -> str:
        return self.opener.removeprefix(self.trigger)

    @property
    def bare_start(self) -> str:
        """The first character of a call that has no trigger."""
        return (self.after_trigger + self.before_name)[:1]

    @property
    def bare_closer(self) -> str:
        return MARKER.sub("", self.closer)

    @cached_property
    def sequels(self) -> tuple[str, str]:
        """What may follow the first text after a call's arguments: another call, or nothing."""
        rest = self.closer if self.tail else ""
        return (self.before_name if self.shares_opener else rest + self.trigger), rest + END

    @cached_property
    def markers(self) -> tuple[str, ...]:
        texts = [self.opener, self.before_name, *self.after_name, self.tail, self.closer]
        if isinstance(tags := self.arguments, TaggedArguments):
            texts += [tags.key_opener, tags.key_closer, tags.value_closer]
        elif tags:
            texts.append(tags.quote)
        texts += [marker for variant in self.variants for marker in variant.markers]
        return tuple(dict.fromkeys(MARKER.findall(" ".join(texts))))

    def write(self, name: str, arguments: str) -> str:
        """One call. `arguments` is a JSON object."""
        return self.write_all([(name, arguments)])

    def write_all(self, calls: list[tuple[str, str]]) -> str:
        opener, closer = self.opener, self.closer
        if self.may_omit_opener:
            opener, closer = self.after_trigger, self.bare_closer
        written = [
            self.before_name.replace(ID, str(number))
            + name
            + self.after_name[0].replace(ID, str(number))
            + (self.arguments.write(json.loads(arguments)) if self.arguments else arguments)
            + self.tail
            for number, (name, arguments) in enumerate(calls)
        ]
        separator = "\n" if self.separator is None else self.separator
        if self.shares_opener:
            return opener + separator.join(written) + closer
        return separator.join(opener + call + closer for call in written)


HERMES = ToolCallFormat(
    "hermes",
    signature=r'<tool_call>\s*\{\s*"(name|arguments)"',
    opener="<tool_call>\n",
    before_name='{"name": "',
    after_name=('", "arguments": ',),
    tail="}",
    closer="\n</tool_call>",
    separator="\n",
    is_object=True,
)
LONGCAT = replace(
    HERMES,
    name="longcat",
    signature="<longcat_tool_call>",
    opener="<longcat_tool_call>\n",
    closer="\n</longcat_tool_call>",
)
LLAMA3 = replace(
    HERMES,
    name="llama3",
    signature=r'<\|end_header_id\|>\s*\{"name": "[^"]*", "parameters": ',
    opener="<|python_tag|>",
    after_name=('", "parameters": ',),
    closer="",
    separator=None,
    may_omit_opener=True,
)
GIGACHAT3 = replace(
    HERMES,
    name="gigachat3",
    signature=r"function call<\|role_sep\|>\s*\{",
    opener="function call<|role_sep|>\n",
    closer="",
    separator=None,
)
GIGACHAT31 = replace(
    GIGACHAT3, name="gigachat31", signature=r"<\|function_call\|>", opener="<|function_call|>"
)


def _json_list(name: str, trigger: str, closer: str = "") -> ToolCallFormat:
    return replace(
        HERMES,
        name=name,
        signature=re.escape(trigger),
        opener=f"{trigger}[",
        closer=f"]{closer}",
        separator=", ",
        shares_opener=True,
    )


GRANITE = _json_list("granite", "<|tool_call|>")
JAMBA = replace(
    _json_list("jamba", "<tool_calls>", "</tool_calls>"), signature=r"<tool_calls>\s*\["
)
PHI4_MINI = _json_list("phi4_mini_json", "functools")
COMMAND_R = replace(
    _json_list("command_r", "Action:\n```json\n", "\n```"),
    signature=r"Action:\s*```json",
    before_name='{"tool_name": "',
    after_name=('", "parameters": ',),
)
COMMAND_A = replace(
    _json_list("command_a", "<|START_ACTION|>", "<|END_ACTION|>"),
    opener="<|START_ACTION|>[\n    ",
    before_name=f'{{"tool_call_id": "{ID}", "tool_name": "',
    after_name=('", "parameters": ',),
    separator=",\n    ",
    closer="\n]<|END_ACTION|>",
)
APERTUS = replace(
    _json_list("apertus", "<|tools_prefix|>", "<|tools_suffix|>"),
    before_name='{"',
    after_name=('": ',),
    is_object=False,
)

_MISTRAL_LISTED = replace(_json_list("mistral", "[TOOL_CALLS]"), ids="short")
_MISTRAL_MARKED = ToolCallFormat(  # since Mistral Small 3.2
    "mistral_marked",
    signature=r"(?s)\[TOOL_CALLS\].*\[ARGS\]",
    opener="[TOOL_CALLS]",
    after_name=("[ARGS]", f"[CALL_ID]{ID}[ARGS]"),
    ids="short",
)
_MISTRAL_UNMARKED = replace(_MISTRAL_MARKED, after_name=("", f"[CALL_ID]{ID}"))
MISTRAL = replace(_MISTRAL_LISTED, variants=(_MISTRAL_MARKED, _MISTRAL_UNMARKED))
MISTRAL_MARKED = replace(_MISTRAL_MARKED, variants=(_MISTRAL_LISTED, _MISTRAL_UNMARKED))

FUNCTIONARY = ToolCallFormat(
    "functionary",
    signature=r"<function=\w+>\{",
    opener="<function=",
    after_name=(">",),
    closer="</function>",
)
KIMI_K2 = ToolCallFormat(
    "kimi_k2",
    signature=r"<\|tool_calls_section_begin\|>|tool_declare<\|im_middle\|>",
    opener="<|tool_calls_section_begin|>",
    before_name="<|tool_call_begin|>functions.",
    after_name=(f":{ID}<|tool_call_argument_begin|>",),
    tail="<|tool_call_end|>",
    closer="<|tool_calls_section_end|>",
    shares_opener=True,
    ids="indexed",
)

# The recipient comes after the channel or before it. `<|call|>`, which follows, ends the sequence.
_CONTENT_TYPES = (" <|constrain|>json<|message|>", " json<|message|>", "<|message|>")
_HARMONY = ToolCallFormat(
    "harmony",
    signature=r"to=functions\.",
    opener="<|channel|>commentary to=functions.",
    after_name=_CONTENT_TYPES,
    separator=None,
)
HARMONY = replace(
    _HARMONY,
    variants=(
        replace(_HARMONY, opener="<|channel|>analysis to=functions."),
        replace(
            _HARMONY,
            opener="to=functions.",
            after_name=tuple(f"<|channel|>commentary{each}" for each in _CONTENT_TYPES),
        ),
    ),
)


def _deepseek(text: str) -> str:
    """DeepSeek's markers have full-width bars."""
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}")


DEEPSEEK_V31 = ToolCallFormat(
    "deepseekv31",
    signature=_deepseek("<|tool▁call▁begin|>"),
    opener=_deepseek("<|tool▁calls▁begin|>"),
    before_name=_deepseek("<|tool▁call▁begin|>"),
    after_name=(_deepseek("<|tool▁sep|>"),),
    tail=_deepseek("<|tool▁call▁end|>"),
    closer=_deepseek("<|tool▁calls▁end|>"),
    shares_opener=True,
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    name="deepseekv3",
    signature=_deepseek("function<|tool▁sep|>"),
    before_name=_deepseek("<|tool▁call▁begin|>function<|tool▁sep|>"),
    after_name=("\n```json\n",),
    tail=_deepseek("\n```<|tool▁call▁end|>"),
    separator="\n",
)
DEEPSEEK_V32 = ToolCallFormat(
    "deepseekv32",
    signature=_deepseek("<|DSML|function_calls>"),
    opener=_deepseek("<|DSML|function_calls>\n"),
    before_name=_deepseek('<|DSML|invoke name="'),
    after_name=('">\n',),
    arguments=TaggedArguments(
        _deepseek('<|DSML|parameter name="'),
        '" string="true">',
        _deepseek("</|DSML|parameter>"),
        spacing="\n",
        json_key_closer='" string="false">',
    ),
    tail=_deepseek("</|DSML|invoke>\n"),
    closer=_deepseek("</|DSML|function_calls>"),
    shares_opener=True,
)
DEEPSEEK_V4 = replace(
    DEEPSEEK_V32,
    name="deepseekv4",
    signature=_deepseek("<|DSML|tool_calls>"),
    opener=_deepseek("<|DSML|tool_calls>\n"),
    closer=_deepseek("</|DSML|tool_calls>"),
)
MINIMAX_M2 = ToolCallFormat(
    "minimax_m2",
    signature="<minimax:tool_call>",
    opener="<minimax:tool_call>\n",
    before_name='<invoke name="',
    after_name=('">\n',),
    arguments=TaggedArguments('<parameter name="', '">', "</parameter>", spacing="\n"),
    tail="</invoke>\n",
    closer="</minimax:tool_call>",
    shares_opener=True,
)
QWEN3_CODER = ToolCallFormat(
    "qwen3_coder",
    signature=r"<tool_call>\s*<function=",
    opener="<tool_call>\n",
    before_name="<function=",
    after_name=(">\n",),
    arguments=TaggedArguments("<parameter=", ">\n", "\n</parameter>", spacing="\n"),
    tail="</function>\n",
    closer="</tool_call>",
    separator="\n",
)
SEED_OSS = replace(
    QWEN3_CODER,
    name="seed_oss",
    signature="<seed:tool_call>",
    opener="<seed:tool_call>\n",
    arguments=TaggedArguments("<parameter=", ">", "</parameter>", spacing="\n"),
    closer="</seed:tool_call>",
)
GLM45 = ToolCallFormat(
    "glm45",
    signature="</arg_key>\n<arg_value>",
    opener="<tool_call>",
    after_name=("\n",),
    arguments=TaggedArguments("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", spacing="\n"),
    closer="</tool_call>",
    separator="\n",
)
GLM47 = replace(
    GLM45,
    name="glm47",
    signature="</arg_key><arg_value>",
    after_name=("",),
    arguments=TaggedArguments("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    separator="",
)
GEMMA4 = ToolCallFormat(
    "gemma4",
    signature=r"<\|tool_call>call:",
    opener="<|tool_call>",
    before_name="call:",
    after_name=("{",),
    arguments=LiteralArguments(":", ",", quote='<|"|>'),
    tail="}",
    closer="<tool_call|>",
)
PYTHONIC = ToolCallFormat(
    "pythonic",
    signature=r"<\|python_start\|>|\[\w+\(\w+=",
    opener="<|python_start|>[",
    after_name=("(",),
    arguments=LiteralArguments("=", ", "),
    tail=")",
    closer="]<|python_end|>",
    separator=", ",
    shares_opener=True,
    may_omit_opener=True,
)
LFM2 = replace(
    PYTHONIC,
    name="lfm2",
    signature=r"<\|tool_call_start\|>|List of tools: (<\|tool_list_start\|>)?\[",
    opener="<|tool_call_start|>[",
    closer="]<|tool_call_end|>",
    may_omit_opener=False,
)
OLMO3 = replace(
    LFM2,
    name="olmo3",
    signature=r"<function_calls>\w+\(",
    opener="<function_calls>",
    closer="</function_calls>",
    separator="\n",
)

# In the order of detection: where two signatures could match, the narrower comes first.
FORMATS = (
    *(HERMES, QWEN3_CODER, SEED_OSS, GLM45, GLM47, MINIMAX_M2, HARMONY, KIMI_K2, GEMMA4),
    *(DEEPSEEK_V3, DEEPSEEK_V31, DEEPSEEK_V32, DEEPSEEK_V4, MISTRAL_MARKED, MISTRAL, LLAMA3),
    *(GRANITE, COMMAND_A, COMMAND_R, APERTUS, JAMBA, LONGCAT, GIGACHAT31, GIGACHAT3),
    *(FUNCTIONARY, PHI4_MINI, LFM2, OLMO3, PYTHONIC),
)
