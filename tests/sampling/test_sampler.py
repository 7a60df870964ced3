import pytest
import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from kvrelay.core.draws import Draw
from kvrelay.core.sampling_params import SamplingParams
from kvrelay.kernels.cpu.backend import CpuKernels
from kvrelay.kernels.reference.backend import ReferenceKernels
from kvrelay.sampling.sampler import sample

DRAWS = 20000
LOGITS = torch.randn(1, 40, generator=torch.Generator().manual_seed(1)) * 1.5


@pytest.fixture(params=["cpu", "reference"])
def kernels(request):
    if request.param == "cpu":
        return CpuKernels(torch.float32)
    return ReferenceKernels(torch.float32, torch.device("cpu"))


@pytest.mark.parametrize("varied", ["seed", "position"])
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1.0, 0, 1, 0), (0.5, 5, 1, 0), (1.5, 0, 0.7, 0), (1.0, 0, 1, 0.2), (2.0, 20, 0.8, 0.1)],
)
def test_frequencies_follow_transformers_filters(kernels, varied, temperature, top_k, top_p, min_p):
    filters = [TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 40)]
    filters += [TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)]
    expected = LogitsProcessorList(filters)(None, LOGITS)[0].softmax(dim=0) * DRAWS

    keys = [(n, 3) if varied == "seed" else (3, n) for n in range(DRAWS)]
    draws = [
        Draw(
            SamplingParams(
                1, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=seed
            ),
            at,
        )
        for seed, at in keys
    ]
    counts = sample(kernels, LOGITS.repeat(DRAWS, 1), draws, tuple).tokens.bincount(minlength=40)

    kept = expected > 0
    assert not counts[~kept].any()
    chi_squared = ((counts - expected)[kept] ** 2 / expected[kept]).sum()
    freedom = kept.sum() - 1
    assert chi_squared < freedom + 4 * (2 * freedom).sqrt()


def test_logprobs_are_those_of_the_unfiltered_model(kernels):
    params = SamplingParams(1, temperature=0.3, top_k=2, top_logprobs=3)
    (token,) = sample(kernels, LOGITS, [Draw(params, 0)], tuple).to_list()
    expected = LOGITS[0].log_softmax(dim=0)
    assert token.logprob == pytest.approx(expected[token.id].item(), abs=1e-5)
    assert [pair[0] for pair in token.top_logprobs] == expected.topk(3).indices.tolist()
    assert [pair[1] for pair in token.top_logprobs] == pytest.approx(
        expected.topk(3).values.tolist(), abs=1e-5
    )
