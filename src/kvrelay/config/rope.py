"""From config.json to a `RotarySpec`, in either spelling: `rope_parameters`, or the older
`rope_theta` and `rope_scaling`."""

import math
from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import RotarySpec
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.errors import SetupError

LENGTH_DEPENDENT = ("dynamic", "longrope")  # scalings whose angles depend on the sequence length
_TRAINED = "original_max_position_embeddings"
_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor", "max_position_embeddings"),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _TRAINED),
    "yarn": (),
    "longrope": (),
    "proportional": (),
}
# Transformers ignores these where a scaling has no use for them.
_IGNORED = {
    "mrope_section",  # for text, its three positions are equal
    "mrope_interleaved",
    "rope_type",
    "type",
    "finetuned",
    _TRAINED,
    "factor",
    "low_freq_factor",
    "high_freq_factor",
}


def rotary_spec(config: ConfigFields) -> RotarySpec:
    older, newer = config.of_type("rope_scaling", {}), config.of_type("rope_parameters", {})
    base = {name: newer[name] for name in ("rope_theta", "partial_rotary_factor") if name in newer}
    rope = base | older if older else newer
    scaling = str(rope.get("rope_type") or rope.get("type") or "default")
    scaling = "longrope" if scaling == "su" else scaling  # its first name
    if scaling not in _REQUIRED:
        raise SetupError(f"Rope scaling {scaling!r} is not supported: use {', '.join(_REQUIRED)}.")
    config.skip(_TRAINED)  # Phi-3 keeps it outside the rope settings, scaled or not
    fields = config.updated(rope)
    spec = RotarySpec(
        theta=fields.number("rope_theta", 10000),
        scaling=scaling,
        parameters=tuple((name, fields.number(name)) for name in _REQUIRED[scaling]),
        fraction=fields.number("partial_rotary_factor", 1),
    )
    if scaling == "proportional":  # pairs span the whole head, and the last of them stand still
        parameters = ("factor", fields.number("factor", 1)), ("proportion", spec.fraction)
        spec = replace(spec, parameters=parameters, fraction=1.0)
    if scaling in ("yarn", "longrope"):
        length = fields.number("max_position_embeddings")
        trained = config.number(_TRAINED, fields.number(_TRAINED, length))
        factor = fields.number("factor", length / trained)
        spec = replace(spec, parameters=(("factor", factor), (_TRAINED, trained)))
        spec = (_yarn if scaling == "yarn" else _longrope)(spec, fields)
    if unknown := [
        name for name in rope if name not in config.read | _IGNORED and rope[name] is not None
    ]:
        raise SetupError(f"The rope setting {unknown[0]!r:.60} in config.json is not supported.")
    return spec


def split_by_layer_type(config: ConfigFields) -> tuple[ConfigFields, ConfigFields | None]:
    """The config as full-attention layers see it, and as sliding ones do if it says so."""
    by_type = ConfigFields(config.of_type("rope_parameters", {}))
    full, sliding = (by_type.of_type(name, {}) for name in ("full_attention", "sliding_attention"))
    if not (full or sliding):
        return config, None
    local = config.updated({"rope_parameters": sliding, "rope_scaling": None}) if sliding else None
    return config.updated({"rope_parameters": full}), local


def with_sections(spec: DecoderSpec, config: ConfigFields, default: tuple[int, ...]) -> DecoderSpec:
    """For a family with M-RoPE."""
    rope = ConfigFields(config.of_type("rope_parameters", {}))
    rope.forbid("mrope_interleaved")
    sections = tuple(rope.of_type("mrope_section", [*default]))
    pairs = spec.rotary.width(spec.head_dim) // 2
    if any(type(each) is not int or each < 0 for each in sections) or sum(sections) != pairs:
        raise SetupError(f"mrope_section in config.json must be integers that sum to {pairs}.")
    return replace(spec, rotary=replace(spec.rotary, sections=sections))


def with_interleaved_sections(
    spec: DecoderSpec, config: ConfigFields, default: tuple[int, ...]
) -> DecoderSpec:
    """For Qwen3-VL's M-RoPE, which transformers interleaves whatever the config says."""
    rope = ConfigFields(config.of_type("rope_scaling", {}) or config.of_type("rope_parameters", {}))
    rope.require(mrope_interleaved=True)
    sections = tuple(rope.of_type("mrope_section", [*default]))
    if len(sections) != len(default) or any(type(x) is not int or x < 0 for x in sections):
        raise SetupError(f"mrope_section in config.json must be {len(default)} integers.")
    return replace(spec, rotary=replace(spec.rotary, sections=sections, interleaves_sections=True))


def longest_context(spec: RotarySpec, length: int) -> int | None:
    """Configs often keep the trained length, though their scaling reaches further."""
    if spec.scaling not in ("dynamic", "yarn"):
        return None
    return max(length, int(spec["factor"] * (spec[_TRAINED] if spec.scaling == "yarn" else length)))


def length_in_effect(spec: RotarySpec, length: int) -> str:
    """For the id of the weights: the context length, where the long angles depend on it."""
    threshold = spec.long_threshold(length)
    return f"{threshold}-{length}" if threshold and spec.scaling == "dynamic" else ""


def check_width(spec: RotarySpec, width: int, dim: int) -> None:
    if width % 2 or width > dim:
        raise SetupError(
            f"partial_rotary_factor in config.json rotates {width} of a head's {dim} dimensions, "
            "which cannot be paired: restore the model's own file."
        )
    if any(len(each) != width // 2 for each in spec.divisors):
        raise SetupError(f"short_factor and long_factor in config.json need {width // 2} numbers.")


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn(spec: RotarySpec, fields: ConfigFields) -> RotarySpec:
    more = {
        "beta_fast": fields.optional("beta_fast") or 32.0,
        "beta_slow": fields.optional("beta_slow") or 1.0,
        "truncate": float(fields.switch("truncate", True)),
        "mscale": fields.optional("mscale") or 0.0,
        "mscale_all_dim": fields.optional("mscale_all_dim") or 0.0,
    }
    gain = yarn_gain(factor := spec["factor"])
    if more["mscale"] and more["mscale_all_dim"]:
        gain = yarn_gain(factor, more["mscale"]) / yarn_gain(factor, more["mscale_all_dim"])
    # The second is SGLang's and vLLM's, which some models rely on and transformers ignores.
    gain = fields.number("attention_factor", gain) * fields.number("attn_factor", 1)
    return replace(spec, parameters=(*spec.parameters, *more.items()), gain=gain)


def _longrope(spec: RotarySpec, fields: ConfigFields) -> RotarySpec:
    gain = math.sqrt(1 + math.log(max(spec["factor"], 1), max(spec[_TRAINED], 2)))
    divisors = fields.numbers("short_factor"), fields.numbers("long_factor")
    return replace(spec, divisors=divisors, gain=fields.number("attention_factor", gain))
