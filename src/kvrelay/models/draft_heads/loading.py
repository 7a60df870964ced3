"""Tells a head's layout from its checkpoint, and loads it beside the target."""

from pathlib import Path
from typing import Any, Literal

from kvrelay.config.hf_config import ConfigFields
from kvrelay.errors import SetupError
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.loader.reader import TensorSource
from kvrelay.models.decoder import Decoder
from kvrelay.models.draft_heads.checkpoint import HeadCheckpoint, open_checkpoint
from kvrelay.models.draft_heads.eagle import EagleHead, find_eagle
from kvrelay.models.draft_heads.eagle3 import Eagle3Head, find_eagle3
from kvrelay.models.draft_heads.head import DraftHead
from kvrelay.models.draft_heads.nextn import NextnHead, find_nextn
from kvrelay.models.draft_heads.tables import TargetTables

Algorithm = Literal["eagle", "eagle3", "nextn"]

_PATH_FLAG = "--speculative-draft-model-path"
_MTP_FAMILIES = "DeepSeek-V3, GLM-4.5 to 5, Qwen3-Next and Qwen3.5"


def load_draft_head(
    algorithm: Algorithm,
    folder: Path | None,
    target: Decoder[Any],
    target_source: TensorSource,
    quantization: str | None,
) -> DraftHead:
    """With no `folder`, the head is the target's MTP layer. With one, it is what the folder holds,
    whichever `algorithm` was named: SGLang's users say `eagle` for all but EAGLE-3."""
    flag = f"--speculative-algorithm {algorithm}"
    if target.spec.transformers_class or not target.spec.generates:
        raise SetupError(f"{flag} needs a model of a native family that generates text.")
    if folder is None and algorithm == "eagle3":
        raise SetupError(f"{flag} needs {_PATH_FLAG}.")
    if folder and _is_folder_of(target_source, folder):
        folder = None
    try:
        checkpoint = open_checkpoint(folder, target, target_source, quantization)
        return _load(algorithm, checkpoint, TargetTables(target, target_source))
    except SetupError as error:
        culprit = f"{_PATH_FLAG} {folder}" if folder else flag
        raise SetupError(f"{culprit} cannot be used. {error}") from error


def _is_folder_of(source: TensorSource, folder: Path) -> bool:
    return isinstance(source, Checkpoint) and source.folder.resolve() == folder.resolve()


def _load(algorithm: Algorithm, checkpoint: HeadCheckpoint, tables: TargetTables) -> DraftHead:
    checkpoint.config.choice("speculators_model_type", "eagle3", "eagle")
    layouts: tuple[Algorithm, ...] = ("nextn", "eagle3", "eagle")
    if checkpoint.is_the_targets:
        layouts = ("nextn",)
    elif checkpoint.is_dummy:
        layouts = (_stated_layout(checkpoint.config) or algorithm,)
    if "nextn" in layouts and (naming := find_nextn(checkpoint.source, tables.target.spec)):
        return NextnHead(checkpoint, naming, tables)
    if "eagle3" in layouts and (naming := find_eagle3(checkpoint)):
        return Eagle3Head(checkpoint, naming, tables)
    if "eagle" in layouts and (naming := find_eagle(checkpoint)):
        return EagleHead(checkpoint, naming, tables)
    if checkpoint.is_the_targets:
        raise SetupError(
            f"The model's checkpoint has no MTP layer as {_MTP_FAMILIES} are published with: "
            f"give a head's folder as {_PATH_FLAG}."
        )
    raise SetupError(
        "It holds no EAGLE or EAGLE-3 head, and no MTP layer of this model's kind. For a whole "
        "draft model, use --speculative-algorithm standalone."
    )


def _stated_layout(config: ConfigFields) -> Algorithm | None:
    """For dummy weights, which have no names to go by."""
    names = f"{config.values.get('architectures')} {config.values.get('speculators_model_type')}"
    if "eagle3" in names.lower() or "draft_vocab_size" in config.values:
        return "eagle3"
    if "eagle" in names.lower():
        return "eagle"
    return "nextn" if "nextn" in names.lower() else None
