from kvrelay.client.responses import join_answers, read_part
from kvrelay.v1.inference_pb2 import GenerateResponse


def test_interleaved_answers_and_their_calls_are_put_together():
    responses = [
        {"index": 1, "reasoning_content": "I will"},
        {"index": 0, "text": "No."},
        {"index": 1, "reasoning_content": " add.", "tool_calls": [{"id": "a", "name": "add"}]},
        {"index": 1, "tool_calls": [{"arguments_json": '{"x":'}]},
        {"index": 0, "finish": {"reason": "REASON_STOP", "matched_text": "!"}},
        {
            "index": 1,
            "tool_calls": [
                {"arguments_json": "1}"},
                {"index": 1, "id": "b", "name": "now", "arguments_json": "{}"},
            ],
            "finish": {"reason": "REASON_TOOL_CALLS"},
        },
    ]
    plain, calling = join_answers(read_part(GenerateResponse(**each)) for each in responses)

    assert (plain.message, plain.matched_stop) == ({"role": "assistant", "content": "No."}, "!")
    assert calling.finish_reason == "tool_calls"
    assert calling.message == {
        "role": "assistant",
        "content": "",
        "reasoning_content": "I will add.",
        "tool_calls": [
            {"id": "a", "type": "function", "function": {"name": "add", "arguments": '{"x":1}'}},
            {"id": "b", "type": "function", "function": {"name": "now", "arguments": "{}"}},
        ],
    }
