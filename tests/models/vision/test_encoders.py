"""What holds for every vision encoder: its sums, its inputs, and how its weights come and go."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.config.settings import EngineSettings
from kvrelay.engine.assembly import EngineConfig, load_rank
from kvrelay.errors import InvalidRequest, SetupError
from kvrelay.layers.lora_checkpoint import read_adapter
from kvrelay.loader.checkpoint import Checkpoint
from tests.support.engines import running_engine
from tests.support.in_process import in_process_cluster
from tests.support.preparing import prepare_here
from tests.support.vision_families import CASES, save_smolvlm
from tests.support.vision_models import attached, distributions, oracle, picture, processed


def loaded(folder, dummy=False, **flags):
    flags = {"dtype": "float32", "max_total_tokens": 256, "disable_cuda_graph": True} | flags
    return load_rank(EngineConfig(folder, EngineSettings(**flags), dummy_weights=dummy))


def features(rank, **tensors):
    return rank.model_runner.decoder.encoder.features(tensors, lambda: None)


def tiles(count, side=32):
    return torch.randn(count, 3, side, side, generator=torch.Generator().manual_seed(count))


def changed(source, folder, file="model.safetensors", **tensors):
    """A copy with those tensors; None takes one out."""
    shutil.copytree(source, folder)
    stored = load_file(source / file) | tensors
    save_file({name: x for name, x in stored.items() if x is not None}, folder / file)
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    names = ("llava-next", "original-llama", "pixtral")
    saved = {name: tmp_path_factory.mktemp(name) for name in names}
    for name, folder in saved.items():
        CASES[name].save(folder)
    return saved


@pytest.fixture(scope="module")
def large_tiles(tmp_path_factory):
    """Of 576 patches, so that products and attention run in pieces."""
    return save_smolvlm(tmp_path_factory.mktemp("large"), image_size=192, hidden_size=120)


@pytest.mark.parametrize("is_padded", [False, True])
def test_tiles_that_run_in_pieces_give_transformers_features(large_tiles, is_padded):
    pixels, mask = tiles(2, 192), torch.ones(2, 192, 192, dtype=torch.bool)
    mask[1, 100:] = not is_padded
    found = features(loaded(large_tiles), pixel_values=pixels, pixel_attention_mask=mask)
    expected = oracle(large_tiles)[1].get_image_features(pixels[None], mask[None]).pooler_output
    torch.testing.assert_close(found, torch.cat(list(expected)).view_as(found), atol=2e-4, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_features_are_the_same_at_any_thread_count_and_beside_other_work(large_tiles, dtype):
    pixels = tiles(3, 192)
    ranks = [loaded(large_tiles, dtype=dtype, cpu_threads=count) for count in (1, 2, 5)]
    alone = features(ranks[0], pixel_values=pixels)
    with ThreadPoolExecutor(3) as threads:
        together = list(threads.map(lambda rank: features(rank, pixel_values=pixels), ranks))
    assert all(torch.equal(each, alone) for each in together)
    assert torch.equal(features(ranks[2], pixel_values=pixels[2:]), alone[-144:])


def test_an_encoder_stops_when_its_progress_is_refused(large_tiles):
    encoder, calls = loaded(large_tiles, cpu_threads=2).model_runner.decoder.encoder, []
    encoder.features({"pixel_values": tiles(1, 192)}, lambda: calls.append(None))
    for_one_tile = len(calls)

    def on_progress():
        calls.append(None)
        if len(calls) > for_one_tile + 10:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        encoder.features({"pixel_values": tiles(20, 192)}, on_progress)
    assert len(calls) < 2 * for_one_tile


SIZE = torch.tensor([50, 70])


@pytest.mark.parametrize(
    ("name", "tensors", "complaint"),
    [
        ("llava-next", {}, "lack the tensor pixel_values"),
        ("llava-next", {"pixel_values": tiles(1, 40)}, r"takes \[any, 3, 32, 32\]"),
        ("llava-next", {"pixel_values": tiles(1).long()}, "must hold floats"),
        ("llava-next", {"pixel_values": tiles(2), "image_sizes": SIZE}, "has 2 tiles"),
        ("llava-next", {"pixel_values": tiles(2), "image_sizes": 0 * SIZE}, "must be positive"),
        ("llava-next", {"pixel_values": tiles(1) * 1e38}, "NaN or infinite"),
        ("pixtral", {"pixel_values": tiles(1, 30)[0]}, "multiples of 8"),
        ("pixtral", {"pixel_values": tiles(1, 72)[0]}, "up to 64"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(folders, name, tensors, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        features(loaded(folders[name]), **tensors)


async def test_an_update_reaches_the_encoder(tmp_path):
    old, new = save_smolvlm(tmp_path / "old"), save_smolvlm(tmp_path / "new", seed=1)
    other = save_smolvlm(tmp_path / "other", layer_norm_eps=0.1)
    async with running_engine(old) as engine:
        with pytest.raises(InvalidRequest, match="Their vision is"):
            await engine.weights.check(str(other), "")
        await engine.weights.swap(str(new))
        found = engine.decoder.encoder.features({"pixel_values": tiles(2)}, lambda: None)
    assert torch.equal(found, features(loaded(new), pixel_values=tiles(2)))
    assert not torch.equal(found, features(loaded(old), pixel_values=tiles(2)))


@pytest.mark.parametrize(
    ("tensors", "complaint"),
    [
        ({"image_newline": None}, "lacks the tensor image_newline"),
        ({"multi_modal_projector.linear_3.bias": torch.ones(2)}, "does not account for"),
        ({"multi_modal_projector.linear_2.bias": torch.ones(2)}, r"linear_2.bias is \[2\]"),
    ],
)
def test_an_encoder_tensor_that_is_wrong_is_named(folders, tmp_path, tensors, complaint):
    broken = changed(folders["llava-next"], tmp_path / "broken", **tensors)
    with pytest.raises(SetupError, match=complaint):
        loaded(broken)
    with pytest.raises(SetupError, match=complaint):
        loaded(folders["llava-next"]).model_runner.decoder.check(Checkpoint(broken))


def test_the_weights_id_covers_an_encoder_in_another_folder(folders, tmp_path):
    source, gain = folders["original-llama"], {"vision_model.pre_layrnorm.weight": torch.ones(24)}
    same = changed(source, tmp_path / "same", "tower/model.safetensors")
    other_weights = changed(source, tmp_path / "weights", "tower/model.safetensors", **gain)
    other_config = changed(source, tmp_path / "config", "tower/model.safetensors")
    config = json.loads((file := other_config / "tower/config.json").read_text())
    config["vision_config"]["hidden_act"] = "gelu"
    file.write_text(json.dumps(config))
    ids = [loaded(each).weights.id for each in (same, other_weights, other_config)]
    assert len(set(ids)) == 3
    assert loaded(shutil.copytree(same, tmp_path / "moved")).weights.id == ids[0]


@pytest.mark.parametrize("name", ["llava-next", "original-llama"])
def test_dummy_weights_include_an_encoder(folders, tmp_path, name):
    bare = shutil.copytree(folders[name], tmp_path / name, ignore=shutil.ignore_patterns("model.*"))
    first, second = (features(loaded(bare, True), pixel_values=tiles(1)) for _ in range(2))
    assert torch.equal(first, second)
    assert first.std() > 0


def test_quantizing_leaves_the_encoder_as_it_is(folders):
    plain, rounded = (loaded(folders["llava-next"], quantization=each) for each in (None, "int8"))
    assert torch.equal(*(features(each, pixel_values=tiles(1)) for each in (plain, rounded)))


def test_an_adapter_may_name_the_language_half_either_way_but_not_the_encoder(folders, tmp_path):
    rank = loaded(folders["llava-next"])
    spec = rank.model_runner.decoder.spec
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2}')

    def read(layer):
        stem = f"base_model.model.{layer}.self_attn.q_proj.lora_"
        matrices = {f"{stem}A.weight": torch.ones(2, 64), f"{stem}B.weight": torch.ones(64, 2)}
        save_file(matrices, tmp_path / "adapter_model.safetensors")
        return read_adapter(tmp_path, spec, rank.weights.source, 8, torch.float32)

    old, new = read("language_model.model.layers.1"), read("model.language_model.layers.1")
    assert (old.id, list(old.matrices)) == (new.id, ["layers.1.self_attn.q_proj"])
    with pytest.raises(SetupError, match="a vision encoder"):
        read("model.vision_tower.encoder.layers.1")


@pytest.mark.slow
async def test_only_the_first_of_two_ranks_needs_the_encoder(folders):
    folder, text, media = folders["llava-next"], "What is <image>?", [picture(1)]
    tokens = oracle(folder)[0].tokenizer.encode(text)
    prompt = prepare_here(folder, tokens, [attached(each) for each in media])
    async with in_process_cluster(folder, dtype="float32", prefill_tp_size=2) as cluster:
        [token] = (await cluster.generate(prompt.tokens, 1, media=prompt.media)).tokens
    expected = distributions(folder, processed(folder, text, media), [token.id])
    assert token.logprob == pytest.approx(expected[0, token.id].item(), abs=0.005)
