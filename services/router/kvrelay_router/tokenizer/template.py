"""Renders a chat template, with plain text for tools that it cannot show, and within limits."""

import hashlib
import inspect
import json
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from kvrelay.errors import InvalidRequest, SetupError
from kvrelay_router.core.chat import Chat, ChatTurn, EarlierToolCall, Tool
from kvrelay_router.core.media import Modality
from kvrelay_router.parsers.tool_call_parser import HERMES, ToolCallFormat, choose_tool_call_format
from kvrelay_router.tokenizer.content_format import ContentFormat

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_Turn = dict[str, Any]

_MAX_QUOTED_CHARACTERS = 300
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")

# Each text is one that no template holds, so finding it in a prompt shows that it was rendered.
_PROBE_TOOL = Tool(
    "probe",
    "probe-description",
    {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}},
)
_PROBE_QUESTION = ChatTurn("user", "probe-question")
_PROBE_ROUND = [
    _PROBE_QUESTION,
    ChatTurn(
        "assistant", "", tool_calls=[EarlierToolCall("probe0000", "probe", '{"x": "probe-value"}')]
    ),
    ChatTurn("tool", "probe-result", tool_call_id="probe0000"),
]

_TEMPLATE_FILE = "<template>"  # Jinja's name for the code of a template that came as a string


class ChatTemplate:
    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        file: str | None,
        tool_call_parser: str,
        placeholders: Mapping[Modality, str] | None,
    ) -> None:
        """`file` replaces the tokenizer's own template. A text model has no `placeholders`."""
        self._tokenizer = tokenizer
        self._source = None if file is None else _read_template(file)
        self.exists = file is not None or bool(tokenizer.chat_template)
        # These would steer transformers, not the template: `chat_template` would replace it.
        self._reserved_kwargs = {
            *inspect.signature(tokenizer.apply_chat_template).parameters,
            "conversations",
            "messages",
            "self",
        }
        self._content_format: ContentFormat | None = None  # until it has probed the template
        if placeholders is not None:
            self._content_format = ContentFormat(self._try, placeholders)
        if file is not None:
            self._check_custom_template(file)

        listing = self._probe([_PROBE_QUESTION], [_PROBE_TOOL])
        self._shows_tools = "probe-description" in listing
        # Some tokenizers have a second template, used only when there are tools.
        rounds = {
            True: self._probe(_PROBE_ROUND, [_PROBE_TOOL]),
            False: self._probe(_PROBE_ROUND, []),
        }
        self._shows_calls = {
            has_tools: "probe-value" in prompt and "probe-result" in prompt
            for has_tools, prompt in rounds.items()
        }
        # None if the template teaches the model a format that no parser here reads.
        self.call_format = choose_tool_call_format(tool_call_parser, listing + rounds[True]) or (
            None if self._shows_tools else HERMES
        )

    def render(self, chat: Chat) -> str:
        """The prompt for the assistant's reply. It already holds its special tokens."""
        self._check(chat)
        call_format = self.call_format or HERMES
        tools = chat.tool_use.shown
        turns = [message.for_template() for message in chat.messages]
        if not self._shows_calls[bool(tools)]:
            turns = _with_calls_as_text(turns, call_format)
        elif call_format.has_short_ids:
            _shorten_ids(turns)
        if tools and not self._shows_tools:
            _describe_tools(turns, tools, call_format)
            tools = ()
        try:
            return self._apply(
                turns,
                tools,
                continues=chat.continue_final_message,
                opens_reply=chat.opens_reply,
                variables=chat.template_variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            reason = str(error)[:_MAX_QUOTED_CHARACTERS]
            raise InvalidRequest(
                f"The model's chat template refused these messages: {reason}", "messages"
            ) from error

    def _check(self, chat: Chat) -> None:
        if not self.exists:
            raise InvalidRequest(
                "This model has no chat template: send a text prompt instead of messages, or "
                "serve it with --chat-template.",
                "messages",
            )
        if reserved := self._reserved_kwargs.intersection(chat.template_kwargs):
            raise InvalidRequest(
                f"chat_template_kwargs may not set {min(reserved)}.", "chat_template_kwargs"
            )
        if chat.tool_use.shown and self.call_format is None:
            raise InvalidRequest(
                "tools cannot be used: this model's chat template writes calls in an unknown "
                "format. Serve it with --tool-call-parser or --chat-template.",
                "tools",
            )

    def _apply(
        self,
        turns: list[_Turn],
        tools: Sequence[Tool],
        *,
        continues: bool = False,
        opens_reply: bool = True,
        variables: Any = None,
    ) -> str:
        prompt = self._tokenizer.apply_chat_template(
            list(map(self._content_format.convert, turns)) if self._content_format else turns,
            tools=[tool.for_template() for tool in tools] or None,
            chat_template=self._source,
            tokenize=False,
            add_generation_prompt=opens_reply and not continues,
            continue_final_message=continues,
            **(variables or {}),
        )
        return str(prompt)

    def _probe(self, messages: Sequence[ChatTurn], tools: Sequence[Tool]) -> str:
        return self._try([message.for_template() for message in messages], tools)

    def _try(self, turns: list[_Turn], tools: Sequence[Tool] = ()) -> str:
        """Empty if the template refuses, as many do at the sight of a tool."""
        try:
            return self._apply(turns, tools)
        except Exception:
            return ""

    def _check_custom_template(self, file: str) -> None:
        try:
            prompt = self._apply([_PROBE_QUESTION.for_template()], [])
        except Exception as error:
            line = f"line {error.lineno}: " if hasattr(error, "lineno") else ""
            reason = " ".join(str(error).split())[:_MAX_QUOTED_CHARACTERS]
            raise SetupError(
                f"--chat-template {file} fails on a single user message ({line}{reason}): "
                "repair it."
            ) from error
        if _PROBE_QUESTION.content not in prompt:
            raise SetupError(
                f"--chat-template {file} leaves the user's message out of the prompt: pass a "
                "Jinja template that writes each of `messages`."
            )


def _read_template(file: str) -> str:
    try:
        source = Path(file).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(
            f"--chat-template {file} cannot be read ({error}): pass the path of a Jinja file."
        ) from error
    # Jinja would add an editor's blank lines to every prompt. After text they may be meant.
    trimmed = source.rstrip()
    return trimmed if trimmed.endswith(("%}", "#}")) else source


def _shorten_ids(turns: list[_Turn]) -> None:
    """A hash, so that a call and its result agree, in this request and the next."""

    def shorten(call_id: str) -> str:
        if _SHORT_ID.fullmatch(call_id):
            return call_id
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]

    for turn in turns:
        for call in turn.get("tool_calls", ()):
            call["id"] = shorten(call["id"])
        if "tool_call_id" in turn:
            turn["tool_call_id"] = shorten(turn["tool_call_id"])


def _with_calls_as_text(turns: list[_Turn], call_format: ToolCallFormat) -> list[_Turn]:
    """Results that follow each other share a user turn, since many templates need alternation."""
    rewritten: list[_Turn] = []
    results: list[str] = []
    for turn, following in zip(turns, [*turns[1:], None], strict=True):
        if turn["role"] == "tool":
            results.append(f"<tool_response>\n{turn['content']}\n</tool_response>")
            if following is None or following["role"] != "tool":
                rewritten.append({"role": "user", "content": "\n".join(results)})
                results = []
            continue
        functions = [call["function"] for call in turn.pop("tool_calls", ())]
        calls = [call_format.write(each["name"], _json(each["arguments"])) for each in functions]
        turn["content"] = "\n".join(filter(None, [turn["content"], *calls]))
        rewritten.append(turn)
    return rewritten


def _describe_tools(turns: list[_Turn], tools: Sequence[Tool], call_format: ToolCallFormat) -> None:
    """Adds no system message: some templates refuse one, and others would drop their default."""
    description = "\n".join(
        [
            "These functions are available, each with the JSON schema of its arguments:",
            *(_json(tool.for_template()["function"]) for tool in tools),
            "",
            "To call one, reply in this form:",
            call_format.write("function_name", '{"argument_name": "value"}'),
        ]
    )
    first = turns[0]
    if first["role"] == "system":
        first["content"] += f"\n\n{description}"
    else:
        first["content"] = f"{description}\n\n{first['content']}"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class RenderStopped(BaseException):
    """Not an `Exception`, which would be taken for the template's own refusal."""


class TookTooLong(RenderStopped):
    pass


class WroteTooMuch(RenderStopped):
    pass


def render_within(render: Callable[[], str], seconds: float, characters: int) -> str:
    """Stops a template that runs for over `seconds` of CPU time, or writes too much.

    Some take quadratic time in the messages, and a caller can make `eos_token`, which many write
    after every message, as long as a whole body. Jinja has no limits, hence the profiler hook.
    """
    deadline, written = time.thread_time() + seconds, 0
    earliest = time.monotonic() + seconds  # a clock that is far quicker to read

    def watch(frame: FrameType, event: str, value: Any) -> None:
        nonlocal written
        if event != "return":
            return
        if frame.f_code.co_filename == _TEMPLATE_FILE:
            if frame.f_code.co_name == "root" and isinstance(value, str):  # it yields the output
                written += len(value)
                if written > characters:
                    raise WroteTooMuch
        elif not (frame.f_back and frame.f_back.f_code.co_filename == _TEMPLATE_FILE):
            return  # other code is not written to be interrupted
        if time.monotonic() > earliest and time.thread_time() > deadline:
            raise TookTooLong

    earlier = sys.getprofile()
    sys.setprofile(watch)
    try:
        return render()
    finally:
        sys.setprofile(earlier)
