import shutil
import subprocess
import sys

import pytest

from kvrelay.errors import InvalidRequest, SetupError
from kvrelay_router.core.chat import Chat, ChatTurn
from tests.support.tokenizing import load_tokenizer

HELLO = [ChatTurn("user", "hello")]


@pytest.fixture
def folder(sentencepiece_folder, tmp_path):
    return shutil.copytree(sentencepiece_folder, tmp_path / "model")


def with_template(folder, template):
    (folder / "chat_template.jinja").write_text(template)
    return load_tokenizer(folder)


def test_end_of_sequence_ids_come_from_every_source(folder):
    assert load_tokenizer(folder).eos_ids == {2}
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    (folder / "config.json").write_text('{"model_type": "llama", "eos_token_id": 0}')
    assert load_tokenizer(folder).eos_ids == {0, 2, 7, 8}


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize(
    "content", ['{"eos_token_id": "2"}', '{"eos_token_id": [2, null]}', "[]", '{"a": 1,}']
)
def test_a_broken_configuration_file_is_named(folder, name, content):
    (folder / name).write_text(content)
    with pytest.raises(SetupError, match=f"/{name}"):
        load_tokenizer(folder)


def test_a_mistyped_field_of_the_configuration_is_named(folder):
    (folder / "config.json").write_text('{"model_type": "llama", "rms_norm_eps": "1e-5"}')
    with pytest.raises(SetupError, match="rms_norm_eps"):
        load_tokenizer(folder)


def test_a_negative_end_of_sequence_id_means_none(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": -1}')
    assert load_tokenizer(folder).eos_ids == {2}


def test_text_gets_its_special_tokens_unless_told_otherwise(folder):
    tokenizer = load_tokenizer(folder)
    assert tokenizer.encode("the") == [1, *tokenizer.encode("the", add_special_tokens=False)]


def test_a_lone_surrogate_is_refused(folder):
    with pytest.raises(InvalidRequest, match="character 2 is a lone surrogate"):
        load_tokenizer(folder).encode("ab\ud83d")


def test_the_template_sees_roles_names_and_extra_variables(folder):
    tokenizer = with_template(
        folder,
        "{% for m in messages %}{{ m.role }}/{{ m.name }}:{{ m.content }};{% endfor %}"
        "{{ mood }}{% if add_generation_prompt %}>{% endif %}",
    )
    chat = Chat([ChatTurn("developer", "be kind"), ChatTurn("user", "hi", "ann")], {"mood": "calm"})
    assert tokenizer.render(chat) == "system/:be kind;user/ann:hi;calm>"


def test_chat_without_a_template_is_refused(folder):
    with pytest.raises(InvalidRequest, match="no chat template"):
        load_tokenizer(folder).render(Chat(HELLO))


def test_a_templates_own_complaint_reaches_the_caller(folder):
    tokenizer = with_template(folder, "{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(InvalidRequest, match="Roles must alternate"):
        tokenizer.render(Chat(HELLO))


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "tools", "messages"])
def test_template_variables_cannot_steer_transformers(folder, name):
    with pytest.raises(InvalidRequest, match=f"may not set {name}"):
        with_template(folder, "fixed").render(Chat(HELLO, {name: "{{ 1 }}"}))


@pytest.mark.parametrize(
    "files",
    [{}, {"config.json": '{"model_type": "qwen2"}'}, {"tokenizer.json": "{"}],
    ids=["empty", "config-only", "broken"],
)
def test_a_folder_without_a_tokenizer_gives_one_line_of_advice(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(SetupError, match="--tokenizer-path") as raised:
        load_tokenizer(tmp_path)
    assert "\n" not in str(raised.value)


def test_a_process_can_tokenize_chat_without_importing_torch(byte_level_folder):
    program = """
import pathlib, sys
from kvrelay_router.core.chat import Chat, ChatTurn
from kvrelay_router.tokenizer.tokenizer import ChatOptions, Tokenizer, keep_torch_out
keep_torch_out()
folder = pathlib.Path(sys.argv[1])
tokenizer = Tokenizer.load(folder, folder, ChatOptions(), None, False)
prompt = tokenizer.render(Chat([ChatTurn("user", "hi")]))
print(tokenizer.encode(prompt)[0], "torch._C" in sys.modules)
"""
    run = subprocess.run(
        [sys.executable, "-c", program, byte_level_folder], capture_output=True, text=True
    )
    assert (run.stdout, run.stderr) == ("1 False\n", "")
