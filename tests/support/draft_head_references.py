"""Plain float32 draft heads of transformers' modules, read from the published files.

They share no code with kvrelay's, keep no cache, and run the whole context for every draft token.
"""

import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from tests.support.layouts import Config, Tensors
from tests.support.tiny_models import fresh_transformers_model


def read_folder(folder: Path) -> tuple[Config, Tensors]:
    pickled = folder / "pytorch_model.bin"
    tensors = torch.load(pickled) if pickled.exists() else {}
    for file in folder.glob("*.safetensors"):
        tensors |= load_file(file)
    floats = {name: x.float() if x.is_floating_point() else x for name, x in tensors.items()}
    return json.loads((folder / "config.json").read_text()), floats


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


class Reference(ABC):
    def __init__(self, target: Path, head: Path | None) -> None:
        is_vision = "vision_config" in json.loads((target / "config.json").read_text())
        auto_class = "AutoModelForImageTextToText" if is_vision else "AutoModelForCausalLM"
        self.target = fresh_transformers_model(target, auto_class=auto_class)
        self.body = self.target.model.language_model if is_vision else self.target.model
        self.config, self.tensors = read_folder(head or target)
        self.embedding = self.tensors.get("embed_tokens.weight", self.body.embed_tokens.weight)
        self.lm_head = self.tensors.get("lm_head.weight", self.target.lm_head.weight)

    @torch.no_grad()
    def logits(self, tokens: list[int], draft: list[int]) -> Tensor:
        """`[len(draft) + 1, vocab]`: for the token after `tokens`, then after each of `draft`."""
        hidden, rows = self.combined(self.target_states(tokens[:-1])), []
        for count in range(len(draft) + 1):
            logits, states = self.forward(self.embedding[tokens[1:] + draft[:count]], hidden)
            hidden = torch.cat([hidden, states[-1:]])
            rows.append(logits[-1])
        return torch.stack(rows)

    @torch.no_grad()
    def target_states(self, tokens: list[int]) -> list[Tensor]:
        """What goes into each layer, what goes into the final norm, and what comes out of it."""
        states: list[Tensor] = []
        hooks = [
            module.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0][0]))
            for module in (*self.body.layers, self.body.norm)
        ]
        final = self.body(torch.tensor([tokens]), use_cache=False).last_hidden_state[0]
        for hook in hooks:
            hook.remove()
        return [*states, final]

    def combined(self, states: list[Tensor]) -> Tensor:
        return states[-1]

    @abstractmethod
    def forward(self, embedded: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's logits, and the state that it passes on."""


class _LlamaReference(Reference):
    def __init__(self, target: Path, head: Path | None) -> None:
        import transformers

        super().__init__(target, head)
        fields = self.config.get("transformer_layer_config", self.config)
        self.layer_config = transformers.AutoConfig.for_model(**fields)
        model: Any = transformers.AutoModel.from_config(
            self.layer_config, attn_implementation="eager", dtype=torch.float32
        )
        self.layer, self.rotary = model.layers[0].requires_grad_(False), model.rotary_emb

    def norm(self, name: str, x: Tensor) -> Tensor:
        gain = self.tensors[f"{name}.weight"]
        return F.rms_norm(x, gain.shape, gain, self.layer_config.rms_norm_eps)

    def linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def after_layer(self, x: Tensor, residual: Tensor) -> Tensor:
        """`x` is what attention reads."""
        positions = torch.arange(len(x))
        distances = positions[:, None] - positions
        unseen = distances < 0
        if getattr(self.layer_config, "layer_types", None) == ["sliding_attention"]:
            unseen |= distances >= self.layer_config.sliding_window
        attended, _ = self.layer.self_attn(
            x[None],
            position_embeddings=self.rotary(x, positions[None]),
            attention_mask=torch.where(unseen, -torch.inf, 0)[None, None],
        )
        residual = residual + attended[0]
        output: Tensor = residual + self.layer.mlp(self.layer.post_attention_layernorm(residual))
        return output


class EagleReference(_LlamaReference):
    def __init__(self, target: Path, head: Path | None) -> None:
        super().__init__(target, head)
        is_speculators = "speculators_model_type" in self.config
        self.fc = "fusion_fc" if is_speculators else "fc"
        self.has_norms = self.config.get("layernorms", False)
        if not self.has_norms:
            self.layer.input_layernorm = torch.nn.Identity()
        prefix = "transformer." if is_speculators else "layers.0."
        self.layer.load_state_dict(under(prefix, self.tensors))

    def forward(self, embedded: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        if self.has_norms:
            embedded = self.norm("embedding_layernorm", embedded)
        x = self.linear(self.fc, torch.cat([embedded, hidden], dim=1))
        x = self.after_layer(self.layer.input_layernorm(x), x)
        if self.has_norms:
            x = self.norm("pre_lm_head_layernorm", x)
        return x @ self.lm_head.T / getattr(self.target.config, "logits_scaling", 1), x


class Eagle3Reference(_LlamaReference):
    def __init__(self, target: Path, head: Path | None) -> None:
        super().__init__(target, head)
        self.name = "midlayer" if "midlayer.hidden_norm.weight" in self.tensors else "layers.0"
        for name in ("q_proj", "k_proj", "v_proj"):
            old = getattr(self.layer.self_attn, name)
            wider = torch.nn.Linear(2 * old.in_features, old.out_features, old.bias is not None)
            setattr(self.layer.self_attn, name, wider)
        tensors = under(f"{self.name}.", self.tensors)
        del tensors["hidden_norm.weight"]
        self.layer.load_state_dict(tensors)

    def combined(self, states: list[Tensor]) -> Tensor:
        options, depth = self.config.get("eagle_config", {}), len(self.body.layers)
        if not options.get("use_aux_hidden_state", True):
            return states[-1]
        if outputs_of := options.get("eagle_aux_hidden_state_layer_ids"):
            chosen = [states[1:][layer] for layer in outputs_of]
        else:
            inputs_of = self.config.get("eagle_aux_hidden_state_layer_ids")
            chosen = [states[layer] for layer in inputs_of or (2, depth // 2, depth - 3)]
        if self.config.get("fc_norm"):
            chosen = [self.norm(f"fc_norm.{at}", x) for at, x in enumerate(chosen)]
        if self.config.get("use_aux_norm"):
            names = ("aux_norm_low", "aux_norm_mid", "aux_norm_high")
            chosen = [self.norm(name, x) for name, x in zip(names, chosen, strict=True)]
        x = torch.cat(chosen, dim=1)
        if (self.config | options).get("norm_before_fc"):
            x = self.norm("input_norm", x)
        return self.linear("fc", x)

    def forward(self, embedded: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.norm(f"{self.name}.hidden_norm", hidden)
        x = torch.cat([self.layer.input_layernorm(embedded), normed], dim=1)
        x = self.after_layer(x, normed if self.config.get("norm_before_residual") else hidden)
        final = self.norm("norm", x)
        logits = torch.full((len(x), len(self.target.lm_head.weight)), -torch.inf)
        logits[:, self.tensors.get("t2d", slice(None))] = final @ self.lm_head.T
        return logits, final if self.config.get("norm_output") else x


def one_layer_fields(config: Config) -> Config:
    """What turns a model's config into that of its MTP layer: full attention, and any experts."""
    kinds = [kind for kind in config.get("layer_types", []) if kind != "linear_attention"]
    changes: Config = {"first_k_dense_replace": 0, "mlp_only_layers": [], "layer_types": kinds[:1]}
    changes |= {"mlp_layer_types": ["sparse"], "indexer_types": ["full"], "num_hidden_layers": 1}
    return config | {name: value for name, value in changes.items() if name in config}


class MtpReference(Reference):
    """Around a model of one layer, of the target's own class."""

    def __init__(self, target: Path, head: Path | None) -> None:
        super().__init__(target, head)
        if own := under("mtp.", self.tensors):
            names = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc")
        else:
            names = ("enorm", "hnorm", "eh_proj")
            layer = 0 if self.config["num_hidden_layers"] == 1 else len(self.body.layers)
            inner = under(f"model.layers.{layer}.", self.tensors)
            own = {f"{name}.weight": inner.pop(f"{name}.weight") for name in names}
            own["norm.weight"] = inner.pop("shared_head.norm.weight")
            own |= {f"layers.0.{name}": x for name, x in inner.items()}
        *gains, self.fc = (own.pop(f"{name}.weight") for name in names)
        config = type(self.body.config)(**one_layer_fields(self.body.config.to_dict()))
        self.model, report = type(self.body).from_pretrained(
            None,
            config=config,
            state_dict=own | {"embed_tokens.weight": self.embedding},
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            output_loading_info=True,
        )
        assert not report["missing_keys"], report
        self.norms = [type(self.body.norm)(len(gain), config.rms_norm_eps) for gain in gains]
        for norm, gain in zip(self.norms, gains, strict=True):
            norm.load_state_dict({"weight": gain})

    def forward(self, embedded: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        x = torch.cat([self.norms[0](embedded), self.norms[1](hidden)], dim=1) @ self.fc.T
        states = self.model(inputs_embeds=x[None], use_cache=False).last_hidden_state[0]
        return states @ self.lm_head.T, states
