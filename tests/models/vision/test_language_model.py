"""--language-model-only, against transformers' whole model on a prompt of text."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.config.hub import model_folder
from kvrelay.config.settings import ModelSettings
from kvrelay.errors import SetupError
from kvrelay.models.registry import decoder_spec, read_spec
from kvrelay_router.entrypoints.server import serve_entrypoints
from tests.router.harness import clients_of, router_settings
from tests.support import grid_families, qwen3_gemma_families
from tests.support.expert_families import DEEPSEEK, GROUPS, QWEN
from tests.support.families import EVEN, MINISTRAL3, ONE_WINDOW, rope
from tests.support.in_process import handed_off, in_process_cluster
from tests.support.layouts import renamed
from tests.support.tiny_models import (
    TINY_SHAPE,
    fresh_transformers_model,
    random_tokens,
    save_tiny_model,
)

PROMPT = random_tokens(40, seed=1, vocab=100)
AUTO = {"auto_class": "AutoModelForImageTextToText"}
FLAGS = {"model_flags": {"language_model_only": True}, "dtype": "float32"}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
TOWER |= {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "depth": 1}
QWEN_TOWER |= {"out_hidden_size": 72, "deepstack_visual_indexes": [0]}
QWEN_TEXT = TINY_SHAPE | rope(mrope_section=[4, 2, 2], mrope_interleaved=True)
KIMI_TEXT = EVEN | {name: each for name, each in (DEEPSEEK | GROUPS).items() if name != "shape"}
CASES = {  # the family, its text_config and its vision_config
    "qwen3-vl": ("qwen3_vl", QWEN_TEXT, QWEN_TOWER),
    "qwen3-vl-moe": ("qwen3_vl_moe", QWEN_TEXT | QWEN, QWEN_TOWER),
    "gemma3": ("gemma3", TINY_SHAPE | ONE_WINDOW, TOWER),
    "kimi-k2.5": ("kimi_k25", KIMI_TEXT, TOWER),
    "idefics2": ("idefics2", TINY_SHAPE | {"model_type": "mistral", "pad_token_id": 0}, TOWER),
    "internvl": ("internvl", TINY_SHAPE | {"model_type": "qwen2"}, TOWER),
    "mistral3": (
        "mistral3",
        TINY_SHAPE | MINISTRAL3 | {"model_type": "ministral3"},
        TOWER | {"model_type": "pixtral"},
    ),
}
NATIVE = {name: case for name, case in grid_families.CASES.items() if "glm" not in name}
NATIVE |= {name: qwen3_gemma_families.CASES[name] for name in ("qwen3.5", "gemma4-per-layer")}


def save(folder, name, **text_changes):
    family, text, vision = CASES[name]
    shape = {"text_config": text | text_changes, "vision_config": vision}
    return save_tiny_model(folder, family, shape=shape, **AUTO)


def rewrite(folder, change):
    tensors = change(load_file(file := folder / "model.safetensors"))
    save_file(tensors, folder / "changed")
    (folder / "changed").replace(file)


def logprobs_of(folder):
    model = fresh_transformers_model(folder, **AUTO)
    return lambda ids: model(input_ids=torch.tensor([ids])).logits[0].log_softmax(dim=-1)


async def largest_error(folder, expected, **flags):
    async with in_process_cluster(folder, **FLAGS | flags) as cluster:
        answer = await cluster.generate(PROMPT, 8, temperature=1.0)
    assert answer.route.transferred_tokens == handed_off(cluster.decode, PROMPT)
    rows = expected(PROMPT + [each.id for each in answer.tokens[:-1]])[len(PROMPT) - 1 :]
    return max(
        abs(row[each.id] - each.logprob) for row, each in zip(rows, answer.tokens, strict=True)
    )


@pytest.mark.parametrize("name", CASES)
async def test_the_text_half_matches_transformers(tmp_path, caplog, name):
    expected = logprobs_of(save(tmp_path, name))
    # Transformers saves Kimi's layers as "blocks", which its published checkpoints do not.
    rewrite(tmp_path, lambda tensors: renamed(tensors, (r"model\.blocks", "model.layers")))
    assert await largest_error(tmp_path, expected) < 0.005
    assert "config.json" not in caplog.text


@pytest.mark.slow
async def test_every_rank_leaves_the_encoder_out(tmp_path):
    folder = save(tmp_path, "qwen3-vl-moe")
    assert await largest_error(folder, logprobs_of(folder), decode_tp_size=2) < 0.005


@pytest.mark.slow
@pytest.mark.parametrize("name", NATIVE)
async def test_a_native_vision_family_can_leave_its_encoder_out(tmp_path, name):
    NATIVE[name].save(tmp_path)
    assert read_spec(tmp_path, None, language_model_only=True).vision is None
    assert await largest_error(tmp_path, logprobs_of(tmp_path)) < 0.005


@pytest.mark.parametrize("expert_size", [38, 36, 72], ids=["oblong", "square up", "square down"])
@pytest.mark.parametrize("transposed", [False, True])
async def test_experts_are_read_in_either_orientation(tmp_path, expert_size, transposed):
    expected = logprobs_of(save(tmp_path, "qwen3-vl-moe", moe_intermediate_size=expert_size))
    tensors = fresh_transformers_model(tmp_path, **AUTO).state_dict()
    turned = {name: x.mT.contiguous() for name, x in tensors.items() if ".experts." in name}
    rewrite(tmp_path, lambda _: tensors | turned if transposed else tensors)
    assert await largest_error(tmp_path, expected) < 0.005


async def test_a_stray_tensor_in_the_language_model_is_still_refused(tmp_path):
    stray = {"language_model.model.extra.weight": torch.ones(2)}
    rewrite(save(tmp_path, "gemma3"), lambda tensors: tensors | stray)
    with pytest.raises(SetupError, match=r"extra\.weight"):
        await largest_error(tmp_path, None)


def wrapping(architecture, model_type, text_type, **text):
    text_config = TINY_SHAPE | {"model_type": text_type, **text}
    config = {"architectures": [architecture], "model_type": model_type, "vision_config": {}}
    return config | {"text_config": text_config}


def test_the_refusal_names_the_flag():
    with pytest.raises(SetupError, match="--language-model-only"):
        decoder_spec(wrapping("InternVLForConditionalGeneration", "internvl", "qwen2"))


@pytest.mark.parametrize(
    "config",
    [
        wrapping("PaliGemmaForConditionalGeneration", "paligemma", "gemma"),
        wrapping("Gemma3ForSequenceClassification", "gemma3", "gemma3_text"),
        wrapping("OwnForConditionalGeneration", "own", "qwen2"),
    ],
    ids=["attends both ways", "classifies", "has its own code"],
)
def test_a_model_that_is_more_than_its_text_half_is_refused(config):
    with pytest.raises(SetupError, match="no native decoder"):
        decoder_spec(config, language_model_only=True)


def test_the_head_is_tied_where_the_whole_model_ties_it_by_default():
    config = wrapping("Mistral3ForConditionalGeneration", "mistral3", "mistral")
    assert decoder_spec(config, language_model_only=True).tied_embeddings


def test_quantization_that_only_the_text_config_states_is_followed(tmp_path):
    text = KIMI_TEXT | {"model_type": "kimi_k2", "quantization_config": {"quant_method": "fp8"}}
    config = {"architectures": ["KimiK25ForConditionalGeneration"], "vision_config": {}}
    config |= {"model_type": "kimi_k25"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"text_config": text}))
    assert read_spec(tmp_path, None, language_model_only=True).quantization.name == "fp8"


async def test_a_chat_keeps_the_processors_template_and_an_image_is_refused(tmp_path):
    """SmolVLM's template shows nothing of a message whose content is a string."""
    from transformers import AutoTokenizer

    for file in model_folder("HuggingFaceTB/SmolVLM-256M-Instruct", weights=False).glob("*.json"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"] |= {"num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags, settings = {"language_model_only": True, "load_format": "dummy"}, router_settings()
    text, image = {"type": "text", "text": "Hello"}, {"image_url": {"url": "data:;base64,AAAA"}}
    with_image = [{"role": "user", "content": [{"type": "image_url", **image}, text]}]
    async with (
        in_process_cluster(tmp_path, colocated=True, model_flags=flags) as cluster,
        serve_entrypoints(cluster.dispatcher, ModelSettings(str(tmp_path), **flags), settings),
        clients_of(cluster.dispatcher, settings) as router,
    ):
        reply = await router.post("/tokenize", messages=[{"role": "user", "content": "Hello"}])
        for route in ("/v1/chat/completions", "/tokenize"):
            refused = await router.http.post(route, json={"messages": with_image})
            assert refused.status_code == 400 and "takes only text" in refused.text
    expected = "<|im_start|>User: Hello<end_of_utterance>\nAssistant:"
    assert AutoTokenizer.from_pretrained(tmp_path).decode(reply["tokens"]) == expected
