"""Reads a LoRA adapter as PEFT saves it, and refuses any part that would not be applied."""

import hashlib
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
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
# PEFT saves the embeddings and the head whole if it trains them, and often if it does not.
_SAVED_TABLE = re.compile(
    r"base_model\.model\.(.+?)(?:\.(base_layer|original_module|modules_to_save))?\.weight"
)
_ARITHMETIC = {
    "peft_type",
    "r",
    "lora_alpha",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "ensure_weight_tying",
}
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
    "fan_in_fan_out",
}
# Other initializations, such as PiSSA, change the base weights or the arithmetic.
_PLAIN_VALUES = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


@dataclass(frozen=True)
class Adapter:
    id: str  # a hash of its tensors and their scales
    # By module: `[rank, inputs]`, and `[outputs, rank]` with the scale multiplied in.
    matrices: dict[str, tuple[Tensor, Tensor]]
    saved: dict[str, Tensor]  # the embeddings and the head, where it replaces them whole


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
    saved, table_names = _read_tables(file, _replaced_tables(config, spec), spec, served)
    names = file.tensors.keys() - table_names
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
    for module, table in saved.items():
        check_finite(f"of {module}", table, dtype)
        digest.update(f"{module} {table.dtype}".encode())
        digest.update(table.view(torch.uint8).numpy().data)
    return Adapter(digest.hexdigest()[:32], matrices, saved)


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


def _replaced_tables(config: dict[str, Any], spec: DecoderSpec) -> list[str]:
    """Which of the embeddings and the head `modules_to_save` names, by the ends of their paths."""
    listed, naming = config.get("modules_to_save") or [], spec.naming
    if not isinstance(listed, list) or not all(isinstance(each, str) for each in listed):
        raise SetupError(f"modules_to_save is {listed!r:.60}: it must be a list of module names.")
    bodies = naming.body, *naming.other_bodies
    paths = {EMBEDDING: [body + naming.renamed(EMBEDDING) for body in bodies]}
    if spec.generates:
        paths[HEAD] = [naming.head, *naming.other_heads]
    named = [module for module in paths if any(x.endswith(tuple(listed)) for x in paths[module])]
    # Otherwise PEFT unties them: it trains a copy of the one, and the other stays as it was.
    stays_tied = spec.tied_embeddings and config.get("ensure_weight_tying")
    return list(paths) if named and stays_tied else named


def _read_tables(
    file: SafetensorsFile, replaced: list[str], spec: DecoderSpec, served: TensorSource
) -> tuple[dict[str, Tensor], set[str]]:
    """Its own tables by module, and every table's name. The others must be the served ones."""
    rows = {EMBEDDING: spec.embedding_rows, HEAD: spec.vocab_size}
    modules = {_locate(spec.naming, module, 1).module: module for module in rows}
    own, names = {}, set()
    for name in file.tensors:
        if not (match := _SAVED_TABLE.fullmatch(name)):
            continue
        path, wrapper = match.groups()
        for module in map(modules.__getitem__, _module_at(path, spec.naming) & modules.keys()):
            names.add(name)
            shape = rows[module], spec.hidden_size
            if (found := file.tensors[name].shape) != shape:
                raise SetupError(
                    f"Its tensor {name!r:.200} is {list(found)!r:.60} and the served model's is "
                    f"{list(shape)}, as when tokens were added: merge the adapter into its model, "
                    "and serve that."
                )
            if module in replaced and wrapper is None:
                own[module] = file.read(name)
            elif module in replaced and wrapper == "modules_to_save":
                continue  # a second copy, which PEFT does not load either
            elif not _is_rounding_of(
                file.read(name), WeightReader(served, spec).matrix(module, *shape)
            ):
                raise SetupError(
                    f"Its tensor {name!r:.200} differs from the served model's, and is not one "
                    "that modules_to_save trains: merge the adapter into its model, and serve that."
                )
    if missing := [module for module in replaced if module not in own]:
        raise SetupError(f"It lacks the tensor of {missing[0]}, which modules_to_save calls for.")
    if HEAD in own and spec.normalizes_head:
        own[HEAD] = F.normalize(own[HEAD].float())
    return {module: own[module] for module in replaced}, names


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
                "leaves out routers, routed experts, kv_b_proj, indexers and a vision encoder. Its "
                "modules_to_save may only be the embeddings and the language-model head."
            )
    if not modules:
        raise SetupError("It has no tensors of LoRA's.")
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
