"""Makes one prompt of a query and a document, in the format that the model was trained on."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from kvrelay_router.core.chat import Chat, ChatTurn, thinking_switches
from kvrelay_router.core.field_checks import invalid
from kvrelay_router.core.request import InferenceRequest
from kvrelay_router.core.request_state import RequestKind
from kvrelay_router.core.rerank import RerankQuery
from kvrelay_router.core.truncation import Truncation
from kvrelay_router.serving.served_model import ServedModel
from kvrelay_router.tokenizer.tokenizer import Tokenizer

# Qwen3-Reranker's wording. Any model that follows instructions can answer it.
_JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)
_DEFAULT_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"

Encode = Callable[[InferenceRequest], Awaitable[Sequence[int]]]


async def encode_pair(
    request: InferenceRequest, model: ServedModel, max_length: int, encode: Encode
) -> Sequence[int]:
    """Truncation spares what stands around the two texts: the score is read at the prompt's end."""
    query, document = request.query, request.prompt
    assert query
    assert isinstance(document, str)
    tokenizer, truncation = (
        model.tokenizer_for(request.names.prompt),
        request.truncation_within(max_length),
    )
    if request.kind is RequestKind.POOL and not tokenizer.template.pair_roles:
        if not model.cross_encoder.separates_pairs:
            return await encode(replace(request, prompt=query.text + document))
        return await _encode_joined(request, (query.text, document), tokenizer, truncation, encode)

    def prompt_for(query_text: str, document: str) -> InferenceRequest:
        chat = _as_chat(replace(query, text=query_text), document, tokenizer, request.kind)
        return replace(request, prompt=chat)

    token_ids = await encode(prompt_for(query.text, document))
    if not truncation or len(token_ids) < truncation.tokens:
        return token_ids
    # The template's own tokens are those that two different pairs have in common.
    first, second = [await encode(replace(prompt_for(x, x), truncation=None)) for x in "ab"]
    if len(first) > truncation.tokens:
        raise invalid(
            "truncate_prompt_tokens", f"must be at least {len(first)}, to hold the model's template"
        )
    if truncation.side == "left":
        head = _common_start(first, second)
        return [*head, *token_ids[len(head) :]]
    tail = _common_start(first[::-1], second[::-1])[::-1]
    return [*token_ids[: len(token_ids) - len(tail)], *tail]


async def _encode_joined(
    request: InferenceRequest,
    texts: tuple[str, str],
    tokenizer: Tokenizer,
    truncation: Truncation | None,
    encode: Encode,
) -> Sequence[int]:
    """As the tokenizer's `text_pair` does, but in bounded pieces."""
    query, document = [
        await encode(replace(request, prompt=text, add_special_tokens=False)) for text in texts
    ]
    before, between, after = tokenizer.added_around_pair()
    token_ids = [*before, *query, *between, *document, *after]
    return truncation.cut(token_ids, (len(before), len(after))) if truncation else token_ids


def _as_chat(query: RerankQuery, document: str, tokenizer: Tokenizer, kind: RequestKind) -> Chat:
    instruction = query.instruction
    if not (roles := tokenizer.template.pair_roles):
        question = (
            f"<Instruct>: {instruction or _DEFAULT_INSTRUCTION}\n"
            f"<Query>: {query.text}\n<Document>: {document}"
        )
        turns = [ChatTurn("system", _JUDGE), ChatTurn("user", question)]
        return Chat(turns, {**thinking_switches(False), **query.template_kwargs})
    turns, variables = [ChatTurn(roles[0], query.text), ChatTurn(roles[1], document)], {}
    if instruction:  # templates look for it in one of three places
        variables = {"instruction": instruction, "instruct": instruction}
        if roles[0] != "user":  # those for SGLang take the two by their positions
            turns.insert(0, ChatTurn("system", instruction))
    opens_reply = kind is RequestKind.SCORE
    return Chat(
        turns, {**variables, **query.template_kwargs}, opens_reply=opens_reply, is_pair=True
    )


def _common_start(first: Sequence[int], second: Sequence[int]) -> Sequence[int]:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return first[: next(differences, 0)]
