"""The cases of `growth` that turn tokens into text."""

import functools
import itertools
from collections.abc import Callable

from benchmarks.scale.script import Script
from kvrelay.hub import model_folder
from kvrelay.sampling.params import SampledToken
from kvrelay.settings import DEFAULT_MODEL
from kvrelay.text.stops import StopStrings
from kvrelay.text.tokenizer import Tokenizer
from kvrelay.text.vocabulary import Vocabulary
from kvrelay_router.answer import Answer, PromptReport, whole_answers
from kvrelay_router.cluster import Route, TokenUpdate
from kvrelay_router.options import Length, Sampling, Stops, TextOptions
from kvrelay_router.request import FieldNames, GenerationRequest

Work = Callable[[], object]


@functools.cache
def _speech() -> tuple[Vocabulary, list[int]]:
    folder = model_folder(DEFAULT_MODEL, weights=False)
    vocabulary, ids = Tokenizer.load(folder, folder).vocabulary, Script(folder).ids
    for token in ids:  # each is spelled once
        vocabulary.bytes_of(token)
    return vocabulary, ids


def one_request(name: str) -> GenerationRequest:
    return GenerationRequest(
        names=FieldNames("prompt"),
        prompt=[1],
        id=name,
        length=Length(),
        sampling=Sampling(),
        stops=Stops(strings=["the ships that sank", "\n\nUser:"]),
        text=TextOptions(),
    )


def answering(tokens: int) -> Work:
    vocabulary, ids = _speech()
    spoken = itertools.islice(itertools.cycle(ids), tokens)
    updates = [TokenUpdate([SampledToken(token, 0)], None, Route("")) for token in spoken]
    answer = Answer(vocabulary, one_request("a"), PromptReport([1], 1, [], None), None, 0, 0)
    return lambda: whole_answers(map(answer.extend, updates))


def holding_back(tokens: int) -> Work:
    stops = StopStrings(["ab" * 10 + "!", "b" * 20])
    return lambda: "".join(stops.feed("ab") for _ in range(tokens))
