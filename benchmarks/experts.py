"""What a decode step of a mixture of experts costs on the CPU: python -m benchmarks.experts

Beside it run two dense models: one as wide as a row's chosen experts, and one as wide as them all.
"""

import argparse
import json
import statistics
import tempfile
import time
from array import array
from pathlib import Path
from typing import Any

from kvrelay.config.settings import EngineSettings
from kvrelay.core.sampling_params import SamplingParams
from kvrelay.engine.assembly import EngineConfig, load_rank
from kvrelay.engine.model_runner import ModelRunner
from kvrelay.scheduler.sequence import Kind, Sequence
from kvrelay.scheduler.step import Step

_EXPERTS, _CHOSEN, _EXPERT_SIZE = 64, 8, 1024
_PAGE_SIZE, _VOCAB, _TRIALS = 16, 2048, 21
_ROWS = (1, 4, 16)
# Two of OLMoE-1B-7B's layers. The vocabulary is small, so that the layers are what is measured.
_SHAPE = {
    "dtype": "bfloat16",
    "vocab_size": _VOCAB,
    "hidden_size": 2048,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
}
_MIXTURE = {"architectures": ["MixtralForCausalLM"], "intermediate_size": _EXPERT_SIZE}
_MIXTURE |= {"num_local_experts": _EXPERTS, "num_experts_per_tok": _CHOSEN}


def _dense(experts: int) -> dict[str, Any]:
    return {"architectures": ["LlamaForCausalLM"], "intermediate_size": experts * _EXPERT_SIZE}


def _model_runner(config: dict[str, Any], settings: EngineSettings) -> ModelRunner:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_SHAPE | config))
        return load_rank(EngineConfig(Path(folder), settings, dummy_weights=True)).model_runner


def _seconds(model_runner: ModelRunner, rows: int, trial: int) -> float:
    """Each row and trial has another token, and so other experts."""
    step = Step(_PAGE_SIZE)
    for row in range(rows):
        token = (trial * rows + row) % _VOCAB
        step.add_decode_rows(
            [Sequence(Kind.GENERATE, [token], SamplingParams(1), pages=array("i", [row]))]
        )
    started = time.thread_time()
    model_runner.execute(step)
    return time.thread_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantization", choices=["int8", "fp8"])
    settings = EngineSettings(
        backend="cpu",
        cpu_threads=1,
        max_running_requests=max(_ROWS),
        max_total_tokens=max(_ROWS) * _PAGE_SIZE,
        quantization=parser.parse_args().quantization,
    )
    models = [
        _model_runner(each, settings) for each in (_MIXTURE, _dense(_CHOSEN), _dense(_EXPERTS))
    ]
    print(f"{_CHOSEN} of {_EXPERTS} experts a row, on one thread")
    for rows in _ROWS:
        trials = [[_seconds(model, rows, trial) for model in models] for trial in range(_TRIALS)]
        mixture, chosen, every = map(statistics.median, zip(*trials, strict=True))
        distinct = _EXPERTS * (1 - (1 - _CHOSEN / _EXPERTS) ** rows)  # if routing is even
        print(
            f"{rows} rows, about {distinct:.0f} experts: {1e3 * mixture:.1f} ms, "
            f"{mixture / chosen:.2f} times a dense step as wide as {_CHOSEN} experts, "
            f"and {mixture / every:.2f} times one as wide as all"
        )


if __name__ == "__main__":
    main()
