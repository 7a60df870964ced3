"""vLLM's and SGLang's own fields: truncation, bans, `stop_regex`, and those of the reply."""

import asyncio
import shutil

import pytest
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from kvrelay.client.requests import generate_request
from kvrelay.errors import InvalidRequest
from kvrelay.v1.inference_pb2_grpc import InferenceStub
from kvrelay_router.tokenizer.stop_regex import StopSearch
from tests.router.harness import EOS, LIMITS, WIDTH, error_of, logprob_of, running_router
from tests.router.serving.test_options import complete

pytestmark = pytest.mark.asyncio(loop_scope="module")

TEXT = "The quick brown fox jumps over the lazy dog"
MESSAGES = [{"role": "user", "content": TEXT}]
LONG = " ".join(map(str, range(20_000)))  # more characters than any prompt that fits


async def test_every_api_sends_the_same_prompt_and_bans(router, oracle):
    options = {
        "truncate_prompt_tokens": 3,
        "truncation_side": "right",
        "allowed_token_ids": [EOS, 9],
        "bad_words": ["Paris", " zebra crossing"],
    }
    await router.post("/v1/completions", prompt=TEXT, **options)
    await router.post("/generate", input_ids=oracle.encode(TEXT), sampling_params=options)
    async for _ in InferenceStub(router.channel).Generate(generate_request(TEXT, options)):
        pass
    await router.post("/v1/chat/completions", messages=MESSAGES, **options)
    chat = oracle.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    sent = router.cluster.requests
    assert [each.prompt for each in sent] == [oracle.encode(TEXT)[:3]] * 3 + [chat[:3]]
    spellings = ["Paris", " Paris", "zebra crossing", " zebra crossing"]
    for each in sent:
        assert each.sampling.allowed_token_ids == (EOS, 9)
        assert set(each.sampling.bad_words) == {tuple(oracle.encode(text)) for text in spellings}


async def test_a_prompt_keeps_its_end_and_leaves_room_for_the_answer(router, oracle):
    room = LIMITS.context_length
    await router.post("/v1/completions", prompt=LONG, truncate_prompt_tokens=-1, max_tokens=100)
    await router.post("/v1/completions", prompt=LONG, truncate_prompt_tokens=-1)
    long_chat = [{"role": "user", "content": LONG}] * 300  # too many turns to render unwatched
    long_chat[1:-1] = MESSAGES * 298
    await router.post("/v1/chat/completions", messages=long_chat, truncate_prompt_tokens=-1)
    ids = oracle.encode(LONG[-5000:])
    chat = oracle.apply_chat_template(long_chat[-1:], add_generation_prompt=True, return_dict=False)
    assert [(each.prompt, each.sampling.max_new_tokens) for each in router.cluster.requests] == [
        (ids[100 - room :], 100),
        (ids[16 - room :], 16),
        (chat[1 - room :], 1),
    ]


async def test_echo_and_usage_are_of_the_tokens_that_were_kept(router):
    for kept, text, count in ((3, " the lazy dog", 3), (100, TEXT, 9)):
        options = {"truncate_prompt_tokens": kept, "echo": True, "max_tokens": 0}
        reply = await router.post("/v1/completions", prompt=TEXT, **options)
        assert (reply["choices"][0]["text"], reply["usage"]["prompt_tokens"]) == (text, count)


async def test_what_the_tokenizer_adds_stays_as_in_transformers(tokenizer_folder, tmp_path):
    shutil.copy(tokenizer_folder / "config.json", tmp_path)
    backend = Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
    backend.post_processor = TemplateProcessing(
        "<|im_start|> $A <|im_end|>", special_tokens=[("<|im_start|>", 1), ("<|im_end|>", 2)]
    )
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    async with running_router(tmp_path) as router:
        for side in ("left", "right"):
            options = {"truncate_prompt_tokens": 6, "truncation_side": side}
            await router.post("/v1/completions", prompt=[TEXT, LONG], **options)
            oracle = AutoTokenizer.from_pretrained(tmp_path, truncation_side=side)
            expected = oracle([TEXT, LONG], truncation=True, max_length=6)["input_ids"]
            assert [each.prompt for each in router.cluster.requests[-2:]] == expected
            assert (expected[0][0], expected[0][-1]) == (1, 2)
        options |= {"echo": True, "max_tokens": 0}
        reply = await router.post("/v1/completions", prompt=f"<|im_start|>{TEXT}", **options)
    assert reply["choices"][0]["text"] == "<|im_start|>The quick brown"


async def test_embeddings_are_not_cut(router):
    body = {"input_embeds": [[0.0] * WIDTH] * 3, "sampling_params": {"truncate_prompt_tokens": 3}}
    await router.post("/generate", **body)
    body["sampling_params"]["truncate_prompt_tokens"] = 2
    error = error_of(await router.http.post("/generate", json=body), 400)
    assert error["param"] == "truncate_prompt_tokens" and "cannot cut" in error["message"]


@pytest.mark.parametrize(
    ("options", "text", "matched"),
    [
        ({"stop_regex": "dog|ox j"}, "The quick brown fox jumps", "dog|ox j"),
        ({"stop_regex": ["x{2}", r"n$"]}, "The quick brown", r"n$"),
        ({"stop_regex": "ox j"}, "The quick brown f", "ox j"),
        ({"stop_regex": r"(?i)\bthe\b", "min_tokens": 1}, TEXT[:-9], r"(?i)\bthe\b"),
        ({"stop_regex": r"o\w", "stop": "fox"}, "The quick brown", r"o\w"),
        ({"stop_regex": r"\d"}, TEXT, EOS),
    ],
)
async def test_a_pattern_ends_the_answer_however_tokens_arrive(
    router, oracle, options, text, matched
):
    ids = [*oracle.encode(TEXT), EOS]
    for script in ([ids], [[each] for each in ids]):
        router.cluster.script = script
        choice = await complete(router, **options)
        assert (choice["text"], choice["matched_stop"]) == (text, matched)
    call = InferenceStub(router.channel).Generate(
        generate_request("Hi", {key.replace("min_", "min_new_"): options[key] for key in options})
    )
    assert "".join([each.text async for each in call]) == text


@pytest.mark.parametrize(("n", "tokens_in_a_step"), [(1, 200), (50, 1)])
async def test_a_costly_pattern_is_searched_in_short_turns(
    router, oracle, monkeypatch, n, tokens_in_a_step
):
    turns, feed = [0], StopSearch.feed

    def counted(search, piece):
        turns[-1] += len(piece)
        return feed(search, piece)

    async def count_turns():
        while True:
            await asyncio.sleep(0)
            turns.append(0)

    monkeypatch.setattr(StopSearch, "feed", counted)
    router.cluster.script = [oracle.encode(" the") * tokens_in_a_step] * 2 + [oracle.encode("!?")]
    counting = asyncio.create_task(count_turns())
    reply = await router.post(
        "/v1/completions", prompt="Hi", n=n, max_tokens=500, stop_regex="(.?){1000}!"
    )
    counting.cancel()
    texts = [choice["text"].rstrip("?") for choice in reply["choices"]]
    assert texts == [" the" * 2 * tokens_in_a_step + "!"] * n
    assert max(turns) < 50


async def test_a_workers_word_on_bans_is_not_blamed_on_the_grammar(router):
    router.cluster.script = [InvalidRequest("No token is left.", "bad_words")]
    body = {"prompt": "Hi", "regex": "a", "bad_words": ["a"]}
    error = error_of(await router.http.post("/v1/completions", json=body), 400)
    assert (error["param"], error["message"]) == ("bad_words", "No token is left.")


async def test_chosen_tokens_are_listed_by_id_in_place_of_the_likeliest(router):
    router.cluster.script = [[42, 7]]
    options = {"logprob_token_ids": [7, 5000], "return_tokens_as_token_ids": True, "max_tokens": 2}
    expected = [{f"token_id:{n}": logprob_of(n) for n in (chosen, 7, 5000)} for chosen in (42, 7)]
    logprobs = (await complete(router, logprobs=5, **options))["logprobs"]
    assert logprobs["tokens"] == ["token_id:42", "token_id:7"]
    assert logprobs["top_logprobs"] == expected
    reply = await router.post("/v1/chat/completions", messages=MESSAGES, logprobs=True, **options)
    positions = reply["choices"][0]["logprobs"]["content"]
    assert [each["token"] for each in positions] == logprobs["tokens"]
    assert [
        [(top["token"], top["logprob"]) for top in each["top_logprobs"]] for each in positions
    ] == [list(each.items()) for each in expected]


async def test_a_chat_echoes_only_the_assistants_last_message(router, oracle):
    router.cluster.script = [[each] for each in (*oracle.encode(" keeps on"), EOS)]
    begun = [*MESSAGES, {"role": "assistant", "content": "It"}]
    for body, content in (
        ({"messages": begun, "continue_final_message": True}, "It keeps on"),
        ({"messages": MESSAGES}, " keeps on"),
    ):
        reply = await router.post("/v1/chat/completions", echo=True, **body)
        events = await router.stream("/v1/chat/completions", echo=True, **body)
        streamed = "".join(each["choices"][0]["delta"]["content"] for each in events)
        assert reply["choices"][0]["message"]["content"] == streamed == content
