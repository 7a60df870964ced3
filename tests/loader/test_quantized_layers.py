"""Layers that auto-round, AutoAWQ and ModelOpt packed read as the values that they compute."""

from pathlib import Path

import pytest
import torch

from kvrelay.config.quantization import checkpoint_format
from kvrelay.kernels.quantized import dense
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.loader.matrices import MODULE_READERS
from kvrelay.loader.quantization.stored_module import StoredModule
from tests.support.quantized_checkpoints import Awq, Gptq

FOLDER = Path(__file__).parent / "quantized_layers"  # see write.py there
LAYERS = {
    "gptq4": Gptq(sym=False),
    "gptq8": Gptq(8, sym=False),
    "gptq4_shuffled": Gptq(sym=False, desc_act=True),
    "gptq4_v2": Gptq(sym=False, checkpoint_format="gptq_v2"),
    "awq": Awq(),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_packed_layer_has_the_values_that_its_tool_computes(name):
    source = Checkpoint(FOLDER)
    spec = checkpoint_format({"quantization_config": LAYERS[name].config()})
    matrix = MODULE_READERS[type(spec)](spec, StoredModule(source, name, 32, 64))
    assert torch.equal(dense(matrix), source.read(f"{name}.values", 32, 64))


@pytest.mark.parametrize(
    "algorithm",
    ["NVFP4", "W4A16_NVFP4", "W4A8_MXFP4_FP8", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"],
)
def test_a_layer_that_modelopt_exported_has_the_values_that_it_computes(algorithm):
    source = Checkpoint(FOLDER.with_name("modelopt_layers"))
    outputs, inputs = (128, 256) if algorithm == "FP8_PB_WO" else (32, 64)
    spec = checkpoint_format({"quantization_config": {"quant_algo": algorithm}})
    matrix = MODULE_READERS[type(spec)](spec, StoredModule(source, algorithm, outputs, inputs))
    assert torch.equal(dense(matrix)[::8], source.read(f"{algorithm}.values", outputs // 8, inputs))
