"""The cases of `growth` that turn tokens into text."""

import functools
import itertools
from collections.abc import Callable

from benchmarks.scale.script import Script
from kvrelay.config.hub import model_folder
from kvrelay.config.settings import DEFAULT_MODEL
from kvrelay.core.sampling_params import SampledToken
from kvrelay_router.core.request import FieldNames, InferenceRequest
from kvrelay_router.core.request_state import RequestKind, RequestStats, TokenUpdate
from kvrelay_router.serving.output_collector import OutputCollector
from kvrelay_router.serving.output_processor import OutputProcessor, PromptOutput
from kvrelay_router.tokenizer.detokenizer import StopStrings
from kvrelay_router.tokenizer.tokenizer import ChatOptions, Tokenizer
from kvrelay_router.tokenizer.vocabulary import Vocabulary

Work = Callable[[], object]


@functools.cache
def _speech() -> tuple[Vocabulary, list[int]]:
    folder = model_folder(DEFAULT_MODEL, weights=False)
    tokenizer = Tokenizer.load(folder, folder, ChatOptions(), None, trust_remote_code=False)
    vocabulary, ids = tokenizer.vocabulary, Script(folder).ids
    for token in ids:  # each is spelled once
        vocabulary.bytes_of(token)
    return vocabulary, ids


def one_request(name: str) -> InferenceRequest:
    return InferenceRequest(
        kind=RequestKind.GENERATE,
        names=FieldNames("prompt"),
        prompt=[1],
        id=name,
        stop=["the ships that sank", "\n\nUser:"],
    )


def answering(tokens: int) -> Work:
    vocabulary, ids = _speech()
    spoken = itertools.islice(itertools.cycle(ids), tokens)
    updates = [TokenUpdate([SampledToken(token, 0)], None, RequestStats("")) for token in spoken]
    answer = OutputProcessor(
        vocabulary, one_request("a"), PromptOutput([1], 1, [], None), None, 0, 0
    )

    def gather() -> object:
        answers = OutputCollector()
        for update in updates:
            answers.add(answer.extend(update))
        return answers.as_deltas()

    return gather


def holding_back(tokens: int) -> Work:
    stops = StopStrings(["ab" * 10 + "!", "b" * 20])
    return lambda: "".join(stops.feed("ab") for _ in range(tokens))
