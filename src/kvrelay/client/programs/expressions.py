"""What a program can append to its state: text, images, roles, `gen` and `select`."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from kvrelay.client.blocking import Client
from kvrelay.client.media import path_if_local, read_content
from kvrelay.client.options import Options, merge_options
from kvrelay.client.programs.selection import score_choices
from kvrelay.client.programs.transcript import Transcript
from kvrelay.errors import InvalidRequest

# The client and the options are those of the run.
Step = Callable[[Transcript, Client, Options], Transcript]

_GEN_DEFAULTS: Options = {"max_new_tokens": 128}  # as in SGLang


@dataclass(frozen=True)
class Expression:
    """Does nothing until it is appended to a state. `+` joins it to text or to another."""

    steps: tuple[Step, ...]

    def __add__(self, other: "str | Expression") -> "Expression":
        return Expression(self.steps + as_expression(other).steps)

    def __radd__(self, other: str) -> "Expression":
        return as_expression(other) + self

    def __format__(self, spec: str) -> str:
        raise TypeError("An expression has no text yet: join it with +, not in an f-string.")


def as_expression(part: str | Expression) -> Expression:
    if isinstance(part, Expression):
        return part
    if not isinstance(part, str):
        raise TypeError(f"A program takes text and expressions, not {type(part).__name__}.")
    return _edit(lambda transcript: transcript.with_text(part))


def begin_turn(role: str) -> Expression:
    return _edit(lambda transcript: transcript.with_turn_begun(role))


def end_turn() -> Expression:
    return _edit(Transcript.with_turn_ended)


def system(content: str | Expression) -> Expression:
    return begin_turn("system") + content + end_turn()


def user(content: str | Expression) -> Expression:
    return begin_turn("user") + content + end_turn()


def assistant(content: str | Expression) -> Expression:
    return begin_turn("assistant") + content + end_turn()


def image(source: Any) -> Expression:
    """A path, a URL, bytes or a PIL image. A file is read once, and now."""
    content = read_content(path_if_local(source))
    return _edit(lambda transcript: transcript.with_media("image", content))


def video(source: Any, num_frames: int | None = None) -> Expression:
    """As `image`. `num_frames` holds for every video of the program."""
    content = read_content(path_if_local(source))
    return _edit(lambda transcript: transcript.with_media("video", content, num_frames))


def gen(name: str | None = None, **options: Unpack[Options]) -> Expression:
    """Text from the model, kept as the variable `name`. With `choices`, this is `select`."""
    if (choices := options.get("choices")) is not None:
        if others := merge_options(options).keys() - {"choices"}:
            raise InvalidRequest(f"{min(others)} has no effect beside choices.", min(others))
        return select(name, choices)
    return Expression((functools.partial(_generate, name, options),))


def select(name: str | None = None, choices: Sequence[str] = ()) -> Expression:
    """The choice whose tokens have the highest mean logprob, kept as the variable `name`."""
    if isinstance(choices, str) or not choices or not all(choices):
        raise InvalidRequest("choices must be a list of one or more non-empty texts.", "choices")
    return Expression((functools.partial(_select, name, list(choices)),))


def _edit(change: Callable[[Transcript], Transcript]) -> Expression:
    return Expression((lambda transcript, _client, _options: change(transcript),))


def _generate(
    name: str | None, own: Options, transcript: Transcript, client: Client, run_options: Options
) -> Transcript:
    prompt, prompt_options = transcript.prompt()
    options = merge_options(_GEN_DEFAULTS, prompt_options, run_options, own)
    options["media_options"] = transcript.media_options(options)
    if "tools" in options:
        raise InvalidRequest("A program holds only text: for tools, call Client.chat.", "tools")
    answer = client.generate(prompt, options)
    meta_info = {
        "id": answer.rid,
        "finish_reason": answer.finish_reason,
        "output_token_logprobs": answer.logprobs,
        **dataclasses.asdict(answer.usage),
        **dataclasses.asdict(answer.route),
    }
    return transcript.with_answer(name, answer.text, meta_info)


def _select(
    name: str | None,
    choices: list[str],
    transcript: Transcript,
    client: Client,
    run_options: Options,
) -> Transcript:
    scores = score_choices(transcript, choices, client, run_options)
    means = [statistics.fmean(token.logprob for token in tokens) for tokens in scores]
    meta_info = {"normalized_prompt_logprobs": means, "input_token_logprobs": scores}
    return transcript.with_answer(name, choices[means.index(max(means))], meta_info)
