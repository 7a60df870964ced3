"""A checkpoint that cannot be served right is refused, in one line that names the cause."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.config.settings import EngineSettings
from kvrelay.engine.assembly import EngineConfig, load_engine
from kvrelay.errors import SetupError
from kvrelay.loader.checkpoint import Checkpoint


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def load(folder, **settings):
    return load_engine(EngineConfig(folder, EngineSettings(**{"max_total_tokens": 64, **settings})))


def refusal(folder, **settings):
    with pytest.raises(SetupError) as caught:
        load(folder, **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


OWN_CODE = {"auto_map": {"AutoModel": "own.Model"}}


def change_tensors(folder, changes):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ({"architectures": ["NoSuchForCausalLM"]}, "NoSuchForCausalLM"),
        ({"hidden_act": "mish"}, "mish"),
        ({"rope_scaling": {"type": "spiral", "factor": 4}}, "spiral"),
        ({"rope_scaling": {"type": "default", "wobble": 2}}, "wobble"),
        ({"rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [1]}}, "8 numbers"),
        ({"attn_logit_softcapping": 50.0, **OWN_CODE}, "attn_logit_softcapping"),
        ({"layer_types": ["sliding_attention"] * 2, **OWN_CODE}, "layer_types"),
        ({"rope_interleaved": True, **OWN_CODE}, "rope_interleaved"),
        ({"architectures": ["StableLmForCausalLM"], "partial_rotary_factor": 0.2}, "rotates 3"),
        ({"architectures": ["Gemma2ForCausalLM"], "layer_types": ["linear"] * 2}, "layer_types"),
        ({"architectures": ["GPT2LMHeadModel"], "n_embd": "72"}, "n_embd"),
        ({"architectures": ["ChatGLMModel"], "post_layer_norm": False}, "post_layer_norm"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"intermediate_size": 99}, "mlp.gate_proj.weight"),
        ({"num_hidden_layers": 1}, "model.layers.1."),
        ({"hidden_size": "72"}, "hidden_size"),
        ({"vocab_size": None}, "vocab_size"),
        ({"architectures": "LlamaForCausalLM"}, "architectures"),
        ({"rope_parameters": {"rope_theta": 0}}, "rope_theta"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
    ],
)
def test_a_config_that_is_not_supported(folder, changes, named):
    change_config(folder, **changes)
    assert named in refusal(folder)


def test_an_index_left_over_from_sharded_weights_is_ignored(folder):
    index = {"weight_map": {"model.norm.weight": "model-00001-of-00002.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "model.norm.weight" in Checkpoint(folder)
    (folder / "model.safetensors").unlink()
    assert "model-00001-of-00002.safetensors" in refusal(folder)


def test_a_field_that_transformers_llama_ignores_is_warned_of(folder, caplog):
    change_config(folder, scale_emb=12)
    EngineConfig(folder, EngineSettings()).spec()
    assert "scale_emb" in caplog.text


@pytest.mark.parametrize(
    "changes", [{"model.norm.weight": None}, {"model.layers.0.mlp.up_proj.bias": torch.ones(100)}]
)
def test_a_missing_or_unexpected_tensor(folder, changes):
    change_tensors(folder, changes)
    assert next(iter(changes)) in refusal(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_file_that_is_cut_off_or_missing(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-40])
    assert name in refusal(folder)
    (folder / name).unlink()
    assert name in refusal(folder)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"context_length": 5000}, "--context-length"),
        ({"tp_size": 3}, "--tp-size of 1, 2, 4"),
        ({"backend": "reference", "deterministic": True}, "--deterministic"),
        ({"max_total_tokens": 10**13}, "--max-total-tokens"),
    ],
)
def test_flags_that_ask_too_much(folder, settings, named):
    assert named in refusal(folder, **settings)


def test_page_hashes_cover_the_weights_and_the_format_but_not_the_folder(tiny_model, folder):
    original = load(tiny_model).model_id
    assert load(folder, context_length=32, chunked_prefill_size=3).model_id == original
    others = [
        load(folder, **settings).model_id
        for settings in ({"dtype": "bfloat16"}, {"page_size": 8}, {"backend": "reference"})
    ]
    change_tensors(folder, {"model.norm.weight": torch.ones(72)})
    others.append(load(folder).model_id)
    change_config(folder, rms_norm_eps=0.1)
    others.append(load(folder).model_id)
    assert len({original, *others}) == 6


def test_without_a_compiler_auto_falls_back_and_cpu_says_what_to_do(
    tiny_model, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "install gcc" in refusal(tiny_model, backend="cpu")
    assert load(tiny_model).backend == "reference"
    assert "install gcc" in caplog.text
