"""Decoding a hybrid model on the CPU, beside the read bandwidth and beside transformers.

The targets are 65% of the first, and 3 times the speed of the second.

python -m benchmarks.hybrid

Both sides have made-up weights in the shape of Qwen3.5-0.8B.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.quantization import held_bytes
from benchmarks.roofline.ceilings import BandwidthProbe
from benchmarks.roofline.steps import kernel_shares
from benchmarks.servers import describe_machine
from kvrelay.config.settings import EngineSettings
from kvrelay.core.sampling_params import SamplingParams
from kvrelay.engine.assembly import EngineConfig, LoadedRank, load_rank
from kvrelay.kv_cache.page_cache import PageCache
from kvrelay.process.machine import usable_cores
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Kind, Sequence
from kvrelay.scheduler.step import Step

_CONFIG: dict[str, Any] = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
_PROMPT = list(range(192))
_STEPS = 16  # in a round: one page, so that a snapshot is among them


class _Stream:
    """One sequence, with its steps from the real scheduler."""

    def __init__(self, rank: LoadedRank) -> None:
        self._rank = rank
        self._scheduler = Scheduler(rank.scheduler_config, PageCache(rank.pool.pages))
        self.sequence = Sequence(Kind.GENERATE, list(_PROMPT), SamplingParams(10_000))
        self._scheduler.submit(self.sequence)
        self._scheduler.admit()

    def advance(self) -> Step:
        step = self._scheduler.schedule()
        assert step
        samples = self._rank.model_runner.execute(step)
        self._scheduler.commit(step, samples.tokens.tolist() if samples else [])
        return step

    def bytes_moved(self) -> float:
        """The weights and the KV are read, and the state is read and written."""
        pages = len(self.sequence.pages) + 2 * self._rank.scheduler_config.groups.state_pages
        return float(held_bytes(self._rank) + pages * self._rank.pool.page_bytes)


def _transformers_stream(dtype: torch.dtype) -> Callable[[], None]:
    with torch.device("meta"):
        model: Any = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**_CONFIG))
    model = model.to(dtype).to_empty(device="cpu").eval()
    model.tie_weights()
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.fill_(0.01)
    cache, ids = transformers.DynamicCache(config=model.config), torch.tensor([_PROMPT])

    @torch.inference_mode()
    def advance() -> None:
        nonlocal ids
        ids = model(ids, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)

    return advance


def _seconds(advance: Callable[[], object], steps: int) -> float:
    started = time.perf_counter()
    for _ in range(steps):
        advance()
    return (time.perf_counter() - started) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    probe = BandwidthProbe(options.threads, options.repeats)
    settings = EngineSettings(
        backend="cpu", cpu_threads=options.threads, max_running_requests=1, context_length=4096
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_CONFIG))
        rank = load_rank(EngineConfig(Path(folder), settings, dummy_weights=True))
    stream = _Stream(rank)
    peers = {name: _transformers_stream(getattr(torch, name)) for name in ("bfloat16", "float32")}
    print(f"{describe_machine()}; {options.threads} threads")
    for name, advance in {"kvrelay": stream.advance, **peers}.items():
        print(f"{name}: the prompt of {len(_PROMPT)} tokens took {_seconds(advance, 1):.2f} s")

    ours, shares = [], []
    theirs: dict[str, list[float]] = {name: [] for name in peers}
    for _ in range(options.repeats):
        before = probe()
        ours.append(_seconds(stream.advance, _STEPS))
        shares.append(stream.bytes_moved() / ours[-1] / max(before, probe()))
        for name, advance in peers.items():
            theirs[name].append(_seconds(advance, _STEPS // 4) / ours[-1])
    print(
        f"A decode step takes {1e3 * statistics.median(ours):.1f} ms, at "
        f"{statistics.median(shares):.0%} of the read bandwidth of {probe.best / 1e9:.0f} GB/s."
    )
    for name, ratios in theirs.items():
        print(f"transformers in {name} takes {statistics.median(ratios):.2f} times as long.")
    kernels = kernel_shares(rank, [stream.advance()])
    print(", ".join(f"{name} {share:.1%}" for name, share in kernels.items() if share >= 0.002))


if __name__ == "__main__":
    main()
