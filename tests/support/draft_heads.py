"""Tiny draft heads in each published layout, each beside its target.

`HEAD_CASES[name].save(folder)` gives a `Pair` of random weights, whose `reference` has the logits
that the head must give. In `AGREEING_CASES`, the head also guesses most of the target's tokens.
"""

import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import torch
from safetensors.torch import save_file
from torch import Tensor

from tests.support.draft_head_references import (
    Eagle3Reference,
    EagleReference,
    MtpReference,
    Reference,
    one_layer_fields,
    read_folder,
    under,
)
from tests.support.expert_families import EXPERT_CASES
from tests.support.families import LLAMA3_ROPE, MULTIPLIERS, Case, rope
from tests.support.hybrid_families import HYBRID_CASES
from tests.support.layouts import Config, Tensors, older_rope, renamed
from tests.support.tiny_models import TINY_SHAPE, TINY_VOCAB, save_tiny_model

Algorithm = Literal["eagle", "eagle3", "nextn"]
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class Pair:
    algorithm: Algorithm
    target: Path
    head: Path | None  # None if it is in the target's checkpoint

    @functools.cached_property
    def reference(self) -> Reference:
        kinds = {"eagle": EagleReference, "eagle3": Eagle3Reference, "nextn": MtpReference}
        return kinds[self.algorithm](self.target, self.head)  # type: ignore[abstract]


def write_folder(folder: Path, config: Config, tensors: Tensors, is_pickled: bool = False) -> Path:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: each.contiguous().clone() for name, each in tensors.items()}
    if is_pickled:
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _matrix(outputs: int, inputs: int) -> Tensor:
    return torch.randn(outputs, inputs) * inputs**-0.5


def _gain(size: int) -> Tensor:
    return 1 + 0.2 * torch.randn(size)


def _one_layer(folder: Path, seed: int, config: Config) -> tuple[Config, Tensors]:
    """A random model's config, and its tensors without `model.`."""
    config = config | {"num_hidden_layers": 1}
    fields, tensors = read_folder(save_tiny_model(folder / "layer", seed=seed + 1, **config))
    return fields, renamed(tensors, (r"^model\.", ""))


def _as_speculators(kind: str, layer: Config) -> Config:
    return {
        "architectures": [f"{kind.title()}Speculator"],
        "speculators_model_type": kind,
        "speculators_config": {"algorithm": kind, "default_proposal_method": "greedy"},
        "transformer_layer_config": layer,
    }


@dataclass(frozen=True)
class EagleCase:
    target: Config = field(default_factory=dict)  # for `save_tiny_model`
    layer: Config = field(default_factory=dict)  # likewise
    has_bias: bool = False
    is_pickled: bool = False
    speculators: Config | None = None  # its options, to be in that library's form

    def save(self, folder: Path, seed: int = 0) -> Pair:
        target = save_tiny_model(folder / "target", seed=seed, **self.target)
        config, model = _one_layer(folder, seed, self.layer)
        size, has_norms = config["hidden_size"], (self.speculators or {}).get("layernorms")
        tensors = {name: x for name, x in model.items() if name.startswith("layers.")}
        # No norm follows it, so with larger states each draft magnifies the last one's rounding.
        tensors["fc.weight"] = _matrix(size, 2 * size) / 3
        if self.has_bias:
            tensors["fc.bias"] = torch.randn(size)
        if has_norms:
            tensors |= {f"{x}_layernorm.weight": _gain(size) for x in ("embedding", "pre_lm_head")}
        else:
            del tensors["layers.0.input_layernorm.weight"]
        if self.speculators is None:
            config = older_rope(config, {"rope_theta": config["rope_parameters"]["rope_theta"]})
            tensors["embed_tokens.weight"] = read_folder(target)[1]["model.embed_tokens.weight"]
        else:
            config = _as_speculators("eagle", config) | {"fusion_bias": self.has_bias}
            config |= self.speculators
            tensors = renamed(tensors, (r"^layers\.0", "transformer"), ("^fc", "fusion_fc"))
        return Pair(
            "eagle", target, write_folder(folder / "head", config, tensors, self.is_pickled)
        )


@dataclass(frozen=True)
class Eagle3Case:
    target: Config = field(default_factory=dict)
    layer: Config = field(default_factory=dict)
    options: Config = field(default_factory=dict)  # in the head's config.json
    vocabulary: int | None = 200  # with none, it has no lm_head either
    has_embedding: bool = False  # that is not the target's
    is_pickled: bool = False
    is_speculators: bool = False

    def save(self, folder: Path, seed: int = 0) -> Pair:
        target = save_tiny_model(folder / "target", seed=seed, **self.target)
        config, tensors = _one_layer(folder, seed, self.layer)
        size, options = config["hidden_size"], self.options | self.options.get("eagle_config", {})
        count, feature = len(options.get(LAYER_IDS, "abc")), options.get("target_hidden_size", size)
        for name in (f"layers.0.self_attn.{x}_proj.weight" for x in "qkv"):
            tensors[name] = _matrix(len(tensors[name]), 2 * size)
        tensors["layers.0.hidden_norm.weight"] = _gain(size)
        tensors["fc.weight"] = _matrix(size, count * feature) / 4
        if options.get("norm_before_fc"):
            tensors["input_norm.weight"] = _gain(count * feature)
        if options.get("fc_norm"):
            tensors |= {f"fc_norm.{at}.weight": _gain(feature) for at in range(count)}
        if options.get("use_aux_norm"):
            tensors |= {f"aux_norm_{x}.weight": _gain(feature) for x in ("low", "mid", "high")}
        if not self.has_embedding:
            del tensors["embed_tokens.weight"]
        lm_head = tensors.pop("lm_head.weight")
        if self.vocabulary:
            ids = torch.randperm(TINY_VOCAB)[: self.vocabulary].sort().values
            tensors |= {"lm_head.weight": lm_head[ids], "d2t": ids - torch.arange(len(ids))}
            tensors["t2d"] = torch.isin(torch.arange(TINY_VOCAB), ids)
        if self.is_speculators:
            config = _as_speculators("eagle3", config)
        else:
            config["architectures"] = ["LlamaForCausalLMEagle3"]
            tensors = renamed(tensors, (r"^layers\.0", "midlayer"))
        config |= {"draft_vocab_size": self.vocabulary} | self.options
        head = write_folder(folder / "head", config, tensors, self.is_pickled)
        return Pair("eagle3", target, head)


@dataclass(frozen=True)
class MtpCase:
    save_target: Callable[[Path, int], Path]
    is_exported: bool = False  # to a folder of its own, as SGLang's NextN checkpoints are

    def save(self, folder: Path, seed: int = 0) -> Pair:
        import transformers

        target = self.save_target(folder / "target", seed)
        config, tensors = read_folder(target)
        text = transformers.AutoConfig.from_pretrained(target).get_text_config().to_dict()
        fields = one_layer_fields(text)
        family = fields.pop("model_type")
        layer = save_tiny_model(folder / "layer", family, seed=seed + 1, shape=fields)
        own, size = under("model.", read_folder(layer)[1]), text["hidden_size"]
        del own["embed_tokens.weight"]
        for name in sorted(own):
            if name.endswith("correction_bias"):
                own[name].normal_(0, 0.3)
        if text["model_type"].startswith("qwen"):  # whose gains are added to 1
            own |= {f"pre_fc_norm_{x}.weight": _gain(size) for x in ("embedding", "hidden")}
            own = {f"mtp.{name}": x - ("norm" in name) * 1.0 for name, x in own.items()}
            own["mtp.fc.weight"] = _matrix(size, 2 * size)
        else:
            own = under("layers.0.", own) | {"shared_head.norm.weight": own["norm.weight"]}
            own |= {"enorm.weight": _gain(size), "hnorm.weight": _gain(size)}
            own["eh_proj.weight"] = _matrix(size, 2 * size)
            if not self.is_exported:
                own["embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
                own["shared_head.head.weight"] = tensors["lm_head.weight"]
            index = 0 if self.is_exported else text["num_hidden_layers"]
            own = {f"model.layers.{index}.{name}": x for name, x in own.items()}
            config["num_nextn_predict_layers"] = 1
        if not self.is_exported:
            return Pair("nextn", write_folder(target, config, tensors | own), None)
        config |= {"num_hidden_layers": 1, "architectures": [f"{config['architectures'][0]}NextN"]}
        return Pair("nextn", target, write_folder(folder / "head", config, own))


def _mtp(name: str, is_exported: bool = False) -> MtpCase:
    case = (EXPERT_CASES | HYBRID_CASES)[name]
    assert isinstance(case, Case)
    return MtpCase(replace(case, layout=None).save, is_exported)


def _save_qwen3_5_with_vision(folder: Path, seed: int) -> Path:
    from tests.support.qwen3_gemma_families import save_qwen3  # which a GPU host cannot import

    folder.mkdir(parents=True)
    save_qwen3(folder, "Qwen3_5")
    return folder


DEEP: Config = {"num_hidden_layers": 3}
SCALED: Config = {"family": "granite", **MULTIPLIERS}
SLIDING: Config = {"use_sliding_window": True, "sliding_window": 9}
SLIDING |= {"layer_types": ["sliding_attention"]}
HEAD_CASES: dict[str, EagleCase | Eagle3Case | MtpCase] = {
    "eagle": EagleCase(has_bias=True, is_pickled=True),
    "eagle, qwen2": EagleCase({"tie_word_embeddings": True}, {"family": "qwen2", **rope()}),
    "eagle, scaled target": EagleCase(SCALED),
    "eagle, speculators": EagleCase(layer=LLAMA3_ROPE, speculators={"layernorms": False}),
    "eagle, speculators, norms": EagleCase(has_bias=True, speculators={"layernorms": True}),
    "eagle3": Eagle3Case({"num_hidden_layers": 8}, is_pickled=True),
    "eagle3, specforge": Eagle3Case(
        DEEP | SCALED,
        {"num_key_value_heads": 1, "head_dim": 24},
        {"eagle_config": {LAYER_IDS: [0, 2], "norm_before_fc": True}},
    ),
    "eagle3, narrower": Eagle3Case(
        DEEP,
        {"hidden_size": 48},
        {"target_hidden_size": 72, "use_aux_norm": True, "eagle_config": {LAYER_IDS: [0, 1, 2]}},
        has_embedding=True,
    ),
    "eagle3, final states": Eagle3Case(
        options={"eagle_config": {"use_aux_hidden_state": False}}, vocabulary=None
    ),
    "eagle3, speculators": Eagle3Case(
        DEEP,
        LLAMA3_ROPE,
        {LAYER_IDS: [0, 1, 3], "norm_before_residual": True, "norm_before_fc": True},
        has_embedding=True,
        is_speculators=True,
    ),
    "eagle3, speculators, qwen3": Eagle3Case(
        DEEP,
        {"family": "qwen3", **SLIDING},
        {LAYER_IDS: [0, 1, 2], "norm_before_residual": False, "fc_norm": True, "norm_output": True},
        vocabulary=TINY_VOCAB,
        is_speculators=True,
    ),
    "nextn, deepseek-v3": _mtp("deepseek-v3"),
    "nextn, deepseek-v3, exported": _mtp("deepseek-v3", is_exported=True),
    "nextn, deepseek-v3.2": _mtp("deepseek-v3.2"),
    "nextn, glm4-moe": _mtp("glm4-moe"),
    "nextn, glm4-moe-lite": _mtp("glm4-moe-lite"),
    "nextn, glm5": _mtp("glm5, shared selections"),
    "nextn, qwen3-next": _mtp("qwen3-next"),
    "nextn, qwen3.5": _mtp("qwen3.5"),
    "nextn, qwen3.5-moe": _mtp("qwen3.5-moe, fused"),
    "nextn, qwen3.5, vision": MtpCase(_save_qwen3_5_with_vision),
}

# In an agreeing pair, a state is the code of its own token and then that of the token before.
_CODE, _THETA = 32, 500.0
_AGREEING: Config = {"hidden_size": 2 * _CODE, "attention_bias": True, **rope(theta=_THETA)}


@dataclass(frozen=True)
class AgreeingCase:
    """The target's next token depends on its last two: its first layer copies the one before.

    The head is given only the last, so it must take the other from `hidden`.
    """

    random: EagleCase | Eagle3Case | MtpCase
    noise: float = 0.001  # what is left of the other blocks' outputs, so that some drafts are wrong

    def save(self, folder: Path, seed: int = 0) -> Pair:
        pair = self.random.save(folder, seed)
        config, target = read_folder(pair.target)
        _quieten(target, self.noise)
        eye, embedding = torch.eye(2 * _CODE), target["model.embed_tokens.weight"].sign_()
        embedding[:, _CODE:] = 0  # so a norm multiplies it by the root of 2
        own, before = eye * (torch.arange(2 * _CODE) < _CODE), torch.diag(torch.ones(_CODE), -_CODE)
        _attend(under("model.layers.0.self_attn.", target), 1, eye[:_CODE] / 2**0.5, eye[:, _CODE:])
        if pair.head is None:
            mtp = under(f"model.layers.{config['num_hidden_layers']}.", target)
            mtp["eh_proj.weight"].copy_(torch.cat([own / 2**0.5, before], dim=1))
            mtp["embed_tokens.weight"].copy_(embedding)
        else:
            head_config, head = read_folder(pair.head)
            _quieten(head, self.noise)
            if pair.algorithm == "eagle":
                head["fc.weight"] = torch.cat([own, before], dim=1)
                head["embed_tokens.weight"] = embedding
            else:  # a row attends to itself, and swaps the state in its residual for the next
                head["fc.weight"] = eye.repeat(1, 3) / 3
                head["lm_head.weight"] = target["lm_head.weight"][head["t2d"]]
                change = torch.cat([own / 2**0.5, before - eye], dim=1)
                _attend(under("midlayer.self_attn.", head), 0, change, eye)
            write_folder(pair.head, head_config, head)
        write_folder(pair.target, config, target)
        return pair


def _quieten(tensors: Tensors, noise: float) -> None:
    for name, each in tensors.items():
        if name.endswith("norm.weight"):
            each.fill_(1)
        elif re.search(r"\.(o|down)_proj\.", name):
            each *= noise


def _attend(block: Tensors, distance: int, values: Tensor, outputs: Tensor) -> None:
    """Make an attention block add `outputs @ values @ x` of the row `distance` before.

    Queries and keys are constants, which their rotations line up only at that distance.
    """
    dim, heads = TINY_SHAPE["head_dim"], TINY_SHAPE["num_attention_heads"]
    kv_heads = len(values) // dim
    for each in block.values():
        each.zero_()
    angles = -distance * _THETA ** (-torch.arange(0, dim, 2) / dim)
    block["q_proj.bias"].copy_(12 * torch.cat([angles.cos(), angles.sin()]).repeat(heads))
    block["k_proj.bias"].view(kv_heads, dim)[:, : dim // 2] = 12
    block["v_proj.weight"].copy_(values)
    by_head = block["o_proj.weight"].view(-1, kv_heads, heads // kv_heads, dim)
    by_head[:, :, 0] = outputs.unflatten(1, (kv_heads, dim))


_GLM: Config = {"family": "glm4_moe", "n_routed_experts": 4, "num_experts_per_tok": 2}
_GLM |= {"moe_intermediate_size": 22, **_AGREEING, **rope(theta=_THETA, partial_rotary_factor=1.0)}
AGREEING_CASES: dict[str, AgreeingCase] = {
    "eagle": AgreeingCase(EagleCase(_AGREEING, _AGREEING)),
    "eagle3": AgreeingCase(
        Eagle3Case(
            _AGREEING | DEEP,
            _AGREEING | {"num_key_value_heads": 4},
            {"eagle_config": {LAYER_IDS: [0, 1, 2]}},
            vocabulary=490,
        )
    ),
    "nextn": AgreeingCase(MtpCase(Case(_GLM).save), noise=0.003),
}
