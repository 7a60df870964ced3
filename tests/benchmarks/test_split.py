import pytest

from benchmarks.split import check_was_split
from kvrelay.errors import SetupError


def test_prompts_that_decode_computed_do_not_pass_for_a_split(server):
    server.metrics = "kvrelay_transferred_tokens_total 2046.0\n"
    check_was_split(server.url, 2, 1024)
    with pytest.raises(SetupError, match="pulled 2046 tokens of 3069"):
        check_was_split(server.url, 3, 1024)
