"""What the router knows of the model without asking a worker."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from kvrelay.errors import InvalidRequest, NotFound, SetupError
from kvrelay.hub import model_folder
from kvrelay.media.support import MediaSupport, media_support
from kvrelay.models.config_fields import read_config
from kvrelay.settings import FetchedModel, ModelSettings, RouterSettings, handed_over
from kvrelay.text.tokenizer import ChatOptions, Tokenizer, configured_eos_ids
from kvrelay.text.vocabulary import NO_VOCABULARY, Vocabulary
from kvrelay_router.options import Sampling
from kvrelay_router.request import MAX_BODY_BYTES
from kvrelay_router.sampling_defaults import read_sampling_defaults

# What SGLang's clients send when they mean whichever model is served.
_ANY_MODEL = "default"
# Listed, so that a new flag with a secret cannot reach /server_info by itself.
_PUBLIC_FLAGS = (
    "revision",
    "load_format",
    "is_embedding",
    "skip_tokenizer_init",
    "host",
    "port",
    "chat_template",
    "tool_call_parser",
    "reasoning_parser",
    "sampling_defaults",
    "disaggregate",
    "routing_policy",
    "max_migrations",
    "request_timeout",
    "max_media_items",
    "max_media_mb",
    "max_image_pixels",
    "max_video_frames",
)


@dataclass(frozen=True, slots=True)
class ServedModel:
    name: str
    path: str
    tokenizer_path: str
    tokenizer: Tokenizer | None  # None under --skip-tokenizer-init
    sampling_defaults: Sampling
    configured_eos_ids: frozenset[int] = frozenset()
    labels: Mapping[str, str] = field(default_factory=dict)  # config.json's id2label
    flags: Mapping[str, Any] = field(default_factory=dict)  # those that any caller may see
    folder: Path | None = None  # holds config.json
    tokenizer_folder: Path | None = None  # None unless a real tokenizer is loaded
    media: MediaSupport | None = None  # None if it takes only text
    most_body_bytes: int = MAX_BODY_BYTES
    # For the tokens of images, which are needed under --skip-tokenizer-init too.
    media_tokenizer_folder: Path | None = None

    @property
    def makes_images(self) -> bool:
        """Its output ids are then no tokens of the tokenizer's."""
        return bool(self.media and self.media.makes_images)

    @property
    def eos_ids(self) -> frozenset[int]:
        if self.tokenizer and not self.makes_images:
            return self.tokenizer.eos_ids
        return self.configured_eos_ids

    @property
    def vocabulary(self) -> Vocabulary:
        return (
            self.tokenizer.vocabulary if self.tokenizer and not self.makes_images else NO_VOCABULARY
        )

    @property
    def aliases(self) -> tuple[str, str]:
        return self.name, _ANY_MODEL

    def tokenizer_for(self, asker: str) -> Tokenizer:
        """`asker` is the field, or the route, that needs text."""
        if self.tokenizer is None:
            raise InvalidRequest(
                f"{asker} needs a tokenizer, and the server runs with --skip-tokenizer-init: "
                "only token ids go in and come out.",
                None if asker.startswith("/") else asker,
            )
        return self.tokenizer

    def check_name(self, name: str | None) -> None:
        if name and name not in self.aliases:
            raise NotFound(
                f"The model {name[:200]!r} is not served here; {self.name!r} is.", "model"
            )

    def name_in_reply(self, asked: str | None) -> str:
        """A name with an adapter in it is repeated as it came."""
        return asked if asked and asked != _ANY_MODEL else self.name

    def label_of(self, output: int) -> str:
        """The default is that of transformers."""
        return self.labels.get(str(output), f"LABEL_{output}")


def load_served_model(model: ModelSettings, settings: RouterSettings) -> ServedModel:
    where = handed_over(FetchedModel).folder or model.model
    folder = model_folder(where, model.revision, weights=False)
    eos_ids = configured_eos_ids(folder)
    media = media_support(folder)
    # Base64 adds a third, and line breaks and JSON's escapes a little more.
    media_bytes = settings.max_media_mb * 2**20 * 3 // 2 if media else 0
    chat = ChatOptions(settings.chat_template, settings.tool_call_parser, settings.reasoning_parser)
    tokenizer, tokenizer_folder = None, _tokenizer_folder(folder, model)
    if tokenizer_folder:
        tokenizer = Tokenizer.load(
            tokenizer_folder,
            folder,
            trust_remote_code=settings.trust_remote_code,
            chat=chat,
            media=media,
        )
    elif not model.skip_tokenizer_init:
        tokenizer = Tokenizer.numbered(folder, chat)
    follows_model = settings.sampling_defaults == "model"
    flags = asdict(model) | asdict(settings)
    return ServedModel(
        name=settings.served_model_name or model.model,
        path=model.model,
        tokenizer_path=model.tokenizer_path or model.model,
        tokenizer=tokenizer,
        sampling_defaults=read_sampling_defaults(folder) if follows_model else Sampling(),
        configured_eos_ids=eos_ids,
        labels=_read_labels(folder, model.json_model_override_args),
        flags={name: flags[name] for name in _PUBLIC_FLAGS} | {"grpc_port": settings.rpc_port},
        folder=folder,
        tokenizer_folder=tokenizer_folder,
        media=media,
        most_body_bytes=MAX_BODY_BYTES + media_bytes,
        media_tokenizer_folder=tokenizer_folder or (_given_tokenizer(model) if media else None),
    )


def _tokenizer_folder(folder: Path, model: ModelSettings) -> Path | None:
    if model.skip_tokenizer_init:
        return None
    if model.tokenizer_path:
        return _given_tokenizer(model)
    return None if model.load_format == "dummy" and not any(folder.glob("tokenizer*")) else folder


def _given_tokenizer(model: ModelSettings) -> Path | None:
    return model_folder(model.tokenizer_path, weights=False) if model.tokenizer_path else None


def _read_labels(folder: Path, overrides: str | None) -> dict[str, str]:
    config = read_config(folder, overrides) if (folder / "config.json").is_file() else {}
    labels = config.get("id2label") or {}
    if not isinstance(labels, dict):
        raise SetupError(f"id2label in config.json is {labels!r:.60}: it must be an object.")
    return {output: str(label) for output, label in labels.items()}
