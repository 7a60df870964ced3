"""Compiles a grammar with llguidance, and follows it along one answer."""

import copy
import itertools
import json
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator

import llguidance
from llguidance import LLMatcher

from kvrelay.core.sampling_params import JSON_SPACING, Grammar
from kvrelay.errors import InvalidRequest
from kvrelay.sampling.grammar.messages import MASKED, NextTokens
from kvrelay.sampling.grammar.vocabulary import GrammarVocabulary

# Forced text is found this far ahead, which is about what one step can run. Long text is
# tokenized in pieces of this size, so changing it can change answers.
LOOKAHEAD_BYTES = 256
_LOOKAHEAD_TOKENS = 32  # no further run is looked for after this many
_UNSETTLED_TOKENS = 4  # at the end of a piece, which may merge with the text that follows
_QUOTED_CHARACTERS = 300
# Or every mask would first find all the text that is forced, however long that is.
_NO_FORCING = '%llguidance {"no_forcing": true}'


class Matcher:
    """All that it says follows from the tokens so far. Masks are integers, a bit for each token."""

    def __init__(self, vocabulary: GrammarVocabulary, grammar: Grammar) -> None:
        self._vocabulary = vocabulary
        lark = _as_lark(grammar)
        self._matcher = LLMatcher(vocabulary.tokenizer, lark, log_level=0)
        if self._matcher.is_error():
            raise _refusal(_with_subject(self._matcher.get_error(), lark))
        self._byte_ids = frozenset(vocabulary.id_of_byte.values())
        self._indivisible = _mask_of([*self._byte_ids, *vocabulary.special_token_ids])
        self._added_text = _mask_of(vocabulary.added_text_ids)
        self._endings = 0
        self._run: deque[int] = deque()  # forced, and not yet taken in
        self._mask: int | None = None  # at this position, once computed
        self._look_ahead()  # some faults show only here, and every fork starts warm

    def begin(self, stop_token_ids: Collection[int]) -> None:
        """A stop token that is ordinary text ends an answer only where the grammar has it."""
        vocabulary = self._vocabulary
        tags = {
            token
            for token in vocabulary.added_text_ids
            if re.fullmatch(rb"<.*>", vocabulary.tokens[token])
        }
        self._endings = _mask_of(
            tags.union(vocabulary.special_token_ids).intersection(stop_token_ids)
        )
        if not self._endings:
            raise InvalidRequest("A grammar needs an end-of-sequence token, and there is none.")

    def accept(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._look_ahead()  # at every position, so that a replay finds the same runs
            if self._run and self._run.popleft() != token:
                self._run.clear()
            self._matcher.consume_token(token)
            self._mask = None

    def next_tokens(self) -> NextTokens:
        forced: list[int] = []
        while len(forced) < _LOOKAHEAD_TOKENS:
            try:
                self._look_ahead()
            except InvalidRequest:
                if forced:  # the answer may end before the fault, and else it is raised again
                    break
                raise
            if self._run:
                forced += self._run
                self.accept(list(self._run))
            elif self._matcher.is_stopped():
                return NextTokens([*forced, min(_tokens_in(self._endings))], None)
            else:
                return NextTokens(forced, self._mask_for_sampler())
        return NextTokens(forced, None)

    def preview(self, draft: list[int]) -> NextTokens:
        """As `messages.Preview` has it. Only where `next_tokens` ended with a mask."""
        scout = copy.copy(self)
        scout._matcher, scout._run = self._matcher.deep_copy(), deque()
        forced: list[int] = []
        mask: bytes | None = self._mask_for_sampler()
        following, masks = [], b""
        for token in draft:
            if forced:
                if forced.pop(0) != token:
                    break
            elif mask and mask[token // 8] >> token % 8 & 1 and not self._endings >> token & 1:
                scout.accept([token])
                forced, mask = scout.next_tokens()
            else:
                break
            if forced:
                following.append(forced[0])
            elif mask:
                following.append(MASKED)
                masks += mask
        return NextTokens(following, masks)

    def _look_ahead(self) -> None:
        """Find the run of forced tokens that starts here, or else the mask."""
        if self._run or self._mask is not None:
            return
        matcher = self._matcher
        mask = _allowed(matcher)
        if (first := self._only_choice(matcher, mask)) is not None:
            ahead = list(itertools.islice(self._forced_from(first), LOOKAHEAD_BYTES))
            if len(ahead) == LOOKAHEAD_BYTES:
                tokens = self._tokenized(ahead)
                self._run.extend(tokens[:-_UNSETTLED_TOKENS] or tokens[:1])
            else:  # it is short, so llguidance may find all of it
                matcher.compute_ff_bytes()
                self._run.extend(matcher.compute_ff_tokens())
        if not self._run:
            _check(matcher)
            self._mask = mask

    def _forced_from(self, first: int) -> Iterator[int]:
        """What is forced, as a token for each byte or marker."""
        scout = self._matcher.deep_copy()
        token: int | None = first
        while token is not None:
            yield token
            scout.consume_token(token)
            token = self._only_choice(scout, _allowed(scout))

    def _only_choice(self, matcher: LLMatcher, mask: int) -> int | None:
        """The byte or marker that must come next, if there is just one."""
        choices = mask & self._indivisible
        if choices & (choices - 1) or matcher.is_stopped():
            return None
        for token in _tokens_in(mask & self._added_text):
            if not self._matches_as_text(matcher, token):  # so the grammar names it by its id
                choices |= 1 << token
        token = choices.bit_length() - 1
        return (
            token if choices.bit_count() == 1 and token != self._vocabulary.eos_token_id else None
        )

    def _matches_as_text(self, matcher: LLMatcher, token: int) -> bool:
        id_of_byte, text = self._vocabulary.id_of_byte, self._vocabulary.tokens[token]
        spelled = [id_of_byte[byte] for byte in text if byte in id_of_byte]
        return matcher.validate_tokens(spelled) == len(text)

    def _tokenized(self, forced: list[int]) -> list[int]:
        vocabulary, tokens = self._vocabulary, []
        for is_text, group in itertools.groupby(forced, self._byte_ids.__contains__):
            if is_text:
                text = b"".join(vocabulary.tokens[token] for token in group)
                tokens += vocabulary.tokenizer.tokenize_bytes(text)
            else:
                tokens += group
        return tokens

    def _mask_for_sampler(self) -> bytes:
        """With the request's own endings, wherever the grammar is complete and nowhere else."""
        assert self._mask is not None
        mask, end = self._mask, self._vocabulary.eos_token_id
        if mask >> end & 1:
            mask ^= 1 << end
            mask |= self._endings
        else:
            for token in _tokens_in(mask & self._added_text & self._endings):
                if self._matches_as_text(self._matcher, token):
                    mask ^= 1 << token
        return mask.to_bytes(-(-end // 8), "little")


def _as_lark(grammar: Grammar) -> str:
    """Only Lark can carry llguidance's options."""
    try:
        if grammar.kind == "json_schema":
            wrapped = LLMatcher.grammar_from_json_schema(grammar.text, defaults=JSON_SPACING)
            schema = json.loads(wrapped)["grammars"][0]["json_schema"]
            lark = f"start: %json {json.dumps(schema)}"
        elif grammar.kind == "regex":
            lark = f"start: /{llguidance.regex_to_lark(grammar.text, '')}/"
        else:
            lark = llguidance.grammar_from(grammar.kind, grammar.text)
    except (ValueError, RecursionError) as error:
        raise _refusal(str(error)) from None
    return f"{lark}\n{_NO_FORCING}"


def _allowed(matcher: LLMatcher) -> int:
    return int.from_bytes(matcher.compute_bitmask(), "little")


def _mask_of(tokens: Collection[int]) -> int:
    bits = bytearray(max(tokens, default=0) // 8 + 1)
    for token in tokens:
        bits[token // 8] |= 1 << token % 8
    return int.from_bytes(bits, "little")


def _tokens_in(mask: int) -> Iterator[int]:
    while mask:
        yield (token := mask.bit_length() - 1)
        mask ^= 1 << token


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise _refusal(matcher.get_error())


def _with_subject(reason: str, lark: str) -> str:
    """The router ends each rule for a tool with a comment that names it."""
    place = re.match(r"at (\d+)\(\d+\): ", reason)
    line = "".join(lark.split("\n")[int(place[1]) - 1 :][:1]) if place else ""
    subject = re.fullmatch(r"tool \S+", line.rpartition(" // ")[2])
    return f"in the {subject[0]}, {reason[place.end() :]}" if place and subject else reason


def _refusal(reason: str) -> InvalidRequest:
    # After the reason come numbered lines of the grammar as rewritten, and the parser's state.
    summary = re.split(r" \d+ \| |<state>", " ".join(reason.split()))[0]
    summary = summary.replace("NoExtensionBias", "no text can match it")
    return InvalidRequest(f"The grammar cannot be used: {summary[:_QUOTED_CHARACTERS]}")
