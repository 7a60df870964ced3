"""Files as editors save them give the result of clean ones."""

import codecs
import io
import shutil

import pytest
from PIL import Image

from kvrelay_router.core.chat import Chat, ChatTurn
from kvrelay_router.multimodal.messages import JobMessage as JobMessage
from kvrelay_router.tokenizer.tokenizer import ChatOptions
from tests.support.preparing import pool_here
from tests.support.tokenizing import load_tokenizer
from tests.support.vision_families import save_pixtral

CHAT = Chat([ChatTurn("user", "Weather?")])
TEMPLATE = b"{% for m in messages %}\n[{{ m.role }}]\n{{ m.content }}\n{% endfor %}"
PROMPT = "[user]\nWeather?\n"


def as_on_windows(text):
    return codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n")


def edit_every_text_file(folder):
    for file in (*folder.rglob("*.json"), *folder.rglob("*.jinja")):
        file.write_bytes(as_on_windows(file.read_bytes()))


@pytest.mark.parametrize(
    ("saved", "prompt"),
    [
        (as_on_windows(TEMPLATE + b"\n"), PROMPT),
        (TEMPLATE + b"\n\n \n\n", PROMPT),
        (TEMPLATE + b"[assistant]\n\n", PROMPT + "[assistant]\n"),  # Jinja drops one
    ],
)
def test_a_chat_template_file_gives_the_clean_prompt(sentencepiece_folder, tmp_path, saved, prompt):
    (file := tmp_path / "custom.jinja").write_bytes(saved)
    tokenizer = load_tokenizer(sentencepiece_folder, chat=ChatOptions(str(file)))
    assert tokenizer.render(CHAT) == prompt


@pytest.mark.parametrize("name", ["chat_template.jinja", "additional_chat_templates/default.jinja"])
def test_a_models_edited_files_give_the_clean_tokens(sentencepiece_folder, tmp_path, name):
    folder = shutil.copytree(sentencepiece_folder, tmp_path / "model")
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(TEMPLATE)
    (folder / "config.json").write_text('{"model_type": "llama", "eos_token_id": 7}')
    (folder / "generation_config.json").write_text('{"eos_token_id": [8]}')
    clean = load_tokenizer(folder)
    edit_every_text_file(folder)
    edited = load_tokenizer(folder)
    assert edited.render(CHAT) == PROMPT
    assert edited.encode(PROMPT) == clean.encode(PROMPT)
    assert edited.eos_ids == {2, 7, 8}


def test_a_vision_models_edited_files_give_the_clean_tensors(tmp_path):
    def prepared():
        job = {"job": "prepare", "kind": "image", "is_processed": False, "several": False}
        jobs = pool_here(tmp_path)._processes.jobs
        return jobs.run(JobMessage(job | {"options": {}, "salt": ""}, [picture.getvalue()]))

    Image.radial_gradient("L").save(picture := io.BytesIO(), "PNG")
    save_pixtral(tmp_path)
    clean = prepared()
    edit_every_text_file(tmp_path)
    assert clean.blobs
    assert prepared() == clean
