"""Quantized experts in fused tensors, against transformers on floats with the same values."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.errors import SetupError
from tests.loader.test_quantized_checkpoints import PROMPT, change_tensors, check_against, load
from tests.support.in_process import in_process_cluster
from tests.support.quantized_checkpoints import (
    WEIGHTS,
    CompressedFp4,
    Fp8,
    ModelOpt,
    change_config,
    save_quantized,
)
from tests.support.tiny_models import fresh_transformers_model, logprob_errors, save_tiny_model

SIZES = {"hidden_size": 96, "num_hidden_layers": 1, "num_experts_per_tok": 2}
FAMILIES = {
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 96},  # square, as published
    "llama4_text": {"num_local_experts": 4, "intermediate_size": 48},
    # Packed, its gate_up_proj is square: [2 * 32, 128 / 2].
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 32, "hidden_size": 128},
}


def save_floats(folder, family, seed=0):
    return save_tiny_model(folder / "floats", family, seed=seed, **SIZES | FAMILIES[family])


def save_fused(folder, family, write, config, seed=0):
    """`write` takes `[expert, outputs, inputs]`, and gives tensors by suffix, and their values."""
    twin = save_floats(folder, family, seed)
    fresh_transformers_model(twin).save_pretrained(twin, save_original_format=False)
    quantized = shutil.copytree(twin, folder / "quantized")
    floats = {name: each.clone() for name, each in load_file(twin / WEIGHTS).items()}
    stored, axes = dict(floats), (1, 1 if family == "qwen3_moe" else 2)
    for name in [name for name in floats if name.endswith("_proj")]:
        tensors, values = write(stored.pop(name).transpose(*axes))
        floats[name] = values.transpose(*axes)
        stored |= {name + suffix: each for suffix, each in tensors.items()}
    for tensors, place in ((stored, quantized), (floats, twin)):
        save_file({name: each.contiguous() for name, each in tensors.items()}, place / WEIGHTS)
    change_config(quantized, quantization_config=config)
    return quantized, twin


def each_expert(writer, experts):
    tensors, values = zip(*map(writer.write, experts), strict=True)
    stacked = {kind: torch.stack([each[kind] for each in tensors]) for kind in tensors[0]}
    return stacked, torch.stack(values)


def mxfp4(experts):
    """The values are transformers' reading of the tensors."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, _ = each_expert(ModelOpt("MXFP4"), experts)
    blocks, scales = tensors["weight"].unflatten(2, (-1, 16)), tensors["weight_scale"]
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    return {"_blocks": blocks, "_scales": scales}, values


def fp8_blocks(experts):
    tensors, values = each_expert(Fp8((16, 16)), experts)
    return {"": tensors["weight"], "_scale_inv": tensors["weight_scale_inv"]}, values


def modelopt(algorithm):
    """With one global scale for all the experts."""

    def write(experts):
        tensors, values = ModelOpt(algorithm).write(experts.flatten(0, 1))
        return {
            f"_{kind}".removesuffix("_weight"): x.unflatten(0, experts.shape[:2]) if x.dim() else x
            for kind, x in tensors.items()
        }, values.view(experts.shape)

    return write


def inputs_first(write):
    def transposed(experts):
        tensors, values = write(experts)
        return {kind: x.mT if x.dim() else x for kind, x in tensors.items()}, values

    return transposed


MXFP4 = ("gpt_oss", mxfp4, {"quant_method": "mxfp4"})
CASES = {
    "gpt-oss": MXFP4,
    "fp8 blocks": ("qwen3_moe", fp8_blocks, Fp8((16, 16)).config()),
    "fp8 blocks, as Qwen3-VL": ("qwen3_moe", inputs_first(fp8_blocks), Fp8((16, 16)).config()),
    "modelopt nvfp4": ("qwen3_moe", modelopt("NVFP4"), ModelOpt().config()),
    "modelopt nvfp4, llama 4": (
        "llama4_text",
        inputs_first(modelopt("NVFP4")),
        ModelOpt().config(),
    ),
    "modelopt fp8, gpt-oss": ("gpt_oss", inputs_first(modelopt("FP8")), ModelOpt("FP8").config()),
}


@pytest.mark.parametrize("name", CASES)
async def test_each_layout_matches_transformers_and_stays_quantized(tmp_path, name):
    quantized, twin = save_fused(tmp_path, *CASES[name])
    size = (await check_against(twin, quantized)).decoder.weights.size
    in_experts = sum(x.nbytes for key, x in load_file(twin / WEIGHTS).items() if key.endswith("oj"))
    assert load(twin, dtype="float32").model_runner.decoder.weights.size - size > 0.65 * in_experts


async def test_experts_that_compressed_tensors_fused_keep_two_global_scales_each(tmp_path):
    from compressed_tensors.entrypoints.convert.converters.moe_expert_packer import MoEExpertPacker

    source = save_floats(tmp_path, "qwen3_moe")
    quantized, twin = save_quantized(source, tmp_path, CompressedFp4("NVFP4"))
    fused = MoEExpertPacker.from_pretrained(quantized).process(load_file(quantized / WEIGHTS))
    assert fused["model.layers.0.mlp.experts.gate_up_proj.weight_global_scale"].shape == (4, 2)
    save_file({name: each.clone() for name, each in fused.items()}, quantized / WEIGHTS)
    await check_against(twin, quantized)


@pytest.mark.parametrize(
    "flags",
    [
        {"backend": "reference"},
        pytest.param({"tp_size": 2}, marks=pytest.mark.slow),
        pytest.param({"backend": "triton"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
async def test_gpt_oss_before_and_after_an_update(tmp_path, flags):
    """Two ranks split each expert inside a group."""
    old, old_twin = save_fused(tmp_path / "old", *MXFP4)
    new, new_twin = save_fused(tmp_path / "new", *MXFP4, seed=1)
    flags |= {"dtype": "float32", "max_running_requests": 1, "max_total_tokens": 256}
    async with in_process_cluster(old, colocated=True, **flags) as cluster:
        before = await cluster.generate(PROMPT, 2)
        await cluster.update_weights(str(new))
        after = await cluster.generate(PROMPT, 2)
    assert max(logprob_errors(old_twin, PROMPT, before.tokens)) < 0.005
    assert max(logprob_errors(new_twin, PROMPT, after.tokens)) < 0.005


def test_a_damaged_tensor_is_named(tmp_path):
    quantized, _ = save_fused(tmp_path, *MXFP4)
    name = "model.layers.0.mlp.experts.down_proj_scales"
    change_tensors(quantized, lambda tensors: tensors.update({name: tensors[name][:3].clone()}))
    with pytest.raises(SetupError, match=rf"{name} is \[3, 96, 3\], .* implies \[4, 96, 3\]"):
        load(quantized)
    change_tensors(quantized, lambda tensors: tensors.pop(name))
    with pytest.raises(SetupError, match=f"lacks the tensor {name}"):
        load(quantized)
