"""The kinds of template that vision models have, against what their processors render."""

import json
import shutil

import pytest

from kvrelay.config.hub import model_folder
from kvrelay.config.settings import DEFAULT_MODEL
from kvrelay_router.core.chat import Chat, ChatTurn, Tool, ToolUse
from kvrelay_router.core.media import MediaSource
from kvrelay_router.multimodal.registry import MediaSupport
from kvrelay_router.tokenizer.template import ChatTemplate
from kvrelay_router.tokenizer.tokenizer import configured_eos_ids
from tests.support.tokenizing import load_tokenizer

PLACEHOLDERS = {"image": "<image>", "video": "<video>"}
ONLY_PARTS = (
    "{% for m in messages %}[{{ m.role }}]"
    "{% for p in m.content | selectattr('type', 'eq', 'image') %}<image>|{% endfor %}"
    "{% for p in m.content | selectattr('type', 'eq', 'text') %}{{ p.text }}{% endfor %}"
    "{% endfor %}"
)
SYSTEM_AS_TEXT = (
    "{% for m in messages %}[{{ m.role }}]{% if m.role == 'system' %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '<' + p.type + '>' }}{% endfor %}"
    "{% endif %}{% endfor %}"
)
ONLY_TEXT = "{% for m in messages %}[{{ m.role }}]{{ '' + m.content }}{% endfor %}"
MEDIA = [MediaSource("image", b"", "", at=1), MediaSource("video", b"", "", at=2)]
MESSAGES = [
    ChatTurn("system", "s"),
    ChatTurn("user", "abc", media=MEDIA),
    ChatTurn("assistant", "d"),
]


@pytest.fixture(scope="module")
def inner():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model_folder(DEFAULT_MODEL, weights=False))


@pytest.mark.parametrize(
    ("source", "asked"),
    [
        (ONLY_PARTS, "<image>|ab<video>\nc"),
        (SYSTEM_AS_TEXT, "a<image>b<video>c"),
        (ONLY_TEXT, "a<image>\nb<video>\nc"),
    ],
)
def test_each_role_gets_what_its_template_can_show(inner, source, asked):
    inner.chat_template = source
    template = ChatTemplate(inner, None, "auto", PLACEHOLDERS)
    prompt = template.render(Chat(MESSAGES, continue_final_message=True))
    assert prompt == f"[system]s[user]{asked}[assistant]d"
    with_tools = template.render(Chat(MESSAGES[1:2], tool_use=ToolUse([Tool("look", None, None)])))
    assert '"look"' in with_tools and with_tools.count("<image>") == 1


def test_the_processors_template_wins_and_new_placeholders_become_tokens(tmp_path):
    for file in model_folder(DEFAULT_MODEL, weights=False).glob("tokenizer*.json"):
        shutil.copy(file, tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": ONLY_PARTS}))
    support = MediaSupport("", PLACEHOLDERS, new_tokens=("<image>",))
    tokenizer = load_tokenizer(tmp_path, media=support)
    assert tokenizer.render(Chat([ChatTurn("user", "Hello")])) == "[user]Hello"
    assert tokenizer.encode("<image>") == [49152]
    assert tokenizer.needs_special_tokens("[user]")
    assert not tokenizer.needs_special_tokens("<|im_start|>user")


def test_the_language_halfs_end_token_counts_only_if_no_other_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"text_config": {"eos_token_id": 2}}')
    assert configured_eos_ids(tmp_path) == {2}
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 7}')
    assert configured_eos_ids(tmp_path) == {7}
