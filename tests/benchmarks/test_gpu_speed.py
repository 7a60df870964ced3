"""The benchmark counts the work that the engine really does."""

import asyncio
import json
from dataclasses import replace

import pytest
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.gpu_check import bounds, report
from benchmarks.gpu_check.speed import WARM_UP_STEPS, Speed, Timing, time_decode
from benchmarks.gpu_check.stage import LLAMA_3_8B, REHEARSAL
from kvrelay.config.settings import EngineSettings
from kvrelay.engine.assembly import EngineConfig, load_engine, load_rank
from kvrelay.models.registry import decoder_spec
from kvrelay.scheduler.sequence import Kind, Sequence
from kvrelay.scheduler.step import Step


def test_a_decode_step_reads_all_of_llama_but_its_embedding_and_norms():
    spec, parameters = decoder_spec(LLAMA_3_8B), 8_030_261_248
    matrices = parameters - 128256 * 4096 - 65 * 4096
    assert bounds.decode_bytes(spec, 0, 0, itemsize=2) == 2 * matrices
    assert bounds.decode_bytes(spec, 3, 10, itemsize=2) == 2 * (matrices + 3 * 4096) + 10 * 2**17


def test_prefill_flops_are_those_that_torch_counts_less_the_masked_scores(tiny_model):
    blueprint = EngineConfig(tiny_model, EngineSettings(backend="reference", max_total_tokens=64))
    rank, spec, tokens = load_rank(blueprint), blueprint.spec(), 40
    sequence, step = Sequence(Kind.PREFILL, [1] * tokens), Step(16)
    sequence.pages.extend([0, 1, 2])
    step.add_chunk(sequence, tokens)
    with FlopCounterMode(display=False) as counter:
        rank.model_runner.execute(step)
    masked = (spec.layers - 1) * 4 * spec.heads * spec.head_dim * tokens * (tokens - 1) // 2
    assert bounds.prefill_flops(spec, tokens) == counter.get_total_flops() - masked


async def test_decode_counts_the_kv_that_its_steps_read(tiny_model):
    settings = EngineSettings(backend="reference", max_total_tokens=1024, chunked_prefill_size=16)
    loop = load_engine(EngineConfig(tiny_model, settings)).loop
    read, commit = [], loop.scheduler.commit

    def note(step, tokens):
        if len(step.draws) == 3 and len(loop.scheduler.active) == 3:
            read.append(sum(step.kv_lengths))
        return commit(step, tokens)

    loop.scheduler.commit = note
    workload = replace(REHEARSAL.workload, decode_context=30, decode_steps=10)
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(loop.run())
        _, kv_tokens = await time_decode(loop, workload, rows=3)
        running.cancel()
    timed = read[WARM_UP_STEPS:]
    # One more step may have been committed before the clock was started.
    assert kv_tokens in (sum(timed) / len(timed), sum(timed[1:]) / len(timed[1:]))
    assert loop.scheduler.is_idle


@pytest.mark.parametrize(
    ("baseline", "beside"), [([8.0, 5.0], "8000.00 2.00x"), (None, "- -")], ids=["both", "alone"]
)
def test_the_table_sets_each_timing_against_its_target(baseline, beside):
    timings = [Timing("decode", 64, 4.0, 3.0, 0.75), Timing("prefill", 10, 10.0, 6.0, 0.7)]
    record = report.speed_record(Speed("made-up", 1.0, 1.0, 0, timings), baseline)
    table = report.speed_table(json.loads(json.dumps(record)))
    decode, prefill = (" ".join(line.split()) for line in table.splitlines()[2:])
    assert decode == f"decode 4000.00 16 3000.00 75.0% 75% met {beside}"
    assert "60.0% 70% MISSED" in prefill
