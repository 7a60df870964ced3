"""A folder that could mean two models is read as transformers reads it, or refused."""

import json
import re

import pytest
import torch

from kvrelay.errors import SetupError
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.models.registry import decoder_spec
from tests.support.tiny_models import TINY_SHAPE, fresh_transformers_model, save_tiny_model

LLAMA = TINY_SHAPE | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}, "twist": 2}, "twist.*own code"),
        ({"model_type": "mistral", "sliding_window": 10}, "sliding_window.*'mistral'"),
    ],
)
def test_a_field_that_other_code_may_read_is_refused_with_the_remedy(changes, reason):
    with pytest.raises(SetupError, match=reason) as caught:
        decoder_spec(LLAMA | changes)
    overrides = json.loads(re.search(r"-args '(.*)'", str(caught.value))[1])
    assert decoder_spec(LLAMA | changes | overrides) == decoder_spec(LLAMA)


def test_minicpm_may_repeat_its_depth_but_not_name_another():
    own_code = {"auto_map": {"AutoModelForCausalLM": "own.Model"}}
    config = TINY_SHAPE | own_code | {"architectures": ["MiniCPMForCausalLM"]}
    layers = config["num_hidden_layers"]
    assert decoder_spec(config | {"mup_denominator": layers}) == decoder_spec(config)
    with pytest.raises(SetupError, match="mup_denominator"):
        decoder_spec(config | {"mup_denominator": layers + 1})


def test_qwen3_coder_may_state_the_norms_that_every_qwen3_has():
    config = TINY_SHAPE | {"architectures": ["Qwen3MoeForCausalLM"]}
    assert decoder_spec(config | {"use_qk_norm": True}) == decoder_spec(config)


def test_ministral_3_has_transformers_rope_by_default():
    from transformers import Ministral3Config

    config = TINY_SHAPE | {"architectures": ["Ministral3ForCausalLM"]}
    stated = {"rope_parameters": Ministral3Config().rope_parameters}
    assert decoder_spec(config) == decoder_spec(config | stated)


def test_a_rope_ratio_that_could_mean_either_scaling_is_refused():
    config = TINY_SHAPE | {"architectures": ["ChatGLMModel"]}
    with pytest.raises(SetupError, match="rope_ratio of 4"):
        decoder_spec(config | {"rope_ratio": 4})
    stated = decoder_spec(config | {"rope_scaling": {"type": "linear", "factor": 16}})
    assert stated == decoder_spec(config | {"rope_ratio": 16})


@pytest.mark.parametrize(("vocab_size", "normalizes"), [(64016, False), (125704, True)])
def test_added_tokens_do_not_turn_one_baichuan_into_the_other(vocab_size, normalizes):
    config = TINY_SHAPE | {"architectures": ["BaichuanForCausalLM"], "vocab_size": vocab_size}
    assert decoder_spec(config).normalizes_head == normalizes


def test_a_whole_file_wins_over_shards_left_beside_it(tmp_path):
    folder = save_tiny_model(tmp_path / "sharded", shard_size="100KB")
    whole = save_tiny_model(tmp_path / "whole", seed=1) / "model.safetensors"
    whole.rename(folder / whole.name)
    expected = fresh_transformers_model(folder).model.norm.weight
    assert torch.equal(Checkpoint(folder).read("model.norm.weight", len(expected)), expected)
