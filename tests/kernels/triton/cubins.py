"""Compile whatever the back end launches, for a GPU that need not be here.

    TRITON_INTERPRET=0 python -m tests.kernels.triton.cubins 90

The back end runs on `meta` tensors, which also fail on any host sync, and each launch is turned
into a compilation. So constants, options and specialization are exactly those of a real run.
Prints, as JSON, the kernels that each scenario was the first to need.
"""

import dataclasses
import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from kvrelay.kernels.batch import ForwardBatch
from kvrelay.kernels.experts import Experts, Routes
from kvrelay.kernels.extensions import expert_kernels
from kvrelay.kernels.interface import LowRank, SamplingBatch, SavedTables
from kvrelay.kernels.triton.backend import TritonKernels
from tests.kernels.quantized_matrices import random_quantized
from tests.kernels.triton.deepseek_launches import run_deepseek, run_other_experts
from tests.kernels.triton.hybrid_launches import run_hybrids

META = torch.device("meta")
HIDDEN, FEED_FORWARD, VOCAB, LAYERS, PAGE_SIZE = 4096, 14336, 128256, 32, 16  # Llama-3-8B


@dataclasses.dataclass
class AbsentGpu:
    """As much of a driver as compiling needs."""

    capability: int

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


@dataclasses.dataclass
class Step:
    rows: int
    sequences: int
    skew: int = 0  # where index tensors begin in their buffers, which decides their alignment
    max_rows: int | None = None
    first_key: int = 0

    def vector(self, length, dtype=torch.int32):
        return torch.empty(self.skew + length, dtype=dtype, device=META)[self.skew :]

    def batch(self):
        rows, sequences = self.rows, self.sequences
        lengths = [rows, rows, rows, sequences + 1, sequences, sequences + 1, 300 * sequences]
        max_rows = self.max_rows or rows - sequences + 1
        return ForwardBatch(*map(self.vector, lengths), max_rows, first_key=self.first_key)


def attend(
    kernels,
    step,
    kv_dtype=None,
    heads=32,
    dim=128,
    window=None,
    soft_cap=None,
    rotated=None,
    **options,
):
    pool_shape = (20_000, 8, LAYERS, 2, PAGE_SIZE, dim)
    kv = torch.empty(pool_shape, dtype=kv_dtype or kernels.kv_dtype, device=META)[:, :, 5]
    qkv = torch.empty(step.rows, (heads + 16) * dim, dtype=kernels.activation_dtype, device=META)
    batch = step.batch()
    rotary = torch.empty(8192, dim if rotated is None else rotated, device=META)
    queries = kernels.rotate_and_store(qkv, rotary, kv, batch)
    return kernels.attention(queries, kv, batch, dim**-0.5, window, soft_cap, **options)


def run_model(kernels, step):
    def weight(outputs, inputs):
        return kernels.pack(torch.empty(outputs, inputs, device=META))

    gain = torch.empty(HIDDEN, device=META)
    residual = kernels.embed(weight(VOCAB, HIDDEN), step.batch().tokens)
    kernels.linear(kernels.add_norm(residual, None, gain, 1e-5), weight(48 * 128, HIDDEN))
    update = kernels.linear(attend(kernels, step), weight(HIDDEN, HIDDEN))
    x = kernels.add_norm(residual, update, gain, 1e-5)
    x = kernels.gated_activation(kernels.linear(x, weight(2 * FEED_FORWARD, HIDDEN)))
    x = kernels.linear(x, weight(HIDDEN, FEED_FORWARD))
    logits = kernels.linear(x[: step.sequences], weight(VOCAB, HIDDEN))
    floats, ints = step.vector(step.sequences, torch.float32), step.vector(step.sequences)
    seeds = step.vector(step.sequences, torch.int64)
    kernels.sample(logits, SamplingBatch(floats, ints, floats, floats, seeds, ints))
    kernels.nucleus(logits, floats, floats)

    values = torch.empty(8, 1 << 27, dtype=x.dtype, device=META)
    update = LowRank(values, step.vector(8 * 2 * 4).view(8, 2, 4), max_rank=64)
    kernels.add_low_rank(x.new_empty(len(x), 2 * FEED_FORWARD), x, update, step.vector(len(x)))
    update = update._replace(table=step.vector(8 * 4).view(8, 1, 4))
    kernels.add_low_rank_lookup(x, step.batch().tokens, VOCAB, update, step.vector(len(x)))
    tables = SavedTables(step.vector(8, torch.int64), {})
    kernels.replace_embeddings(x, step.batch().tokens, tables, step.vector(len(x)))
    kernels.replace_logits(logits, x[: step.sequences], tables, ints)


def run_other_families(kernels, step):
    def floats(*shape):
        return torch.empty(shape, device=META)

    x = torch.empty(step.rows, HIDDEN, dtype=kernels.activation_dtype, device=META)
    kernels.add_norm(x, x, floats(HIDDEN), 1e-5, True, floats(HIDDEN))
    kernels.norm_spans(x, 0, floats(24, 128), 1e-5, centered=False)
    kernels.gated_activation(x, "gelu_tanh")
    for kind in ("gelu", "relu", "relu2"):
        kernels.activation(x, kind)
    kernels.gate(x, x, "sigmoid")
    kernels.scale_columns(x, floats(HIDDEN))
    kernels.add(x, x)
    kernels.rescale(x, 0.5, soft_cap=30.0, limit=8.0)
    kernels.scale_by_position(x, floats(4096), step.batch().positions)
    decode = Step(step.sequences, step.sequences)
    attend(kernels, decode, rotated=32)
    attend(kernels, step, rotated=0, slopes=floats(32))
    attend(kernels, step, dim=64, window=128, sinks=floats(32))
    attend(kernels, decode, window=8192, is_chunked=True)
    attend(kernels, step, dim=512)
    attend(kernels, step, dim=256, window=1024, lookahead=step.batch().positions)
    no_heads = x.new_empty(20_000, 8, 2, PAGE_SIZE, 128)[:, :0]
    kernels.rotate_and_store(x, floats(8192, 128), no_heads, step.batch())
    run_other_experts(kernels, step)


def run_quantized(kernels, step, kinds):
    x = torch.empty(step.rows, HIDDEN, dtype=kernels.activation_dtype, device=META)
    for kind in kinds:
        weight = kernels.pack(random_quantized(kind, 64, HIDDEN)[0])
        kernels.linear(x, weight)
        if kind == "int8":
            kernels.embed(weight, step.batch().tokens)


def run_fp4_experts(kernels, step):
    """Each of the two products in one of the formats."""
    experts = kernels.extension(expert_kernels)
    gate_up = experts.stack(random_quantized("nvfp4", 256, HIDDEN)[0], 8)
    down = experts.stack(random_quantized("mxfp4", HIDDEN, 128)[0], 8)
    x = torch.empty(step.rows, HIDDEN, dtype=kernels.activation_dtype, device=META)
    routes = Routes(x.new_empty(step.rows, 2, dtype=torch.int32), x.new_empty(step.rows, 2).float())
    experts.mix(x, routes, Experts(gate_up, down, 0, "silu"))


def run_speculation(kernels, step):
    attend(kernels, step)
    attend(kernels, step, heads=8)
    run_deepseek(kernels, step)
    run_hybrids(kernels, step)


def run_scenarios(capability):
    """Yields the name of each scenario once it has run."""
    fast, invariant = (TritonKernels(torch.bfloat16, META, flag) for flag in (False, True))
    fast.capability = invariant.capability = capability
    mixed = Step(rows=4096, sequences=16)

    run_model(fast, mixed)
    yield "llama"
    run_model(invariant, mixed)
    yield "deterministic"
    for kernels in (fast, invariant):
        for step in [Step(1, 1), Step(64, 64, skew=1), Step(256, 256), Step(77, 3, skew=3)]:
            run_model(kernels, step)
    yield "other steps"
    for kernels in (fast, invariant):
        attend(kernels, mixed, heads=16, dim=256, window=4096, soft_cap=50.0)
    yield "head size 256"
    attend(fast, mixed, torch.float8_e4m3fn)
    attend(fast, Step(64, 64), torch.float8_e5m2)
    yield "fp8"
    run_other_families(fast, mixed)
    yield "other families"
    for kernels, step in [(fast, mixed), (fast, Step(1, 1)), (invariant, mixed)]:
        run_deepseek(kernels, step)
    yield "deepseek"
    for kernels in (fast, invariant):
        for step in [Step(2, 2), Step(64, 64, skew=1), Step(256, 256), Step(77, 3, skew=3)]:
            run_deepseek(kernels, step)
    yield "other steps of deepseek"
    run_quantized(fast, mixed, ["int8", "uint4", "fp8", "nvfp4", "mxfp4"])
    run_quantized(fast, Step(1, 1), ["uint4 shuffled"])
    run_fp4_experts(fast, Step(1, 1))
    yield "quantized"
    for step in (mixed, Step(1, 1)):
        run_hybrids(fast, step)
    yield "hybrids"
    for step in (Step(64, 64, skew=1), Step(77, 3, skew=3)):
        run_hybrids(fast, step)
    yield "other steps of hybrids"
    run_speculation(fast, Step(32, 8, max_rows=4))
    yield "verify"
    for step in (Step(2, 1), Step(64, 64, skew=1, max_rows=16)):
        run_speculation(fast, step)
    yield "other verify steps"
    for step in (Step(4096, 16, first_key=1), Step(32, 8, max_rows=4, first_key=1)):
        run_speculation(fast, step)
    attend(fast, Step(8, 8, first_key=1), window=4096)
    yield "first key"


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        dump = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(dump, text=True)))
    return {
        "name": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        "prefetches": "cp.async" in kernel.asm["ptx"],
        "spilled_bytes": int(usage["STACK"]),
    }


def main(capability):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    compiled = {}
    launch = JITFunction.run

    def compile_only(function, *args, grid, warmup, **kwargs):
        kernel = launch(function, *args, grid=grid, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    JITFunction.run = compile_only
    report, known = {}, 0
    for scenario in run_scenarios(capability):
        report[scenario] = [describe(kernel) for kernel in list(compiled.values())[known:]]
        known = len(compiled)
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
