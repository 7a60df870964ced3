"""Scores the choices of a `select`."""

from kvrelay.client.batches import DEFAULT_CONCURRENCY, map_in_threads
from kvrelay.client.blocking import Client
from kvrelay.client.options import Messages, Options
from kvrelay.client.programs.transcript import Transcript
from kvrelay.client.results import PositionLogprobs
from kvrelay.errors import InvalidRequest


def score_choices(
    transcript: Transcript, choices: list[str], client: Client, options: Options
) -> list[list[PositionLogprobs]]:
    """For each choice, the logprobs of the tokens that it adds to the transcript."""
    timeout, media = options.get("timeout"), transcript.media_data()

    def tokenize(prompt: str | Messages, prompt_options: Options) -> list[int]:
        return client.tokenize(
            prompt,
            timeout=timeout,
            chat_template_kwargs=options.get("chat_template_kwargs"),
            continue_final_message=prompt_options.get("continue_final_message"),
            image_data=prompt_options.get("image_data"),
            video_data=prompt_options.get("video_data"),
            media_options=transcript.media_options(options),
        )

    def score(choice: str) -> list[PositionLogprobs]:
        token_ids = tokenize(*transcript.with_text(choice).prompt())
        # Not len(before): a choice can merge with the last token, such as a space, before it.
        start = max(_shared_length(before, token_ids) for before in contexts)
        if not 0 < start < len(token_ids):
            raise InvalidRequest(
                f"{choice!r} cannot be scored: it needs a token before it, and one of its own.",
                "choices",
            )
        return client.score(
            token_ids,
            logprob_start_len=start,
            timeout=timeout,
            model=options.get("model"),
            cache_salt=options.get("cache_salt"),
            lora_path=options.get("lora_path"),
            priority=options.get("priority"),
            image_data=media.get("image_data"),
            video_data=media.get("video_data"),
            media_options=transcript.media_options(options),
        ).positions

    contexts = [tokenize(*transcript.prompt())]
    if transcript.turns and not transcript.turns[-1].content:
        # Some templates open a written turn with more than they prompt for, as Qwen3's does with
        # an empty <think> block. That is not part of a choice.
        contexts.append(tokenize(transcript.messages(), {"continue_final_message": True}))
    return map_in_threads(score, choices, DEFAULT_CONCURRENCY)


def _shared_length(one: list[int], other: list[int]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))
