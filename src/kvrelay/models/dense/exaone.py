"""EXAONE 3: a Llama under other names."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.weight_names import Naming
from kvrelay.models.common import base_spec
from kvrelay.models.dense.gpt2 import GPT2_RENAMES


def exaone(config: ConfigFields) -> DecoderSpec:
    config = config.renamed(
        num_hidden_layers="num_layers",
        hidden_act="activation_function",
        rms_norm_eps="layer_norm_epsilon",
    ).with_defaults(rms_norm_eps=1e-5, tie_word_embeddings=True)
    renames = GPT2_RENAMES | {
        "self_attn": "attn.attention",
        "o_proj": "out_proj",
        "gate_proj": "c_fc_0",
        "up_proj": "c_fc_1",
    }
    naming = Naming("transformer.", renames=tuple(renames.items()))
    return replace(base_spec(config, context_length=2048), naming=naming)
