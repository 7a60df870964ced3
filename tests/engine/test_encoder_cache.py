from types import SimpleNamespace

import torch

from kvrelay.engine.encoder_runner import EncoderRunner, _EncoderJob

DECODER = SimpleNamespace(
    spec=SimpleNamespace(hidden_size=1, deepstack_layers=0),
    kernels=SimpleNamespace(device=torch.device("cpu")),
)


async def test_the_cache_is_bounded_in_bytes_and_an_item_too_large_for_it_evicts_no_other():
    async def fetch(digest):
        return digest

    runner = EncoderRunner(None, DECODER, fetch, cache_bytes=8)
    runner._run = lambda packed, on_progress: memoryview(packed)
    for item in (b"aaaa", b"bbbb", b"cccc", b"nine long"):
        assert await runner._compute((b"root", item), _EncoderJob()) == item
    assert sorted(digest for _, digest in runner.cache) == [b"bbbb", b"cccc"]
