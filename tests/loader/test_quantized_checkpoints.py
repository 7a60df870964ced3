"""Published formats, against transformers on a float checkpoint with the same values."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.config.quantization import checkpoint_format
from kvrelay.config.settings import EngineSettings
from kvrelay.engine.assembly import EngineConfig, load_rank
from kvrelay.errors import SetupError
from tests.support.engines import generate, running_engine
from tests.support.quantized_checkpoints import (
    UNQUANTIZED,
    WEIGHTS,
    Awq,
    Compressed,
    CompressedFp4,
    Fp8,
    Gptq,
    MixedModelOpt,
    ModelOpt,
    calibrate,
    change_config,
    save_quantized,
)
from tests.support.tiny_models import (
    fresh_transformers_model,
    logprob_errors,
    random_tokens,
    save_tiny_model,
)

PROMPT = random_tokens(20, seed=0)
Q_PROJ = "model.layers.0.self_attn.q_proj"
FLOAT8 = {"num_bits": 8, "type": "float"}
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
WRITERS = {
    "gptq": Gptq(),
    "gptq asymmetric, desc_act": Gptq(sym=False, desc_act=True),
    "gptq 8 bits, asymmetric, a short last group": Gptq(8, 40, sym=False),
    "gptq v2, one group": Gptq(4, -1, sym=False, desc_act=True, checkpoint_format="gptq_v2"),
    "awq": Awq(),
    "fp8 tensor": Fp8(),
    "fp8 ragged blocks": Fp8((24, 40)),
    "compressed fp8 tensor": Compressed("float-quantized", **FLOAT8, strategy="tensor"),
    "compressed fp8 channel": Compressed("float-quantized", **FLOAT8, strategy="channel"),
    "compressed fp8 blocks": Compressed(
        "float-quantized", **FLOAT8, strategy="block", block_structure=[16, 32]
    ),
    "compressed int8": Compressed("int-quantized", num_bits=8, strategy="channel"),
    "compressed int8 asymmetric": Compressed("int-quantized", strategy="channel", symmetric=False),
    "compressed int8 packed": Compressed("pack-quantized", num_bits=8, strategy="channel"),
    "compressed int4": Compressed("pack-quantized", **INT4),
    "compressed int4 asymmetric": Compressed("pack-quantized", **INT4, symmetric=False),
    "compressed nvfp4": CompressedFp4("NVFP4"),
    "compressed mxfp4": CompressedFp4("MXFP4"),
    "modelopt fp8": ModelOpt("FP8"),
    "modelopt nvfp4": ModelOpt(),
    "modelopt mxfp4": ModelOpt("MXFP4"),
    "modelopt mixed": MixedModelOpt("self_attn"),
}


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    """With biases."""
    folder = tmp_path_factory.mktemp("qwen")
    return save_tiny_model(folder, "qwen2", hidden_size=64, intermediate_size=96)


async def check_against(twin, quantized, **flags):
    async with running_engine(quantized, **flags) as engine:
        assert max(logprob_errors(twin, PROMPT, await generate(engine, PROMPT, 4))) < 0.005
    return engine


def load(folder, **flags):
    return load_rank(EngineConfig(folder, EngineSettings(max_total_tokens=64, **flags)))


def change_tensors(folder, change):
    tensors = {name: each.clone() for name, each in load_file(folder / WEIGHTS).items()}
    change(tensors)
    save_file(tensors, folder / WEIGHTS)


@pytest.mark.parametrize("name", WRITERS)
async def test_each_format_matches_transformers_and_stays_quantized(floats, tmp_path, name):
    quantized, twin = save_quantized(floats, tmp_path, WRITERS[name])
    weights = (await check_against(twin, quantized)).decoder.weights
    in_layers = 2 * 64 * (64 + 32 + 32 + 64 + 3 * 96)
    assert weights.size - 2 * weights.head.outputs * 64 * 4 < 1.25 * in_layers


@pytest.mark.parametrize("backend", ["reference", pytest.param("triton", marks=pytest.mark.slow)])
async def test_on_the_other_back_ends(floats, tmp_path, backend):
    quantized, twin = save_quantized(floats, tmp_path, Gptq(sym=False, desc_act=True))
    await check_against(twin, quantized, backend=backend, max_running_requests=1)


@pytest.mark.parametrize("skipped", [UNQUANTIZED + r"|layers\.1\.self_attn|0\.mlp\.down", "embed"])
async def test_ignored_layers_and_a_quantized_head(floats, tmp_path, skipped):
    quantized, twin = save_quantized(floats, tmp_path, Awq(), skipped)
    await check_against(twin, quantized, quantization="awq_marlin")


async def test_modelopt_stated_only_in_its_own_file_with_a_quantized_head(floats, tmp_path):
    quantized, twin = save_quantized(floats, tmp_path, ModelOpt(), "embed")
    change_config(quantized, quantization_config=None)
    stated = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
    (quantized / "hf_quant_config.json").write_text(json.dumps(stated))
    scale = {"model.layers.0.self_attn.k_proj.k_scale": torch.ones(())}
    change_tensors(quantized, lambda tensors: tensors.update(scale))
    weights = (await check_against(twin, quantized, quantization="modelopt_fp4")).decoder.weights
    assert weights.head.nbytes < 0.7 * 500 * 64


async def test_stacked_modules_that_differ_in_format_are_held_as_floats(floats, tmp_path, caplog):
    skipped = UNQUANTIZED + r"|1\.mlp\.up_proj"
    quantized, twin = save_quantized(floats, tmp_path, MixedModelOpt(r"0\..*k_proj"), skipped)
    await check_against(twin, quantized)
    assert caplog.text.count("differ in format") == 2


async def test_a_model_that_compressed_tensors_saved_with_mixed_schemes(floats, tmp_path):
    """Here the library writes the whole checkpoint, and transformers reads that very one."""
    from compressed_tensors import ModelCompressor, QuantizationConfig
    from compressed_tensors.quantization import apply_quantization_config

    groups = {
        "attention": {"targets": ["re:.*self_attn.*proj"], "weights": FLOAT8},
        "mlp": {"targets": ["re:.*mlp.*proj"], "weights": INT4 | {"symmetric": False}},
    }
    model = fresh_transformers_model(floats)
    ignored = ["lm_head", r"re:.*1\.mlp\.down_proj"]
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=ignored))
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            for name, values in calibrate(module.weight, scheme.weights).items():
                getattr(module, name).data.copy_(values)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    await check_against(tmp_path, tmp_path)


async def test_an_old_gptq_checkpoint_has_a_settings_file_and_zero_biases(floats, tmp_path):
    quantized, twin = save_quantized(floats, tmp_path, Gptq())
    change_config(quantized, quantization_config=None)
    (quantized / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    bias = "model.layers.0.mlp.down_proj.bias"
    change_tensors(quantized, lambda tensors: tensors.update({bias: torch.zeros(64)}))
    await check_against(twin, quantized)
    (quantized / "model.safetensors").rename(own := quantized / "gptq_model-4bit-32g.safetensors")
    first = load(quantized).weights.id
    second = {"bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2"}
    (quantized / "quantize_config.json").write_text(json.dumps(second))
    assert load(quantized).weights.id != first
    own.rename(quantized / "model.safetensors")
    change_tensors(quantized, lambda tensors: tensors[bias].fill_(1))
    with pytest.raises(SetupError, match=f"{bias} is not zero"):
        load(quantized)


def compressed(weights=FLOAT8, group=(), **fields):
    groups = {"g": {"weights": {"strategy": "channel", **weights}, **dict(group)}}
    method = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    return method | {"config_groups": groups} | fields


def mixed(**layers):
    stated = {name: {"quant_algo": algorithm} for name, algorithm in layers.items()}
    return ModelOpt("MIXED_PRECISION").config() | {"quantized_layers": stated}


@pytest.mark.parametrize(
    ("config", "bits"),
    [
        ({"quant_algo": "FP8", "kv_cache_scheme": "FP8", "producer": {"name": "modelopt"}}, 8),
        ({"quant_method": "modelopt_fp4", "quantization": {"quant_algo": "NVFP4"}}, 4.5),
        (mixed(a="FP8", b="W4A16_NVFP4") | {"quant_method": "fp8"}, 4.5),
    ],
)
def test_other_spellings_of_modelopt(config, bits):
    spec = checkpoint_format({"quantization_config": config})
    assert (spec.name, spec.bits_per_weight) == ("modelopt", bits)


def test_the_config_alone_tells_that_a_layers_experts_differ_in_format():
    def read(config):
        return checkpoint_format({"num_experts": 2, "quantization_config": config})

    first, second = (f"model.layers.0.mlp.experts.{number}.up_proj" for number in range(2))
    read(mixed(**{first: "FP8", second: "FP8"}))
    read(ModelOpt().config() | {"ignore": [first, second]})
    for config in (
        mixed(**{first: "FP8", second: "NVFP4"}),
        ModelOpt().config() | {"exclude_modules": ["model.layers.0.mlp.experts.0.*"]},
    ):
        with pytest.raises(SetupError, match=r"layers\.0\.mlp\.experts\.0 in another format"):
            read(config)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes' is not supported"),
        ({"bits": 4}, "quant_method None"),
        ("gptq", "must be an object"),
        (Gptq(3).config(), "bits 3 is not supported"),
        (Gptq(group_size=0).config(), "group_size 0"),
        (Gptq(checkpoint_format="marlin").config(), "checkpoint_format 'marlin'"),
        (Gptq().config() | {"dynamic": {"+:.*": {"bits": 8}}}, "dynamic"),
        (Awq().config() | {"version": "gemv"}, "version 'gemv'"),
        (Awq().config() | {"zero_point": False}, "zero_point False"),
        (Fp8().config() | {"fmt": "e5m2"}, "fmt 'e5m2'"),
        (Fp8((128,)).config(), "weight_block_size"),
        (ModelOpt("W4A16_AWQ").config(), "quant_algo 'W4A16_AWQ' is not supported"),
        ({"quant_method": "modelopt"}, "quant_algo None"),
        (ModelOpt().config() | {"group_size": 32}, "group_size 32"),
        (ModelOpt("MIXED_PRECISION").config(), "quantized_layers None"),
        (mixed(a="NVFP4", b="NVFP4_SVD"), r"quantized_layers\.b\.quant_algo 'NVFP4_SVD'"),
        (compressed(format="mxfp8-quantized"), "format 'mxfp8-quantized'"),
        (compressed(FLOAT8 | INT4 | {"group_size": 16}), "group_size 16"),
        (compressed({"type": "float", "num_bits": 4}), r"g\.weights\.num_bits 4"),
        (compressed({"strategy": "tensor_group"}), "strategy 'tensor_group'"),
        (compressed(group={"output_activations": FLOAT8}), "output_activations"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(transform_config={"config_groups": {"u": {}}}), "transform_config"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(floats, config, message):
    overrides = json.dumps({"quantization_config": config})
    with pytest.raises(SetupError, match=message):
        EngineConfig(floats, EngineSettings(), overrides=overrides).spec()


@pytest.mark.parametrize(
    ("writer", "tensor", "change", "message"),
    [
        (Gptq(desc_act=True), "g_idx", lambda x: x + 1, "g_idx does not put the inputs in groups"),
        (Gptq(), "g_idx", lambda x: x.flip(0), "g_idx does not put .* in order"),
        (Gptq(desc_act=True), "g_idx", lambda x: x.flip(0), "q_proj and .* differ in their"),
        (Gptq(), "qweight", lambda x: x[:4], r"qweight is \[4, 64\]"),
        (Gptq(), "qzeros", lambda x: x.float(), "qzeros' is 'F32'.* must hold I32"),
        (Awq(), "scales", lambda x: x / 0, "scales holds NaN or infinity"),
        (Awq(), "qzeros", lambda x: None, "lacks the tensor .*qzeros"),
        (Fp8(), "weight", lambda x: torch.full_like(x, torch.nan), "weight holds NaN"),
        (Fp8(), "weight", lambda x: x.to(torch.float8_e5m2), "weight' is 'F8_E5M2'"),
        (Fp8((16, 32)), "weight_scale_inv", lambda x: x.T, r"weight_scale_inv is \[2, 4\]"),
        (WRITERS["compressed int4"], "weight_scale", lambda x: x[:, :1], "fit none of the"),
        (WRITERS["compressed nvfp4"], "weight_global_scale", torch.zeros_like, "holds zero"),
        (ModelOpt(), "weight_scale", lambda x: torch.full_like(x, torch.nan), "scale holds NaN"),
        (ModelOpt(), "weight_scale_2", lambda x: x.repeat(3), r"weight_scale_2 is \[3\]"),
        (ModelOpt(), "weight", lambda x: x.repeat(1, 2), r"weight is \[64, 64\]"),
        (ModelOpt("MXFP4"), "weight_scale", lambda x: x | 255, "scale holds NaN or too large"),
    ],
)
def test_a_damaged_tensor_is_named(floats, tmp_path, writer, tensor, change, message):
    def damage(tensors):
        if (changed := change(tensors.pop(name := f"{Q_PROJ}.{tensor}"))) is not None:
            tensors[name] = changed.contiguous()

    quantized, _ = save_quantized(floats, tmp_path, writer)
    change_tensors(quantized, damage)
    with pytest.raises(SetupError, match=message):
        load(quantized)


def test_the_flag_and_the_config_must_fit_the_tensors(floats, tmp_path):
    quantized, _ = save_quantized(floats, tmp_path, Fp8())
    with pytest.raises(SetupError, match="already quantized with fp8: drop --quantization int8"):
        load(quantized, quantization="int8")
    with pytest.raises(SetupError, match="--quantization awq needs a checkpoint"):
        load(floats, quantization="awq")
    with pytest.raises(SetupError, match="Dummy weights cannot imitate"):
        load_rank(EngineConfig(quantized, EngineSettings(), dummy_weights=True))
    change_config(quantized, quantization_config=None)
    with pytest.raises(SetupError, match="F8_E4M3"):
        load(quantized)


class ShuffledCompressed(Compressed):
    """`actorder: group`, which the library's earlier releases wrote."""

    def config(self):
        config = super().config()
        config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
        return config

    def write(self, weight):
        from compressed_tensors.compressors.pack_quantized import helpers

        tensors, values = super().write(weight)
        order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
        codes = helpers.unpack_from_int32(tensors["weight_packed"], 4, weight.shape)[:, order]
        shuffled = {"weight_packed": helpers.pack_to_int32(codes, 4), "weight_g_idx": order // 32}
        return tensors | {name: each.int() for name, each in shuffled.items()}, values[:, order]


async def test_compressed_tensors_with_groups_in_activation_order(floats, tmp_path):
    quantized, twin = save_quantized(floats, tmp_path, ShuffledCompressed("pack-quantized", **INT4))
    await check_against(twin, quantized)
