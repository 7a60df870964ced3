"""What a caller asks of a reranker, and the limits on it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvrelay_router.core.field_checks import check_size, invalid

MAX_DOCUMENTS = 2048
# A query is repeated for each document, so a small body may stand for far more text.
MAX_PAIRED_CHARACTERS = 2**24


@dataclass(frozen=True, slots=True)
class RerankQuery:
    """What a prompt, as a document, is judged against."""

    text: str
    instruction: str | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class RerankRequest:
    """One query for all the documents, or one for each."""

    query_field: str  # these two name them in errors
    documents_field: str
    queries: Sequence[str]
    documents: Sequence[str]
    instruction: str | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    max_tokens_per_query: int = 0  # 0 is no limit
    max_tokens_per_doc: int = 0
    use_activation: bool = True  # False gives logits in place of probabilities
    options: Mapping[str, Any]  # for every prompt, as keyword arguments of `InferenceRequest`

    def __post_init__(self) -> None:
        queries, documents = self.queries, self.documents
        if not (queries and all(queries)):
            raise invalid(self.query_field, "must not be empty")
        if not documents:
            raise invalid(self.documents_field, "must not be empty")
        check_size(self.documents_field, documents, MAX_DOCUMENTS, "documents")
        if len(queries) not in (1, len(documents)):
            raise invalid(
                self.query_field,
                f"must hold one text, or one for each of the {len(documents)} in "
                f"{self.documents_field}, not {len(queries)}",
            )
        for name in ("max_tokens_per_query", "max_tokens_per_doc"):
            if getattr(self, name) < 0:
                raise invalid(name, "must be at least 0")
        repeated = len(self.instruction or "") + (len(queries[0]) if len(queries) == 1 else 0)
        sizes = (repeated + len(each) for each in documents)
        check_paired_size(self.documents_field, sizes, MAX_PAIRED_CHARACTERS, "characters")


def check_paired_size(field: str, sizes: Iterable[int], most: int, unit: str) -> None:
    if (total := sum(sizes)) > most:
        raise invalid(
            field, f"may hold at most {most} {unit} with the query before each, not {total}"
        )
