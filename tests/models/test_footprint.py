"""What `kvrelay check` works out from a config, against checkpoints and loaded engines."""

import pytest
from safetensors.torch import load_file

from kvrelay.config.settings import EngineSettings
from kvrelay.engine.assembly import EngineConfig, load_engine
from kvrelay.errors import SetupError
from kvrelay.models.footprint import footprint_of
from kvrelay.models.registry import read_spec
from tests.support.expert_families import EXPERT_CASES
from tests.support.families import CASES as DENSE_CASES
from tests.support.families import EVEN, IDS, ONE_WINDOW
from tests.support.hybrid_families import HYBRID_CASES
from tests.support.tiny_models import save_tiny_model

CASES = DENSE_CASES | EXPERT_CASES | HYBRID_CASES
QUICK = ("gpt2", "phi4-mini", "qwen2-moe", "deepseek-v3")


def footprint(folder):
    return footprint_of(read_spec(folder, None, language_model_only=False))


def load(folder):
    return load_engine(EngineConfig(folder, EngineSettings(max_total_tokens=64)))


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in CASES]
)
def test_a_native_models_sizes_are_those_of_its_checkpoint_and_its_pool(tmp_path, name):
    found = footprint(folder := CASES[name].save(tmp_path))
    tensors = [each for file in folder.glob("*.safetensors") for each in load_file(file).items()]
    matrices = (
        x for key, x in tensors if x.dim() > 1 and not key.endswith(("_norm.weight", "_bias"))
    )
    assert found.parameters == sum(each.numel() for each in matrices)
    assert found.cache_bytes_per_token * 16 == load(folder).page_bytes


def test_a_sequence_holds_only_its_windows_and_nothing_for_layers_that_share_kv(tmp_path):
    found = footprint(CASES["gemma4, shared kv, per-layer inputs"].save(tmp_path))
    full, sliding = 2 * 2 * 32 * 2, 2 * 2 * 16 * 2  # heads, planes, dimensions and bytes
    assert found.cache_bytes_per_sequence == full * 4096 + 2 * sliding * 10


@pytest.mark.parametrize(
    "config",
    [
        {"family": "cohere2", "shape": EVEN, **ONE_WINDOW},
        {"family": "opt", "shape": EVEN, "ffn_dim": 100, "word_embed_proj_dim": 64},
        {"family": "ernie4_5_moe", "moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 8},
    ],
    ids=lambda config: config["family"],
)
def test_a_transformers_model_is_sized_without_its_weights(tmp_path, config):
    engine = load(save_tiny_model(tmp_path, **config, **IDS))
    (tmp_path / "model.safetensors").unlink()
    found = footprint(tmp_path)
    assert (found.decoder, found.tp_sizes) == ("transformers", [1])
    assert found.parameters * 4 == engine.decoder.weights.size
    assert found.cache_bytes_per_token * 16 == engine.page_bytes


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"family": "granite_swa"}, "attention sinks"),
        ({"family": "starcoder2", "is_causal": False}, "differ from eager"),
    ],
    ids=["sinks", "bidirectional"],
)
def test_what_only_the_start_up_check_would_find_is_refused(tmp_path, config, reason):
    with pytest.raises(SetupError, match=reason):
        footprint(save_tiny_model(tmp_path, **config, **IDS))
