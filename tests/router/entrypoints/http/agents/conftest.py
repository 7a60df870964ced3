import json

import pytest
import pytest_asyncio
import tokenizers

from tests.router.harness import EOS, running_router

# It shows all that it is given, and reasons and calls tools as Qwen3's does.
TEMPLATE = (
    "{% if tools %}Call with <tool_call></tool_call>: {{ tools | tojson }}{% endif %}"
    "{% if reasoning_effort %}[{{ reasoning_effort }}]{% endif %}"
    "{% for m in messages %}({{ m.role }}{{ m.tool_call_id }})"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}(assistant)"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)


@pytest.fixture(scope="session")
def agent_folder(tokenizer_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").symlink_to(tokenizer_folder / "tokenizer.json")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="session")
def tokenizer(agent_folder):
    return tokenizers.Tokenizer.from_file(str(agent_folder / "tokenizer.json"))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_router(agent_folder):
    """With no --reasoning-parser."""
    async with running_router(agent_folder) as router:
        yield router


@pytest.fixture
def say(router, tokenizer):
    """Scripts the model's answer, `step` tokens to an update, and returns its token ids."""

    def script(text, step=1, ending=(EOS,)):
        ids = [*tokenizer.encode(text).ids, *ending]
        router.cluster.script = [ids[at : at + step] for at in range(0, len(ids), step)]
        return ids

    return script


@pytest.fixture
def last_prompt(router, tokenizer):
    return lambda: tokenizer.decode(list(router.cluster.requests[-1].prompt), False)
