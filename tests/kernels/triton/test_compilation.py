"""Every kernel builds for an A100 and an H100, in bfloat16 at Llama-3-8B shapes."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}  # the most that one program may use
EVERY_KERNEL = {
    "_activate",
    "_add_norm",
    "_adjust",
    "_scale_by_position",
    "_scale_columns",
    "_embed",
    "_expand",
    "_linear",
    "_look_up",
    "_norm_spans",
    "_nucleus",
    "_rotate_and_store",
    "_sample",
    "_replace_embeddings",
    "_replace_logits",
    "_shrink",
    "attend",
    "merge",
    *("_choose", "_combine", "_grouped", "_per_head", "_sort", "_store_latents", "attend_latents"),
    *("_convolve", "_scan", "_store_index_keys", "_score_tokens", "_keep_best"),
}

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("capability", SHARED_BYTES)]


@pytest.fixture(scope="module")
def reports(pytestconfig):
    """From other processes, since Triton chooses on import between interpreting and compiling."""

    def compile_for(capability):
        output = subprocess.check_output(
            [sys.executable, "-m", "tests.kernels.triton.cubins", str(capability)],
            cwd=pytestconfig.rootpath,
            env={**os.environ, "TRITON_INTERPRET": "0"},
        )
        return json.loads(output)

    with ThreadPoolExecutor() as threads:
        return dict(zip(SHARED_BYTES, threads.map(compile_for, SHARED_BYTES), strict=True))


@pytest.fixture
def kernels(reports, capability):
    return [kernel for scenario in reports[capability].values() for kernel in scenario]


def test_every_kernel_fits_in_shared_memory(kernels, capability):
    assert {kernel["name"] for kernel in kernels} == EVERY_KERNEL
    assert [kernel for kernel in kernels if kernel["shared_bytes"] > SHARED_BYTES[capability]] == []


def test_every_matrix_product_prefetches(kernels):
    """The compiler silently gives that up when it cannot prove that loads are aligned."""
    products = [
        kernel
        for kernel in kernels
        if kernel["name"]
        in (
            "attend",
            "_linear",
            "_shrink",
            "_replace_logits",
            "_grouped",
            "_per_head",
            "attend_latents",
        )
    ]
    assert [kernel for kernel in products if not kernel["prefetches"]] == []


def test_no_kernel_of_llama_spills_registers(reports, capability):
    kernels = reports[capability]["llama"] + reports[capability]["deterministic"]
    kernels += reports[capability]["quantized"]
    kernels += [each for each in reports[capability]["verify"] if each["name"] == "attend"]
    assert [kernel for kernel in kernels if kernel["spilled_bytes"]] == []


def test_steps_of_other_sizes_and_alignments_compile_nothing_new(reports, capability):
    """A compilation would stall a stream, and could change a deterministic row's bits."""
    for scenario in ("steps", "steps of deepseek", "steps of hybrids", "verify steps"):
        assert reports[capability][f"other {scenario}"] == []
