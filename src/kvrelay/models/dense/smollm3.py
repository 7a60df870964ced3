"""SmolLM3: a Llama in which every fourth layer has no rope (NoPE)."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import NO_ROTARY
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.errors import SetupError
from kvrelay.models.common import sliding_windows
from kvrelay.models.dense.llama import llama


def smollm3(config: ConfigFields) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=4,
        max_position_embeddings=32768,
        rope_theta=2e6,
        tie_word_embeddings=True,
        sliding_window=None,
    )
    config.skip("max_window_layers")  # its code never read it
    spec, period = llama(config), config.size("no_rope_layer_interval", 4)
    # Despite the field's name, a 1 is a layer that has rope.
    rotates = config.of_type("no_rope_layers", [(at + 1) % period for at in range(spec.layers)])
    if len(rotates) < spec.layers:
        raise SetupError(f"no_rope_layers in config.json needs {spec.layers} entries.")
    slides = config.switch("use_sliding_window")
    windows = sliding_windows(config, spec, lambda layer: slides and not rotates[layer])
    attentions = (
        x if rotates[at] else replace(x, rotary=NO_ROTARY) for at, x in enumerate(windows)
    )
    return replace(spec, attentions=tuple(attentions))
