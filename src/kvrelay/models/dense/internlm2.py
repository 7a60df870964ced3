"""InternLM2: a Llama with fused queries, keys and values."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.weight_names import Naming
from kvrelay.models.common import base_spec, fused_qkv


def internlm2(config: ConfigFields) -> DecoderSpec:
    spec, bias = base_spec(config, context_length=2048), config.switch("bias", True)
    config.skip("reward_token_id")  # its chat template adds it
    renames = {
        "embed_tokens": "tok_embeddings",
        "input_layernorm": "attention_norm",
        "self_attn": "attention",
        "o_proj": "wo",
        "post_attention_layernorm": "ffn_norm",
        "mlp": "feed_forward",
        "gate_proj": "w1",
        "up_proj": "w3",
        "down_proj": "w2",
    }
    qkv = fused_qkv("wqkv", spec, by_kv_head=True)
    naming = Naming(head="output", renames=tuple(renames.items()), fusions=(qkv,))
    return replace(spec, qkv_bias=bias, output_bias=bias, naming=naming)
