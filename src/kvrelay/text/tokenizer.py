"""A model's tokenizer, chat template and end-of-sequence tokens."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from kvrelay.errors import InvalidRequest, SetupError
from kvrelay.media.support import MediaSupport
from kvrelay.models.config_fields import ConfigFields, read_config, read_json
from kvrelay.text.chat import Chat
from kvrelay.text.reply.formats import choose_thinking
from kvrelay.text.template import ChatTemplate
from kvrelay.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MAX_QUOTED_CHARACTERS = 300


def keep_torch_out() -> None:
    """Hide torch from this whole process, which must never run a model.

    transformers imports torch wherever it is installed, even for a tokenizer. That costs about
    3 s and 230 MB.
    """
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


class ChatOptions(NamedTuple):
    """The flags of the same names."""

    chat_template: str | None = None
    tool_call_parser: str = "auto"
    reasoning_parser: str | None = None


_MODELS_OWN_CHAT = ChatOptions()


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(
        self,
        inner: "PreTrainedTokenizerBase",
        model_eos_ids: frozenset[int],
        chat: ChatOptions,
        media: MediaSupport | None = None,
    ) -> None:
        self._inner = inner
        self.placeholders = media.placeholders if media else {}
        if media and media.new_tokens:
            inner.add_tokens(list(media.new_tokens), special_tokens=True)
        # Its first encode turns off stored truncation and padding, which threads could race on.
        self.vocabulary = Vocabulary(inner)
        self.eos_ids = model_eos_ids | _as_id_set(inner.eos_token_id)
        self.added_ids = {
            token.content: token_id for token_id, token in inner.added_tokens_decoder.items()
        }
        self.template = ChatTemplate(
            inner, chat.chat_template, chat.tool_call_parser, self.placeholders
        )
        self.has_chat_template = self.template.exists
        self.thinking = choose_thinking(chat.reasoning_parser)

    @classmethod
    def load(
        cls,
        folder: Path,
        model_folder: Path | None = None,
        *,
        trust_remote_code: bool = False,
        chat: ChatOptions = _MODELS_OWN_CHAT,
        media: MediaSupport | None = None,
    ) -> "Tokenizer":
        """`model_folder` holds the model's configuration, where that is not `folder`."""
        from transformers import AutoTokenizer  # slow, so paid only after the quick start-up checks

        # First, or a broken config.json would be blamed on the tokenizer.
        eos_ids = configured_eos_ids(model_folder or folder)
        advice = "repair it, or pass --tokenizer-path or (for its own code) --trust-remote-code."
        try:
            inner = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except Exception as error:  # the Rust parser raises plain Exception
            # transformers also checks config.json here, and only its words name the bad field.
            reason = " ".join(str(error).split())[:_MAX_QUOTED_CHARACTERS]
            raise SetupError(
                f"No tokenizer could be loaded from {folder} ({type(error).__name__}: {reason}): "
                f"{advice}"
            ) from error
        # Given only a config.json, transformers builds a tokenizer with no vocabulary.
        if len(inner) <= len(inner.added_tokens_decoder):
            raise SetupError(f"{folder} holds no tokenizer files: pass --tokenizer-path.")
        if media:
            inner.chat_template = _processors_template(folder) or inner.chat_template
        return cls(inner, eos_ids, chat, media)

    @classmethod
    def numbered(cls, model_folder: Path, chat: ChatOptions = _MODELS_OWN_CHAT) -> "Tokenizer":
        """For made-up weights that come with no tokenizer: token 7 is the word "7"."""
        from tokenizers import Tokenizer as Backend
        from tokenizers.models import WordLevel
        from tokenizers.pre_tokenizers import WhitespaceSplit
        from transformers import PreTrainedTokenizerFast

        eos_ids = configured_eos_ids(model_folder)
        fields = read_config(model_folder)
        config = ConfigFields(fields | _nested(fields)).renamed(vocab_size="padded_vocab_size")
        size = config.size("vocab_size")
        backend = Backend(WordLevel({str(token): token for token in range(size)}, unk_token="0"))
        backend.pre_tokenizer = WhitespaceSplit()
        return cls(PreTrainedTokenizerFast(tokenizer_object=backend), eos_ids, chat)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequest(
                f"The prompt is not valid Unicode: character {error.start} is a lone surrogate."
            ) from error
        token_ids: list[int] = self._inner.encode(
            text, add_special_tokens=add_special_tokens, verbose=False
        )
        return token_ids

    def decode(self, token_ids: Sequence[int], keep_special_tokens: bool) -> str:
        """A whole text, as transformers gives it. For an answer, see `Detokenizer`."""
        return str(self._inner.decode(list(token_ids), skip_special_tokens=not keep_special_tokens))

    def render(self, chat: Chat) -> str:
        """The prompt for the assistant's next turn. It already holds its special tokens."""
        return self.template.render(chat)

    def needs_special_tokens(self, rendered: str) -> bool:
        """Unlike a tokenizer, a vision model's processor adds them to a chat that has no BOS."""
        bos = self._inner.bos_token
        return bool(self.placeholders) and not (bos and rendered.startswith(str(bos)))


def _processors_template(folder: Path) -> Any:
    """It wins over the tokenizer's. A chat_template.jinja is read by both."""
    for path in (folder / "processor_config.json", folder / "chat_template.json"):
        if path.is_file() and (template := read_json(path).get("chat_template")):
            return template
    return None


def _nested(config: dict[str, Any]) -> dict[str, Any]:
    """The fields of a vision model's language half."""
    text = config.get("text_config")
    return text if isinstance(text, dict) else {}


def configured_eos_ids(folder: Path) -> frozenset[int]:
    """Chat models often name their end-of-turn token in only one of the two files."""
    eos_ids: frozenset[int] = frozenset()
    for path in (folder / "generation_config.json", folder / "config.json"):
        if not path.is_file():
            continue
        try:
            config = json.loads(path.read_bytes())
            ids = config.get("eos_token_id")
        except (OSError, ValueError, AttributeError) as error:
            raise SetupError(
                f"{path} is not a JSON object ({error}): repair it or fetch it again."
            ) from error
        if ids is None and not eos_ids:  # last, since it is often only its class's default
            ids = _nested(config).get("eos_token_id")
        listed = ids if isinstance(ids, list) else [ids]
        if ids is not None and not all(type(each) is int for each in listed):
            raise SetupError(
                f"eos_token_id in {path} is {ids!r}: it must be a token id or a list of them."
            )
        # Some converted checkpoints write -1 for "none".
        eos_ids |= {each for each in _as_id_set(ids) if each >= 0}
    return eos_ids


def _as_id_set(ids: int | list[int] | None) -> frozenset[int]:
    return frozenset([ids] if isinstance(ids, int) else ids or ())
