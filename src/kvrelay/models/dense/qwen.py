"""The first Qwen."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.weight_names import Naming
from kvrelay.models.common import base_spec, fused_qkv
from kvrelay.models.dense.gpt2 import GPT2_RENAMES


def qwen(config: ConfigFields) -> DecoderSpec:
    config = config.renamed(
        head_dim="kv_channels",
        rms_norm_eps="layer_norm_epsilon",
        rope_theta="rotary_emb_base",
        partial_rotary_factor="rotary_pct",
    )
    config.skip("bf16", "fp16", "fp32", "onnx_safe", "softmax_in_fp32")
    config.skip("use_cache_kernel", "use_cache_quantization", "padded_vocab_size")
    spec, bias = base_spec(config, 8192, partial_rotary=True), not config.switch("no_bias", True)
    # Past seq_length these change the angles and the scores with the length so far.
    stretches = [config.switch(name, True) for name in ("use_dynamic_ntk", "use_logn_attn")]
    trained = config.size("seq_length", spec.context_length)
    renames = GPT2_RENAMES | {"gate_proj": "w2", "up_proj": "w1"}
    qkv = fused_qkv("c_attn", spec)
    return replace(
        spec,
        mlp_size=spec.mlp_size // 2,  # its config counts both halves
        context_length=trained if any(stretches) else spec.context_length,
        attention_scale=None if config.switch("scale_attn_weights", True) else 1.0,
        qkv_bias=True,
        output_bias=bias,
        mlp_bias=bias,
        naming=Naming("transformer.", renames=tuple(renames.items()), fusions=(qkv,)),
    )
