"""A made-up format that only its checkpoint's `response_template` describes."""

import gc
import json

import pytest
import pytest_asyncio
from transformers import AutoTokenizer

from kvrelay.errors import RequestError, SetupError
from kvrelay_router.core.chat import Chat, ChatTurn, Tool, ToolUse
from kvrelay_router.parsers.output_parser import OutputFormat, OutputParser, join_parsed
from kvrelay_router.parsers.response_template import ResponseTemplate
from kvrelay_router.runtime.cpu_limit import CpuAllowance
from kvrelay_router.tokenizer.tokenizer import ChatOptions, Tokenizer
from tests.router.harness import error_of, running_router

pytestmark = pytest.mark.asyncio(loop_scope="module")

CHAT = "/v1/chat/completions"
CHAT_TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}({{ m.role }}){{ m.content }}"
    "{% for c in m.tool_calls or [] %}<|im_start|>to {{ c.function.name }}:"
    "{% for k, v in c.function.arguments.items() %}[{{ k }}={{ v }}]{% endfor %};{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}(assistant){{ '<muse>' if muse }}{% endif %}"
)
SPEC = {
    "start_anchor": "(assistant)",
    "fields": {
        "thinking": {"open_pattern": "<mus(?:e|ing)>", "close": "</muse>"},
        "tool_calls": {
            "open_pattern": r"\s*<\|im_start\|>to (?P<name>\w+):",
            "close": [";", "<|im_end|>"],
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"\[(?P<key>\w+)=(?P<value>.*?)\]"},
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close_pattern": r"<\|im_end\|>"},
    },
}
SCHEMA = {"type": "object", "properties": {"s": {"type": "string"}, "n": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
ASK = {"messages": [{"role": "user", "content": "Say <muse>"}], "tools": TOOLS}
CALL = "<|im_start|>to f:[s=12][n=12]"
ARGUMENTS = {"s": "12", "n": 12}


def with_field(name, **changes):
    return SPEC | {"fields": SPEC["fields"] | {name: SPEC["fields"][name] | changes}}


def parse(pieces, spec=SPEC, parallel=True):
    use = ToolUse([Tool("f", None, SCHEMA)], parallel=parallel)
    parser = OutputParser(OutputFormat(tool_use=use, response_template=ResponseTemplate(spec, ())))
    parts = join_parsed([*map(parser.feed, pieces), parser.feed("", is_last=True)])
    calls = [json.loads(call.arguments) for call in parts.calls]
    return parts.reasoning, parts.content, calls, parser.made_whole_calls


@pytest.fixture(scope="module")
def folder(tokenizer_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("described")
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"response_template": SPEC}))
    (folder / "tokenizer.json").symlink_to(tokenizer_folder / "tokenizer.json")
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def router(folder):
    async with running_router(folder) as router:
        yield router


@pytest.mark.parametrize("is_opened", [False, True])
async def test_a_reply_is_read_as_transformers_reads_it(router, tokenizer, is_opened):
    text = "<musing>" * (not is_opened) + f"\nHm.\n</muse>\nOne moment.\n{CALL};\n{CALL}<|im_end|>"
    router.cluster.script = [[each] for each in tokenizer.encode(text)]
    body = ASK | {"chat_template_kwargs": {"muse": is_opened}}
    [choice] = (await router.post(CHAT, **body))["choices"]
    prompt = tokenizer.decode(router.cluster.requests[-1].prompt)
    expected = tokenizer.parse_response(text, prefix=prompt, tools=TOOLS)
    arguments = [call["function"]["arguments"] for call in expected["tool_calls"]]
    message = choice["message"]
    assert choice["finish_reason"] == "tool_calls"
    assert message["reasoning_content"] == expected["thinking"] == "Hm."
    assert message["content"] == expected["content"] == "One moment."
    written = [call["function"]["arguments"] for call in message["tool_calls"]]
    assert list(map(json.loads, written)) == arguments == [ARGUMENTS] * 2

    deltas = [each["choices"][0]["delta"] for each in await router.stream(CHAT, **body)]
    for key in ("content", "reasoning_content"):
        assert "".join(each.get(key) or "" for each in deltas) == message[key]
    calls = [call for each in deltas for call in each.get("tool_calls") or ()]
    assert [call["function"]["arguments"] for call in calls] == written


async def test_reasoning_is_separated_without_tools(router, tokenizer):
    router.cluster.script = [tokenizer.encode("<muse>Hm.</muse>Sun<|endoftext|>.<|im_end|>")]
    reply = await router.post("/v1/messages", messages=ASK["messages"], max_tokens=64)
    assert [each.get("thinking") or each["text"] for each in reply["content"]] == ["Hm.", "Sun."]


async def test_many_choices_may_not_reread_a_long_message(router, tokenizer):
    router.cluster.script = [tokenizer.encode("Sun.<|im_end|>")]
    messages = [*ASK["messages"], {"role": "assistant", "content": " information" * 40}]
    body = ASK | {"messages": messages, "continue_final_message": True}
    error = error_of(await router.http.post(CHAT, json=body | {"n": 69}), 400)
    assert error["message"].startswith("n must be at most 68 ")
    choices = (await router.post(CHAT, **body, n=68))["choices"]
    assert [each["message"]["content"] for each in choices] == ["Sun."] * 68


async def test_a_call_that_cannot_be_enforced_is_refused(router):
    response = await router.http.post(CHAT, json=ASK | {"tool_choice": "required"})
    assert "response_template" in error_of(response, 400)["message"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"A {CALL}; b", ("", "A b", [ARGUMENTS], True)),
        (CALL, ("", "", [ARGUMENTS], False)),
        ("A <|im_start|>to g:[s=1]; b", ("", "A <|im_start|>to g:[s=1]; b", [], False)),
        ("<muse>a</muse>b <muse>c", ("a", "b c", [], False)),
        ("<muse>a </mu", ("a </mu", "", [], False)),
    ],
)
async def test_the_result_does_not_depend_on_the_pieces(text, expected):
    assert parse([text]) == parse(text) == expected


async def test_a_call_that_does_not_parse_is_content_and_the_next_is_read():
    spec = with_field("tool_calls", content="json")
    bad, good = "<|im_start|>to f:{oops;", '<|im_start|>to f:{"s": "null"};'
    assert parse(bad + good * 2, spec, parallel=False) == ("", bad, [{"s": "null"}], True)


@pytest.mark.parametrize(
    "spec",
    [
        with_field("thinking", open_pattern="(a|aa)+!x"),
        with_field("tool_calls", content_args={"tag_pattern": "(?P<key>(a|aa)+)!x"}),
    ],
)
async def test_a_slow_template_fails_only_its_request(spec):
    run = "a" * 60 + "!y!x"
    with pytest.raises(RequestError, match="too slow"):
        parse([f"{run}<|im_start|>to f:{run};"], spec)
    assert parse("Fine.", spec)[1] == "Fine."


async def test_a_reply_is_not_charged_for_collecting_garbage():
    collections = []

    def note(phase, _info):
        collections.append(phase)

    def allocate():
        gc.callbacks.append(note)
        try:
            return [[] for _ in range(2 * gc.get_threshold()[0])]
        finally:
            gc.callbacks.remove(note)

    CpuAllowance(burst=10, each=0).run(allocate)
    assert not collections
    assert gc.isenabled()


async def test_built_in_formats_come_first_and_a_bad_template_is_ignored(folder, caplog):
    inner = AutoTokenizer.from_pretrained(folder)
    inner.response_template = SPEC | {"fields": {"thinking": {"open": "<a>\n", "close": "</a>"}}}
    chat = Chat([ChatTurn("user", "Hi")], tool_use=ToolUse([Tool("f")]))
    options = ChatOptions(tool_call_parser="hermes", reasoning_parser="auto")
    output = Tokenizer(inner, frozenset(), options).output_format(chat, [1], None)
    assert (output.response_template, output.reasoning_format.opener) == (None, "<a>")
    inner.response_template = SPEC | {"version": 9}
    with pytest.raises(SetupError, match="response_template"):
        Tokenizer(inner, frozenset(), ChatOptions(tool_call_parser="hf"))
    assert "is ignored" in caplog.text
