"""Draft models that load, and flags and checkpoints that are refused with their reason."""

import json
import shutil

import pytest

from kvrelay.config.settings import EngineSettings
from kvrelay.engine.assembly import EngineConfig, load_engine
from kvrelay.errors import SetupError
from tests.support.engines import PLAIN, generate, running_engine
from tests.support.hybrid_families import HYBRID_CASES
from tests.support.speculation import flags_of
from tests.support.tiny_models import random_tokens, save_tiny_model

pytestmark = pytest.mark.usefixtures("any_lengths")


def load(target, algorithm, draft, **options):
    settings = EngineSettings(max_total_tokens=64, **PLAIN, **flags_of(algorithm, draft))
    return load_engine(EngineConfig(target, settings, **options))


@pytest.mark.parametrize(
    ("algorithm", "draft", "named"),
    [
        ("standalone", None, "standalone needs --speculative-draft-model-path"),
        ("eagle3", None, "eagle3 needs --speculative-draft-model-path"),
        (None, "/draft", "needs --speculative-algorithm"),
        ("ngram", "/draft", "needs --speculative-algorithm standalone"),
        ("standalone", "/nowhere", "--speculative-draft-model-path /nowhere cannot be used"),
        ("eagle", "/nowhere", "--speculative-draft-model-path /nowhere cannot be used"),
        ("nextn", None, "has no MTP layer"),
    ],
)
def test_flags_that_do_not_fit(tiny_model, algorithm, draft, named):
    with pytest.raises(SetupError, match=named):
        load(tiny_model, algorithm, draft)


def test_a_model_that_only_embeds(tiny_model):
    with pytest.raises(SetupError, match="generates nothing"):
        load(tiny_model, "standalone", tiny_model, is_embedding=True)


def test_a_draft_model_with_recurrent_layers(tiny_model, tmp_path):
    with pytest.raises(SetupError, match="recurrent layers"):
        load(tiny_model, "standalone", HYBRID_CASES["qwen3.5"].save(tmp_path))


def test_a_draft_model_with_another_tokenizer(tiny_model, tmp_path):
    folders = [shutil.copytree(tiny_model, tmp_path / name) for name in ("target", "draft")]
    for shift, folder in enumerate(folders):
        vocabulary = {f"t{at + shift}": at for at in range(500)}
        (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}}))
    with pytest.raises(SetupError, match="500 of 500 ids mean other tokens"):
        load(folders[0], "standalone", folders[1])


@pytest.mark.parametrize(
    "config",
    [{"vocab_size": 300}, {"vocab_size": 900}, {"max_position_embeddings": 16}],
    ids=["fewer ids", "more ids", "a shorter context"],
)
async def test_a_draft_model_of_other_sizes(tiny_model, tmp_path, config):
    prompt, draft = random_tokens(30, seed=0), save_tiny_model(tmp_path, **config)
    answers = []
    for flags in (PLAIN, flags_of("standalone", draft)):
        async with running_engine(tiny_model, **flags) as engine:
            answers.append(await generate(engine, prompt, 30, temperature=1.0))
    assert answers[0] == answers[1]
    assert engine.loop.counters.draft_tokens > 20


def test_dummy_weights_need_only_the_configs(tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    assert load(tmp_path, "standalone", tmp_path, dummy_weights=True).draft_pool
