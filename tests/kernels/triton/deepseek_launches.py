"""The launches of one DeepSeek-V3 layer, on one rank of eight, for `cubins` to compile."""

import torch

from kvrelay.config.layer_specs import Routing
from kvrelay.kernels.experts import Experts
from kvrelay.kernels.extensions import expert_kernels, latent_kernels
from kvrelay.kernels.latent import Compression

HIDDEN, HEADS, RANK, ROTATED, PLAIN, EXPERTS, INNER = 7168, 16, 512, 64, 128, 256, 2048
ROUTING = Routing(8, True, True, 2.5, groups=8, top_groups=4, group_leaders=2)


def run_deepseek(kernels, step):
    experts, latent = kernels.extension(expert_kernels), kernels.extension(latent_kernels)

    def empty(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device=kernels.device)

    def stack(count, outputs, inputs):
        return experts.stack(empty(outputs, inputs), count)

    def rows(width):
        return empty(step.rows, width, dtype=kernels.activation_dtype)

    batch, queries = step.batch(), rows(HEADS * (PLAIN + ROTATED))
    kv = empty(20_000, 1, 61, 1, 16, RANK + ROTATED, dtype=kernels.kv_dtype)[:, :, 5]
    how = Compression(empty(RANK), 1e-6, empty(8192, ROTATED), True, HEADS)
    rotated = latent.rotate_and_store(queries, rows(RANK + ROTATED), how, kv, batch)
    absorbed = latent.per_head(queries, stack(HEADS, RANK, PLAIN))
    latent.attention(absorbed, rotated, kv, batch, 0.1)

    x, held = rows(HIDDEN), EXPERTS // 8
    routes = experts.route(x, stack(1, EXPERTS, HIDDEN), empty(EXPERTS), ROUTING)
    own = Experts(stack(held, 2 * INNER, HIDDEN), stack(held, HIDDEN, INNER), held, "silu")
    experts.mix(x, routes, own, x)


def run_other_experts(kernels, step):
    """What other families' experts have and DeepSeek's lack."""
    experts = kernels.extension(expert_kernels)
    x = torch.empty(step.rows, HIDDEN, dtype=kernels.activation_dtype, device=kernels.device)

    def stack(count, outputs, inputs, has_bias=False):
        return experts.stack(x.new_empty(outputs, inputs), count, has_bias)

    gains = x.new_empty(32, dtype=torch.float32)
    routes = experts.route(x, stack(1, 32, HIDDEN, True), None, Routing(4, normalize=True), gains)
    biased = stack(32, 2 * INNER, HIDDEN, True), stack(32, HIDDEN, INNER, True)
    experts.mix(x, routes, Experts(*biased, 0, "clamped_swiglu"))
    gate_up, down = stack(32, 2 * INNER, HIDDEN), stack(32, HIDDEN, INNER)
    experts.mix(x, routes, Experts(gate_up, down, 0, "silu", scales_inputs=True))
    experts.mix(x, routes, Experts(stack(32, INNER, HIDDEN), down, 0, "relu2", is_gated=False))
