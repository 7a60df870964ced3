"""Baichuan 1 and 2. Their configs differ only in sizes, so those must tell them apart."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.weight_names import Naming
from kvrelay.models.common import base_spec, fused_qkv

_7B_HIDDEN_SIZE = 4096
_SECOND_VOCAB_SIZE = 125696  # the first has 64,000, and a fine-tune of either may add tokens


def baichuan_7b(config: ConfigFields) -> DecoderSpec:
    config.skip("z_loss_weight")
    spec = base_spec(config, context_length=config.size("model_max_length", 4096))
    return replace(
        spec,
        normalizes_head=spec.vocab_size >= _SECOND_VOCAB_SIZE,
        naming=Naming(fusions=(fused_qkv("W_pack", spec),)),
    )


def baichuan(config: ConfigFields) -> DecoderSpec:
    spec = baichuan_7b(config)
    return spec if spec.hidden_size == _7B_HIDDEN_SIZE else replace(spec, positions="alibi")
