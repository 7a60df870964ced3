"""A chat in the terminal. Answers go to stdout, and everything else to stderr."""

import asyncio
import base64
import contextlib
import io
import mimetypes
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import typer

from kvrelay.client.http import Endpoint, HttpSession, ServerError
from kvrelay.errors import SetupError

_HELP = (
    "/clear forgets the chat, /exit leaves it, Ctrl-C stops an answer.\n"
    "/image PATH attaches an image to your next message."
)
# Every C0 and C1 code but tab and newline. Without them no escape sequence can start.
_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Conversation:
    def __init__(
        self,
        endpoint: Endpoint,
        model: str | None,
        system: str | None,
        sampling: dict[str, Any],
        images: Sequence[str],
    ) -> None:
        self._attached = [_image_part(source) for source in images]
        self._endpoint = endpoint
        self._model = model or asyncio.run(self._served_model())
        self._sampling = sampling
        self._opening = [{"role": "system", "content": system}] if system else []
        # The server's context length bounds this: a turn that it refuses is not kept.
        self._turns: list[dict[str, Any]] = []
        self._is_interactive = sys.stdin.isatty()

    def run(self) -> None:
        """Answer each line of stdin, until its end or /exit."""
        for stream in (sys.stdin, sys.stdout):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="replace")
        if self._is_interactive:
            _note(f"Chatting with {self._model}.\n{_HELP}")
        failed = 0
        for line in _typed_lines() if self._is_interactive else sys.stdin:
            match message := line.strip():
                case "":
                    pass
                case "/exit" | "/quit":
                    break
                case "/clear":
                    self._turns.clear()
                    self._attached.clear()
                    _note("The chat is forgotten.")
                case _ if message.startswith("/image "):
                    self._attach(message.removeprefix("/image ").strip())
                case _ if re.fullmatch(r"/\w+", message):
                    _note(_HELP)
                case _:
                    failed += not self._answer(message)
        if failed and not self._is_interactive:
            raise SetupError(f"{failed} of the messages got no full answer; see the errors above.")

    def _attach(self, source: str) -> None:
        try:
            self._attached.append(_image_part(source))
        except SetupError as error:
            if not self._is_interactive:  # the next line would be answered without its image
                raise
            _note(f"error: {error}", color="red")
        else:
            _note("The image goes with your next message.")

    def _answer(self, message: str) -> bool:
        parts, self._attached = [*self._attached, {"type": "text", "text": message}], []
        question = {"role": "user", "content": parts if len(parts) > 1 else message}
        pieces: list[str] = []
        try:
            finish_reason = asyncio.run(self._stream_answer(question, pieces))
        except KeyboardInterrupt:
            _note("(stopped)")
        except ServerError as error:
            _note(f"error: {error}", color="red")
            if self._turns and str(error).startswith("HTTP 400"):
                _note("If the chat has outgrown the model's context, /clear starts a new one.")
            return False
        else:
            if finish_reason == "length":
                _note("(cut short by --max-tokens or the model's context)")
        if pieces:
            self._turns += [question, {"role": "assistant", "content": "".join(pieces)}]
        return True

    async def _stream_answer(self, question: dict[str, Any], pieces: list[str]) -> str | None:
        """Print the answer as it comes. `pieces` keeps what came, even after Ctrl-C."""
        messages = [*self._opening, *self._turns, question]
        body = {"model": self._model, "messages": messages, "stream": True, **self._sampling}
        finish_reason = None
        try:
            async with (
                HttpSession(self._endpoint) as connection,
                contextlib.aclosing(connection.stream("/v1/chat/completions", body)) as events,
            ):
                async for event in events:
                    for choice in event.get("choices") or ():
                        finish_reason = choice.get("finish_reason") or finish_reason
                        if text := (choice.get("delta") or {}).get("content"):
                            pieces.append(text)
                            print(_CONTROL_CODES.sub("", text), end="", flush=True)
        finally:
            if pieces:
                print(flush=True)
        return finish_reason

    async def _served_model(self) -> str:
        async with HttpSession(self._endpoint) as connection:
            return await connection.first_model()


def _image_part(source: str) -> dict[str, Any]:
    """A message's content part for a file or a URL."""
    url = source
    if not source.startswith(("http://", "https://", "data:")):
        path = _unquoted_path(source)
        try:
            content = base64.b64encode(path.read_bytes()).decode()
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise SetupError(f"The image {source} cannot be read: {reason}.") from None
        url = f"data:{mimetypes.guess_type(path)[0] or 'image/png'};base64,{content}"
    return {"type": "image_url", "image_url": {"url": url}}


def _unquoted_path(source: str) -> Path:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    try:
        (unquoted,) = shlex.split(source)
    except ValueError:
        unquoted = source
    return Path(os.path.expanduser(source if os.path.exists(source) else unquoted))


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - gives `input` line editing and the arrow-key history
    while True:
        try:
            yield input("\n>>> ")
        except KeyboardInterrupt:
            _note("\nType /exit or press Ctrl-D to leave.")
        except EOFError:
            _note("")
            return


def _note(text: str, color: str | None = None) -> None:
    typer.secho(_CONTROL_CODES.sub("", text), err=True, fg=color, dim=color is None)
