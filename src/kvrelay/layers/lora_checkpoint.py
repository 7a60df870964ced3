"""Reads a LoRA adapter as PEFT saves it, and refuses any part that would not be applied."""

import hashlib
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvrelay.config.hf_config import read_json
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.weight_names import EMBEDDING, HEAD, Naming
from kvrelay.distributed.sharding import Shard
from kvrelay.errors import SetupError
from kvrelay.layers.blocks import all_projections
from kvrelay.loader.checkpoint import check_finite
from kvrelay.loader.reader import Location, TensorSource, WeightReader, locate
from kvrelay.loader.weight_files import SafetensorsFile

_TENSOR = re.compile(r"base_model\.model\.(.+)\.(lora_[AB]\.weight|lora_embedding_[AB])")
# PEFT also saves the whole of the embeddings and the head, if it adapts either.
_SAVED_TABLE = re.compile(r"base_model\.model\.(.+?)(\.base_layer)?\.weight")
_ARITHMETIC = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
# These concern training, or choose the modules, which the tensors' names also tell.
_HARMLESS = {
    "auto_mapping",
    "base_model_name_or_path",
    "revision",
    "peft_version",
    "task_type",
    "inference_mode",
    "lora_dropout",
    "megatron_core",
    "qalora_group_size",
    "runtime_config",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "eva_config",
    "ensure_weight_tying",
    "fan_in_fan_out",
}
# Other initializations, such as PiSSA, change the base weights or the arithmetic.
_PLAIN_VALUES = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


@dataclass(frozen=True)
class Adapter:
    id: str  # a hash of its tensors and their scales
    # By module: `[rank, inputs]`, and `[outputs, rank]` with the scale multiplied in.
    matrices: dict[str, tuple[Tensor, Tensor]]


def read_adapter(
    folder: Path, spec: DecoderSpec, served: TensorSource, max_rank: int, dtype: torch.dtype
) -> Adapter:
    if spec.transformers_class:
        raise SetupError(
            f"{spec.transformers_class} runs through transformers, which rules out adapters."
        )
    config = read_json(folder / "adapter_config.json")
    _check_options(config)
    file = SafetensorsFile(folder / "adapter_model.safetensors")
    file.sha256()  # from here on, a file that changes is refused
    places = {
        module: (projection.inputs.total, _locate(spec.naming, module, axis.total))
        for projection in all_projections(spec, Shard()).values()
        for module, axis in projection.outputs.items()
    }
    names = set(file.tensors) - _unchanged_tables(file, spec, served)
    paths = _modules(sorted(names), {stored.module for _, stored in places.values()}, spec.naming)
    digest, matrices = hashlib.sha256(), {}
    for module, (inputs, stored) in sorted(places.items()):
        if not (path := paths.get(stored.module)):
            continue
        rank, scale = _rank_and_scale(config, path, max_rank)
        name = "lora_embedding_{}" if module == EMBEDDING else "lora_{}.weight"
        down = _matrix(file, f"base_model.model.{path}.{name.format('A')}", rank, inputs)
        up = _matrix(file, f"base_model.model.{path}.{name.format('B')}", stored.outputs, rank)
        up = stored.pick(up) * scale
        digest.update(f"{module} {rank}".encode())
        for matrix in (down, up):
            check_finite(f"of {path}", matrix, dtype)
            digest.update(matrix.numpy().data)
        matrices[module] = down, up
    return Adapter(digest.hexdigest()[:32], matrices)


def _check_options(config: dict[str, Any]) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        raise SetupError(f"Its peft_type is {kind!r:.60}, and only LORA is supported.")
    for name, value in config.items():
        if (
            value
            and name not in _ARITHMETIC | _HARMLESS
            and value not in _PLAIN_VALUES.get(name, ())
        ):
            raise SetupError(
                f"adapter_config.json sets {name!r:.60} to {value!r:.60}, which is not supported: "
                "merge the adapter into its model, and serve that."
            )


def _locate(naming: Naming, module: str, outputs: int) -> Location:
    if module == HEAD:
        return Location(HEAD, outputs, None, False)
    return locate(naming, module, outputs)


def _module_at(path: str, naming: Naming) -> set[str]:
    """What a path of PEFT's may stand for, as `_locate` names it."""
    if path in (naming.head, *naming.other_heads):
        return {HEAD}
    return {path.removeprefix(body) for body in (naming.body, *naming.other_bodies)}


def _unchanged_tables(file: SafetensorsFile, spec: DecoderSpec, served: TensorSource) -> set[str]:
    """The names of its copies of the embeddings and the head, which must be the served ones."""
    rows = {EMBEDDING: spec.embedding_rows, HEAD: spec.vocab_size}
    modules = {_locate(spec.naming, module, 1).module: module for module in rows}
    found = set()
    for name in file.tensors:
        match = _SAVED_TABLE.fullmatch(name)
        for stored in _module_at(match[1], spec.naming) & modules.keys() if match else ():
            shape = rows[modules[stored]], spec.hidden_size
            ours = WeightReader(served, spec).matrix(modules[stored], *shape)
            if file.tensors[name].shape != shape or not _is_rounding_of(file.read(name), ours):
                raise SetupError(
                    f"Its tensor {name!r:.200} differs from the served model's, as when tokens "
                    "were added: merge the adapter into its model, and serve that."
                )
            found.add(name)
    return found


def _is_rounding_of(theirs: Tensor, ours: Tensor) -> bool:
    """Training may have loaded the model in another type. In blocks, since these are large."""
    blocks = zip(theirs.split(4096), ours.split(4096), strict=True)
    return all(torch.allclose(a.float(), b.float(), rtol=2**-7, atol=1e-6) for a, b in blocks)


def _modules(names: list[str], known: set[str], naming: Naming) -> dict[str, str]:
    """For each module that it adapts, the name that PEFT knew it by."""
    modules: dict[str, str] = {}
    for name in names:
        match = _TENSOR.fullmatch(name)
        path = match[1] if match else ""
        module = min(_module_at(path, naming) & known, default=None)
        if module is None or modules.setdefault(module, path) != path:
            raise SetupError(
                f"The tensor {name!r:.200} is not supported: an adapter may only have lora_A and "
                "lora_B weights for this model's embeddings, head and layers' projections, which "
                "leaves out routers, routed experts, kv_b_proj, indexers and a vision encoder."
            )
    if not modules:
        raise SetupError("It has no tensors.")
    return modules


def _rank_and_scale(config: dict[str, Any], path: str, max_rank: int) -> tuple[int, float]:
    rank = _for_module(config, "rank_pattern", path, config.get("r", 8))
    alpha = _for_module(config, "alpha_pattern", path, config.get("lora_alpha", 8))
    if type(rank) is not int or rank < 1:
        raise SetupError(f"The rank r of {path} is {rank!r:.60}: it must be a positive integer.")
    if rank > max_rank:
        raise SetupError(f"The rank of {path} is {rank}, over the --max-lora-rank of {max_rank}.")
    if type(alpha) not in (int, float) or not abs(alpha) < 1e30:
        raise SetupError(f"The lora_alpha of {path} is {alpha!r:.60}: it must be a number.")
    return rank, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _for_module(config: dict[str, Any], field: str, path: str, default: Any) -> Any:
    """As in PEFT, the first pattern that matches the name's last parts decides."""
    try:
        patterns = (config.get(field) or {}).items()
        return next((v for key, v in patterns if re.match(rf"(.*\.)?({key})$", path)), default)
    except (AttributeError, re.error) as error:
        raise SetupError(f"{field} must map regular expressions to numbers.") from error


def _matrix(file: SafetensorsFile, name: str, *shape: int) -> Tensor:
    if name not in file.tensors:
        raise SetupError(f"It lacks the tensor {name}.")
    if (found := file.tensors[name].shape) != shape:
        raise SetupError(
            f"The tensor {name} is {list(found)!r:.60}, but its rank and this model imply "
            f"{list(shape)}: use an adapter that was trained on this model."
        )
    return file.read(name).float()
