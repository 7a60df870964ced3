"""Checks that no field of config.json changes the arithmetic unnoticed, at load or in an update."""

import functools
import json
import logging
import re
from typing import Any

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.errors import SetupError

log = logging.getLogger(__name__)

# For training, for generation, for loading, or notes about the file.
_HARMLESS = re.compile(
    r"_.*|.*_(version|token_id|token_ids|pdrop|loss_coef)|.*dropout.*|(tokenizer|summary|unsloth)_.*"
    r"|architectures|auto_map|model_type|(torch_)?dtype|name_or_path|transformers\.js_config"
    r"|id2label|label2id|num_labels|problem_type|finetuning_task|task_specific_params"
    r"|initializer_range|pretraining_tp|gradient_checkpointing|chunk_size_feed_forward|use_cache"
    r"|cache_implementation|attn_implementation|return_dict|torchscript|is_llama_config|is_decoder"
    r"|output_(attentions|hidden_states|past|router_logits)|use_flash_.*"
    r"|max_length|min_length|do_sample|temperature|top_k|top_p|num_beams|repetition_penalty"
    r"|length_penalty|num_beam_groups|num_return_sequences|typical_p"
)
# Classes that other models are often converted to, each with its values of model_type.
_CONVERTED_TO = {
    "LlamaFor": ("llama",),
    "MistralFor": ("mistral", "ministral"),
    "Qwen2For": ("qwen2",),
}
# These change the answers of the families that read them.
_ARITHMETIC = re.compile(
    r".*softcapping|(attention|embedding|residual)_multiplier|(use_)?(qk_(layer)?norm|alibi)"
    r"|clip_qkv|logit_scale|logits_scaling|scale_emb|scale_depth|query_pre_attn_scalar"
    r"|rope_interleaved|no_rope_layers|use_parallel_residual|use_bidirectional_attention"
    r"|add_cross_attention|is_encoder_decoder|attention_chunk_size|sparse_config|kv_lora_rank"
    r"|quantization_bit|pre_seq_len"
)


def check_unread_fields(config: ConfigFields, architecture: str) -> None:
    """Refuse or warn of fields that the family did not read, unless they are off or harmless."""
    config.skip("quantization_config", "compression_config")  # the same for every family
    names = [
        name for name in config.unread() if config.values[name] and not _HARMLESS.fullmatch(name)
    ]
    if not names:
        return
    if reader := _other_reader(config, architecture):
        raise SetupError(
            f"config.json sets {', '.join(names):.300}, which {reader} may read and {architecture} "
            f"here cannot follow: if they leave the arithmetic alone, {_remedy(config, names)}."
        )
    # Converted checkpoints keep such fields, and transformers' own class ignores them too.
    for name in () if architecture.startswith(tuple(_CONVERTED_TO)) else names:
        if _ARITHMETIC.fullmatch(name) or (name == "layer_types" and _has_odd_layers(config)):
            raise SetupError(
                f"config.json sets {name:.60} to {config.values[name]!r:.60}, which {architecture} "
                f"cannot follow: if the model does not use it, {_remedy(config, [name])}."
            )
    _warn(architecture, tuple(names))


def check_same_arithmetic(spec: DecoderSpec, served: DecoderSpec) -> None:
    """For a weight update, which can change the values of tensors and nothing else."""
    new, old = _arithmetic(spec), _arithmetic(served)
    for name in new | old:
        if (value := new.get(name)) != old.get(name):
            raise SetupError(
                f"Their {name} is {value!r:.200}, and must stay {old.get(name)!r:.200}."
            )


def _arithmetic(spec: DecoderSpec) -> dict[str, Any]:
    """All that it depends on, by the names that a refusal shows."""
    fields = {"number of layers": spec.layers} | vars(spec)
    del fields["config"], fields["attentions"], fields["mlps"]
    for layer, (attention, mlp) in enumerate(zip(spec.attentions, spec.mlps, strict=True)):
        fields |= {f"attention in layer {layer}": attention, f"MLP in layer {layer}": mlp}
    if spec.transformers_class:  # its spec leaves most of the config to transformers
        for name, value in json.loads(spec.config).items():
            if not _HARMLESS.fullmatch(name):
                fields[f"{name} in config.json"] = value
    return fields


def _remedy(config: ConfigFields, names: list[str]) -> str:
    if config.path:  # an override replaces only whole fields
        return f"edit its {config.path.removesuffix('.')}"
    return f"pass --json-model-override-args '{json.dumps(dict.fromkeys(names)):.600}'"


def _other_reader(config: ConfigFields, architecture: str) -> str:
    """The code that transformers would run for this config, if that is not the family's class."""
    classes = config.values.get("auto_map")
    if isinstance(classes, dict) and any(name.startswith("AutoModel") for name in classes):
        return "the model's own code"
    for prefix, types in _CONVERTED_TO.items():
        kind = config.values.get("model_type") or types[0]
        if architecture.startswith(prefix) and kind not in types:  # transformers goes by the type
            return f"the class of its model_type {kind!r:.60}"
    return ""


def _has_odd_layers(config: ConfigFields) -> bool:
    return any(kind != "full_attention" for kind in config.of_type("layer_types", []))


@functools.lru_cache(maxsize=16)  # a worker reads its config several times
def _warn(architecture: str, names: tuple[str, ...]) -> None:
    log.warning(
        "%s has no use for these fields of config.json, and ignores them: %.500r.",
        architecture,
        list(names),
    )
