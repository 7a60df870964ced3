"""What a router reads of the families, without running any code that comes with them."""

import json
import shutil

import pytest

from kvrelay.config.hub import model_folder
from kvrelay.rpc.identity import architecture_of
from tests.support.tokenizing import load_tokenizer


def test_gpt2_has_no_chat_template_and_still_tokenizes():
    folder = model_folder("openai-community/gpt2", weights=False)
    tokenizer = load_tokenizer(folder)
    assert tokenizer.encode("Hello world") == [15496, 995]
    assert (tokenizer.eos_ids, tokenizer.has_chat_template) == ({50256}, False)
    assert tokenizer.vocabulary.bytes_of(50300) == b""  # as in a padded vocabulary
    assert "n_layer 12" in architecture_of(folder, None)


@pytest.mark.parametrize("kind", ["exaone", "minicpm", "xverse", "internlm2", "chatglm"])
def test_a_config_that_names_its_own_code_needs_no_trust(real_model, tmp_path, kind):
    for file in real_model.glob("tokenizer*.json"):
        shutil.copy(file, tmp_path)
    code = {"AutoConfig": f"configuration_{kind}.Config"}
    config = {"model_type": kind, "auto_map": code, "eos_token_id": [7, 8]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("Hello world") == load_tokenizer(real_model).encode("Hello world")
    assert tokenizer.eos_ids == {2, 7, 8}
