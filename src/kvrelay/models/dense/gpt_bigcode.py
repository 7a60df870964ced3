"""GPT-BigCode (StarCoder): a GPT-2 with multi-query attention."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.models.common import fused_qkv
from kvrelay.models.dense.gpt2 import gpt2_base


def gpt_bigcode(config: ConfigFields) -> DecoderSpec:
    config.skip("attention_softmax_in_fp32", "scale_attention_softmax_in_fp32")
    config.skip("inference_runner", "validate_runner_input", "pad_key_length")
    config.skip("pre_allocate_kv_cache", "max_batch_size", "max_sequence_length")
    spec = gpt2_base(config.with_defaults(activation_function="gelu_pytorch_tanh"))
    spec = replace(spec, kv_heads=1 if config.switch("multi_query", True) else spec.heads)
    qkv = fused_qkv("c_attn", spec, by_kv_head=True)
    return replace(spec, naming=replace(spec.naming, fusions=(qkv,)))
