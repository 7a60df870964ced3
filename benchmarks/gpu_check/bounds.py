"""What a step must read and compute, and how fast this device can do either."""

import time
from collections.abc import Callable

import torch

from kvrelay.config.model_spec import DecoderSpec
from kvrelay.kernels.devices import fence

_TRIALS = 5
_CALLS_PER_TRIAL = 10


def decode_bytes(spec: DecoderSpec, rows: int, kv_tokens: float, itemsize: int) -> float:
    """Every matrix once, `rows` rows of the embedding, and the KV of `kv_tokens` tokens."""
    weights = spec.layers * _layer_weights(spec) + (spec.vocab_size + rows) * spec.hidden_size
    kv = kv_tokens * spec.layers * 2 * spec.kv_heads * spec.head_dim
    return (weights + kv) * itemsize


def prefill_flops(spec: DecoderSpec, tokens: int) -> int:
    """Prefill ends at the last layer's KV, and its attention skips what the causal mask hides."""
    attention = 4 * spec.heads * spec.head_dim * (tokens * (tokens + 1) // 2)
    whole_layer = 2 * tokens * _layer_weights(spec) + attention
    return (spec.layers - 1) * whole_layer + 2 * tokens * _qkv_weights(spec)


def memory_bandwidth(size: int, device: torch.device) -> float:
    """Bytes a second: the better of reading `size` bytes and of copying them."""
    source = torch.rand(size // 4, device=device)
    target = torch.empty_like(source)
    reading = size / _best_seconds(source.sum, device)
    return max(reading, 2 * size / _best_seconds(lambda: target.copy_(source), device))


def matmul_peak(size: int, dtype: torch.dtype, device: torch.device) -> float:
    """FLOPs a second, on random numbers: zeros draw less power, and would run faster."""
    x, matrix = torch.randn(2, size, size, dtype=dtype, device=device)
    return 2 * size**3 / _best_seconds(lambda: x @ matrix.T, device)


def _best_seconds(call: Callable[[], object], device: torch.device) -> float:
    trials = []
    for _ in range(_TRIALS):
        fence(device)()
        started = time.perf_counter()
        for _ in range(_CALLS_PER_TRIAL):
            call()
        fence(device)()
        trials.append((time.perf_counter() - started) / _CALLS_PER_TRIAL)
    return min(trials)


def _qkv_weights(spec: DecoderSpec) -> int:
    return spec.hidden_size * (spec.heads + 2 * spec.kv_heads) * spec.head_dim


def _layer_weights(spec: DecoderSpec) -> int:
    return _qkv_weights(spec) + spec.hidden_size * (spec.heads * spec.head_dim + 3 * spec.mlp_size)
