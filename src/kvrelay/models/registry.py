"""Every native architecture, and the family function that turns its config.json into a spec.

A family's defaults are those of its class in transformers. Importing this does not load torch.
"""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from kvrelay.config.encoder_folder import with_encoder_config
from kvrelay.config.hf_config import ConfigFields, read_config
from kvrelay.config.layer_specs import SelfAttentionSpec
from kvrelay.config.model_spec import DecoderSpec, ScoreSpec
from kvrelay.config.pooling import read_pooling
from kvrelay.config.quantization import checkpoint_format, with_quantization
from kvrelay.config.rope import check_width
from kvrelay.errors import SetupError
from kvrelay.models.common import Family
from kvrelay.models.config_checks import check_unread_fields
from kvrelay.models.dense.baichuan import baichuan, baichuan_7b
from kvrelay.models.dense.chatglm import chatglm
from kvrelay.models.dense.cohere import cohere
from kvrelay.models.dense.exaone import exaone
from kvrelay.models.dense.gemma import gemma, gemma2, gemma3
from kvrelay.models.dense.glm import glm, glm4
from kvrelay.models.dense.gpt2 import gpt2
from kvrelay.models.dense.gpt_bigcode import gpt_bigcode
from kvrelay.models.dense.granite import granite
from kvrelay.models.dense.internlm2 import internlm2
from kvrelay.models.dense.llama import llama, llama_classifier
from kvrelay.models.dense.minicpm import minicpm, minicpm3
from kvrelay.models.dense.mistral import ministral3, mistral
from kvrelay.models.dense.olmo import olmo2, olmo3
from kvrelay.models.dense.phi3 import phi3
from kvrelay.models.dense.qwen import qwen
from kvrelay.models.dense.qwen2 import qwen2
from kvrelay.models.dense.qwen3 import qwen3
from kvrelay.models.dense.smollm3 import smollm3
from kvrelay.models.dense.stablelm import stablelm, stablelm_epoch
from kvrelay.models.hybrid.granite4 import granite4
from kvrelay.models.hybrid.lfm2 import lfm2, lfm2_moe
from kvrelay.models.hybrid.nemotron_h import nemotron_h
from kvrelay.models.hybrid.qwen3_5 import qwen3_5, qwen3_5_moe, qwen3_next
from kvrelay.models.moe.dbrx import dbrx
from kvrelay.models.moe.deepseek import deepseek_moe
from kvrelay.models.moe.deepseek_v2 import deepseek_v2
from kvrelay.models.moe.deepseek_v3 import deepseek_v3
from kvrelay.models.moe.deepseek_v32 import deepseek_v32, glm5
from kvrelay.models.moe.gemma4 import gemma4
from kvrelay.models.moe.glm4_moe import glm4_moe, glm4_moe_lite
from kvrelay.models.moe.gpt_oss import gpt_oss
from kvrelay.models.moe.granite_moe import granite_moe
from kvrelay.models.moe.grok import grok1
from kvrelay.models.moe.llama4 import llama4
from kvrelay.models.moe.minimax_m2 import minimax_m2
from kvrelay.models.moe.mixtral import mixtral
from kvrelay.models.moe.olmoe import olmoe
from kvrelay.models.moe.qwen2_moe import qwen2_moe
from kvrelay.models.moe.qwen3_moe import qwen3_moe
from kvrelay.models.moe.xverse import xverse
from kvrelay.models.transformers_backend.spec import transformers_spec
from kvrelay.models.vision.gemma import gemma3_vision, gemma4_vision
from kvrelay.models.vision.glm_image import glm_image
from kvrelay.models.vision.language_model import (
    has_native_language_model,
    language_model_spec,
    without_encoder,
)
from kvrelay.models.vision.llava import llava, original_llava
from kvrelay.models.vision.mllama import mllama
from kvrelay.models.vision.pixtral import mistral3
from kvrelay.models.vision.qwen2_vl import qwen2_vl
from kvrelay.models.vision.qwen3_vl import qwen3_5_vl, qwen3_vl
from kvrelay.models.vision.smolvlm import smolvlm


def _with_heads(name: str, family: Family) -> dict[str, Family]:
    """Transformers' three classes of a family: to generate, to embed and to classify."""
    return {
        f"{name}ForCausalLM": family,
        f"{name}Model": _as_embedding(family),
        f"{name}ForSequenceClassification": _as_classifier(family),
    }


def _as_embedding(family: Family) -> Family:
    return lambda config: replace(family(config), generates=False)


def _as_classifier(family: Family, head: ScoreSpec | None = None) -> Family:
    """`head` is a reward model's; a classifier's comes from its labels."""

    def spec(config: ConfigFields) -> DecoderSpec:
        labels = config.size("num_labels", len(config.of_type("id2label", {})) or 2)
        pad_token = config.values.get("pad_token_id")
        if pad_token is not None:
            pad_token = config.of_type("pad_token_id", 0)
        score = replace(head or ScoreSpec(labels, None), pad_token=pad_token)
        return replace(family(config), generates=False, score=score)

    return spec


# By the class that `architectures` in config.json names.
FAMILIES: dict[str, Family] = {
    # Dense
    "BaiChuanForCausalLM": baichuan_7b,
    "BaichuanForCausalLM": baichuan,
    "ChatGLMModel": chatglm,
    "ChatGLMForConditionalGeneration": chatglm,
    **_with_heads("Cohere", cohere),
    **_with_heads("Exaone", exaone),
    **_with_heads("Gemma", gemma),
    **_with_heads("Gemma2", gemma2),
    "Gemma3ForCausalLM": gemma3,
    **_with_heads("Gemma3Text", gemma3),
    **_with_heads("Glm", glm),
    **_with_heads("Glm4", glm4),
    "GPT2LMHeadModel": gpt2,
    "GPT2Model": _as_embedding(gpt2),
    "GPT2ForSequenceClassification": _as_classifier(gpt2),
    **_with_heads("GPTBigCode", gpt_bigcode),
    **_with_heads("Granite", granite),
    **_with_heads("InternLM2", internlm2),
    "InternLM2ForRewardModel": _as_classifier(internlm2, ScoreSpec(1, None, module="v_head")),
    **_with_heads("Llama", llama),
    "LlamaEmbeddingModel": _as_embedding(llama),
    "LlamaForClassification": llama_classifier,
    "MiniCPMForCausalLM": minicpm,
    **_with_heads("MiniCPM3", minicpm3),
    **_with_heads("Ministral3", ministral3),
    **_with_heads("Mistral", mistral),
    **_with_heads("Olmo2", olmo2),
    **_with_heads("Olmo3", olmo3),
    **_with_heads("Phi3", phi3),
    "QWenLMHeadModel": qwen,
    **_with_heads("Qwen2", qwen2),
    "Qwen2ForRewardModel": _as_classifier(qwen2, ScoreSpec(1, None, has_inner_layer=True)),
    **_with_heads("Qwen3", qwen3),
    **_with_heads("SmolLM3", smollm3),
    **_with_heads("StableLm", stablelm),
    "StableLMEpochForCausalLM": stablelm_epoch,
    # Mixtures of experts
    "DbrxForCausalLM": dbrx,
    "DeepseekForCausalLM": deepseek_moe,
    **_with_heads("DeepseekV2", deepseek_v2),
    **_with_heads("DeepseekV3", deepseek_v3),
    "Gemma4ForCausalLM": gemma4,
    "DeepseekV32ForCausalLM": deepseek_v32,
    "GlmMoeDsaForCausalLM": glm5,
    "Glm4MoeForCausalLM": glm4_moe,
    "Glm4MoeLiteForCausalLM": glm4_moe_lite,
    **_with_heads("GptOss", gpt_oss),
    "GraniteMoeForCausalLM": granite_moe,
    "GraniteMoeSharedForCausalLM": granite_moe,
    "Grok1ForCausalLM": grok1,
    "Grok1ModelForCausalLM": grok1,
    "Llama4ForCausalLM": llama4,
    "MiniMaxM2ForCausalLM": minimax_m2,
    **_with_heads("Mixtral", mixtral),
    "OlmoeForCausalLM": olmoe,
    **_with_heads("Qwen2Moe", qwen2_moe),
    **_with_heads("Qwen3Moe", qwen3_moe),
    "XverseForCausalLM": xverse,
    "XverseMoeForCausalLM": xverse,
    # Hybrids of attention and recurrent layers
    "GraniteMoeHybridForCausalLM": granite4,
    "Lfm2ForCausalLM": lfm2,
    "Lfm2MoeForCausalLM": lfm2_moe,
    "NemotronHForCausalLM": nemotron_h,
    "Qwen3_5ForCausalLM": qwen3_5,
    "Qwen3_5MoeForCausalLM": qwen3_5_moe,
    "Qwen3NextForCausalLM": qwen3_next,
    # Vision
    "Gemma3ForConditionalGeneration": gemma3_vision,
    "Gemma4ForConditionalGeneration": gemma4_vision,
    "GlmImageForConditionalGeneration": glm_image,
    "Idefics3ForConditionalGeneration": partial(smolvlm, model_type="idefics3"),
    "LlavaForConditionalGeneration": partial(llava, model_type="llava"),
    "LlavaNextForConditionalGeneration": partial(llava, model_type="llava_next"),
    "LlavaNextVideoForConditionalGeneration": partial(llava, model_type="llava_next_video"),
    "LlavaOnevisionForConditionalGeneration": partial(llava, model_type="llava_onevision"),
    "LlavaLlamaForCausalLM": partial(original_llava, family=llama),
    "LlavaMistralForCausalLM": partial(original_llava, family=mistral),
    "LlavaQwenForCausalLM": partial(original_llava, family=qwen2),
    "LlavaVidForCausalLM": partial(original_llava, family=llama),
    "Mistral3ForConditionalGeneration": mistral3,
    "MllamaForConditionalGeneration": mllama,
    "Qwen2VLForConditionalGeneration": partial(qwen2_vl, model_type="qwen2_vl"),
    "Qwen2_5_VLForConditionalGeneration": partial(qwen2_vl, model_type="qwen2_5_vl"),
    "Qwen3VLForConditionalGeneration": qwen3_vl,
    "Qwen3VLMoeForConditionalGeneration": qwen3_vl,
    "Qwen3_5ForConditionalGeneration": qwen3_5_vl,
    "Qwen3_5MoeForConditionalGeneration": qwen3_5_vl,
    "SmolVLMForConditionalGeneration": partial(smolvlm, model_type="smolvlm"),
}


def read_spec(folder: Path, overrides: str | None, language_model_only: bool) -> DecoderSpec:
    """Of a model's folder, from its config files alone."""
    config = with_quantization(folder, read_config(folder, overrides))
    config = with_encoder_config(folder, config)
    spec = decoder_spec(config, language_model_only)
    return replace(spec, quantization=checkpoint_format(config), pooling=read_pooling(folder))


def decoder_spec(values: dict[str, Any], language_model_only: bool = False) -> DecoderSpec:
    """Of a config.json. Any other architecture goes to the transformers back end."""
    config = ConfigFields(values)
    architecture = str(next(iter(config.of_type("architectures", [])), "(none in config.json)"))
    if language_model_only and has_native_language_model(config, architecture):
        spec = _with_checked_rope(language_model_spec(config, architecture))
    elif architecture in FAMILIES:
        spec = FAMILIES[architecture](config)
        check_unread_fields(config, architecture)
        spec = _with_checked_rope(without_encoder(spec) if language_model_only else spec)
    elif has_native_language_model(config, architecture):
        raise SetupError(
            f"The vision encoder of {architecture:.100} is not supported: pass "
            "--language-model-only to serve its language model, for text."
        )
    else:
        spec = transformers_spec(architecture, values)
    return replace(spec, config=json.dumps(values, sort_keys=True))


def _with_checked_rope(spec: DecoderSpec) -> DecoderSpec:
    """The long angles are chosen by a sequence's length, and found by offsetting its positions.

    With M-RoPE or cross-attention, that length does not tell its largest position. A layer with
    angles or query scales of its own has no rows for the offset.
    """
    rotations = {spec.rotation(layer) for layer in range(spec.layers)}
    for layer in range(spec.layers):
        check_width(*spec.rotation(layer), spec.kv_shape(layer).dim)
    own = (x.rotary or x.query_growth for x in spec.attentions if isinstance(x, SelfAttentionSpec))
    if not (spec.rotary.sections or spec.cross_layers or any(own)):
        return spec
    if any(rotary.scaling == "longrope" for rotary, _ in rotations):
        raise SetupError(
            "Rope scaling 'longrope' is not supported with M-RoPE, cross-attention, or layers "
            "that differ in how they use positions."
        )
    return replace(spec, longest_context=None) if spec.rotary.scaling == "dynamic" else spec
