"""What a LoRA adapter costs a step on the CPU: python -m benchmarks.adapters"""

import statistics
import tempfile
import time
from array import array
from pathlib import Path

from kvrelay.config.hub import model_folder
from kvrelay.config.settings import DEFAULT_MODEL, EngineSettings
from kvrelay.core.sampling_params import SamplingParams
from kvrelay.engine.assembly import EngineConfig, load_rank
from kvrelay.layers.lora import pack_adapter
from kvrelay.layers.lora_checkpoint import read_adapter
from kvrelay.scheduler.sequence import Kind, Sequence
from kvrelay.scheduler.step import Step
from tests.support.tiny_models import save_tiny_adapter

_RANK, _PAGE_SIZE, _PROMPT, _TRIALS = 16, 16, 256, 15
_STEPS = {"decode, 1 row": 1, "decode, 16 rows": 16, f"prompt, {_PROMPT} rows": 0}


def step_of(decode_rows: int, adapter: str) -> Step:
    step, pages = Step(_PAGE_SIZE), array("i", range(_PROMPT // _PAGE_SIZE))
    if not decode_rows:
        step.add_chunk(Sequence(Kind.PREFILL, [1] * _PROMPT, adapter=adapter, pages=pages), _PROMPT)
    for _ in range(decode_rows):
        sequence = Sequence(
            Kind.GENERATE, [1] * _PROMPT, SamplingParams(1), adapter=adapter, pages=pages
        )
        sequence.num_scheduled = _PROMPT - 1
        step.add_decode_rows([sequence])
    return step


def main() -> None:
    model = model_folder(DEFAULT_MODEL)
    settings = EngineSettings(backend="cpu", cpu_threads=1, max_total_tokens=_PROMPT)
    rank = load_rank(EngineConfig(model, settings))
    model_runner = rank.model_runner
    decoder, dtype = model_runner.decoder, model_runner.decoder.kernels.activation_dtype
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_adapter(Path(folder), model, r=_RANK)
        adapter = read_adapter(Path(folder), decoder.spec, rank.weights.source, _RANK, dtype)
    packed = pack_adapter(adapter, decoder.spec, decoder.shard, decoder.kernels)
    started = time.thread_time()
    decoder.adapters.install(0, adapter.id, packed)
    print(f"a load holds up the steps for {1e3 * (time.thread_time() - started):.0f} ms")

    def seconds(step: Step) -> float:
        started = time.thread_time()
        model_runner.execute(step)
        return time.thread_time() - started

    for name, rows in _STEPS.items():
        steps = step_of(rows, ""), step_of(rows, adapter.id)
        trials = [[seconds(step) for step in steps] for _ in range(_TRIALS)]
        base, adapted = map(statistics.median, zip(*trials, strict=True))
        print(f"{name}: {1e3 * base:.1f} ms, and {adapted / base:.2f} times that with an adapter")


if __name__ == "__main__":
    main()
