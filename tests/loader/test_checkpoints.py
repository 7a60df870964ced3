"""Checkpoints as people have them."""

import json
import os
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.config.hub import model_folder
from kvrelay.config.settings import EngineSettings
from kvrelay.engine.assembly import EngineConfig, load_engine
from kvrelay.engine.weight_updates import HashedWeights
from kvrelay.errors import InvalidRequest, SetupError
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.models.registry import decoder_spec
from tests.support.engines import generate, running_engine
from tests.support.families import CASES
from tests.support.tiny_models import TINY_SHAPE, logprob_errors, random_tokens, save_tiny_model

PROMPT = random_tokens(20, seed=0)


def pickled(source, folder, shards=1, **options):
    folder.mkdir()
    shutil.copy(source / "config.json", folder)
    tensors = load_file(source / "model.safetensors")
    if shards == 1:
        torch.save(tensors, folder / "pytorch_model.bin", **options)
        return folder
    files = {name: f"pytorch_model-{at % shards}.bin" for at, name in enumerate(tensors)}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    for file in set(files.values()):
        torch.save({name: tensors[name] for name in files if files[name] == file}, folder / file)
    return folder


def load(folder, **flags):
    return load_engine(EngineConfig(folder, EngineSettings(max_total_tokens=64, **flags)))


@pytest.mark.parametrize(
    "options", [{}, {"shards": 2}, {"_use_new_zipfile_serialization": False}], ids=str
)
async def test_pickled_weights_load_and_update(tiny_model, tmp_path, options):
    other = save_tiny_model(tmp_path / "other", seed=1)
    async with running_engine(pickled(tiny_model, tmp_path / "old", **options)) as engine:
        before = await generate(engine, PROMPT)
        await engine.weights.swap(str(pickled(other, tmp_path / "new", **options)))
        after = await generate(engine, PROMPT[::-1])
    assert max(logprob_errors(tiny_model, PROMPT, before)) < 0.005
    assert max(logprob_errors(other, PROMPT[::-1], after)) < 0.005


def test_code_in_a_pickle_is_not_run(tiny_model, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    folder = pickled(tiny_model, tmp_path / "model")
    torch.save({"model.norm.weight": MakesAFolder()}, folder / "pytorch_model.bin")
    with pytest.raises(SetupError, match=r"pytorch_model\.bin .* more than tensors"):
        load(folder)
    assert not (tmp_path / "made").exists()


def test_a_pickle_that_changes_after_it_was_hashed_is_refused(tiny_model, tmp_path):
    checkpoint = Checkpoint(pickled(tiny_model, tmp_path / "model"))
    checkpoint.content_hash()
    torch.save({"model.norm.weight": torch.ones(72)}, tmp_path / "model" / "pytorch_model.bin")
    with pytest.raises(SetupError, match="changed since it was hashed"):
        checkpoint.read("model.norm.weight", 72)


@pytest.mark.parametrize("is_pickled", [False, True])
def test_a_shard_that_is_cut_off_or_missing_is_named(tiny_model, tmp_path, is_pickled):
    if is_pickled:
        folder = pickled(tiny_model, tmp_path / "model", shards=2)
    else:
        folder = save_tiny_model(tmp_path, shard_size="100KB")
    shard = max(folder.glob("*model-*"))
    shard.write_bytes(shard.read_bytes()[:-400])
    with pytest.raises(SetupError, match=rf"{shard.name}.* cut off"):
        load(folder)
    shard.unlink()
    with pytest.raises(SetupError, match=f"{shard.name} is missing"):
        load(folder)


@pytest.mark.parametrize(
    ("offered", "fetched"),
    [
        (["model.safetensors", "pytorch_model.bin"], ["model.safetensors"]),
        (["pytorch_model-1-of-2.bin", "training_args.bin"], ["pytorch_model-1-of-2.bin"]),
    ],
)
def test_pickles_are_fetched_only_for_want_of_safetensors(tmp_path, monkeypatch, offered, fetched):
    def download(model, allow_patterns, **options):
        files = ["config.json", *offered]
        for name in huggingface_hub.utils.filter_repo_objects(files, allow_patterns=allow_patterns):
            (tmp_path / name).touch()
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "model_info", lambda *arguments, **options: None)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *arguments, **options: [])
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert sorted(each.name for each in model_folder("a/b").iterdir()) == ["config.json", *fetched]


@pytest.mark.parametrize(("name", "dtype"), [("gemma2", "bfloat16"), ("qwen3", "float16")])
def test_the_16_bit_type_of_a_float32_checkpoint(tmp_path, name, dtype):
    assert f"weights={dtype} " in load(CASES[name].save(tmp_path), backend="reference").page_format


async def test_an_update_cannot_change_the_family(tmp_path):
    async with running_engine(CASES["stablelm"].save(tmp_path / "old")) as engine:
        with pytest.raises(InvalidRequest, match="must stay"):
            await engine.weights.check(str(CASES["stablelm, parallel"].save(tmp_path / "new")), "")


@pytest.mark.parametrize(
    ("name", "alike", "apart"),
    [
        ("llama, dynamic rope", (20, 60), (60, 61, 64)),
        ("llama, longrope", (20, 60, 61, 200), ()),
    ],
)
def test_pages_are_shared_only_where_the_context_length_gives_the_same_angles(
    tmp_path, name, alike, apart
):
    folder = CASES[name].save(tmp_path)
    ids = {length: load(folder, context_length=length).model_id for length in {*alike, *apart}}
    assert len({ids[length] for length in alike}) == 1
    assert len({ids[length] for length in apart}) == len(apart)


def test_the_id_of_weights_stays_the_same_from_release_to_release(tmp_path):
    """Or else streams could not move to upgraded workers."""
    save_file({"model.norm.weight": torch.ones(72)}, tmp_path / "model.safetensors")
    config = {"architectures": ["LlamaForCausalLM"], "hidden_size": 8, "num_attention_heads": 2}
    config |= {"vocab_size": 9, "intermediate_size": 16, "num_hidden_layers": 1}
    for fields in (config, dict(reversed(config.items()))):
        assert (
            HashedWeights.of(Checkpoint(tmp_path), decoder_spec(fields), 0).id
            == "824b36f4ac1a31b02549eccf13779cba"
        )


def test_a_field_that_no_family_knows_is_not_ignored_in_silence(caplog):
    config = TINY_SHAPE | {"architectures": ["LlamaForCausalLM"], "attention_dropout": 0.1}
    decoder_spec(config | {"rope_interleaved": False, "unsloth_version": "1"})
    assert not caplog.text
    decoder_spec(config | {"attention_twist": 2})
    assert "attention_twist" in caplog.text
