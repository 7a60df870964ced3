"""The start-up self-check on a model of any size, with stand-ins for its weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.settings import EngineSettings
from kvrelay.kernels.reference.backend import ReferenceKernels
from kvrelay.models.transformers_backend.decoder import check_transformers_flags
from kvrelay.models.transformers_backend.rope import RopeSelector
from kvrelay.models.transformers_backend.self_check import switch_to_paged_attention
from kvrelay.models.transformers_backend.spec import class_and_config, explaining_failures

_CPU = torch.device("cpu")


def dry_run(spec: DecoderSpec) -> tuple[DecoderSpec, int]:
    """The spec with its real KV heads, and the number of parameters."""
    check_transformers_flags(spec, EngineSettings())
    with explaining_failures(spec.transformers_class):
        model_class, config = class_and_config(spec.transformers_class, spec.config)
        options = {"attn_implementation": "eager", "experts_implementation": "eager"}
        with torch.device("meta"):
            model = model_class._from_config(config, dtype=torch.float32, **options)
        parameters = sum(each.numel() for each in model.parameters())
        _fill_with_stand_ins(model.eval())
        RopeSelector(model, spec.long_rope_threshold, _CPU)
        with _CheapLinear():
            shapes, _ = switch_to_paged_attention(
                model, spec, ReferenceKernels(torch.float32, _CPU)
            )
        return replace(spec, kv_heads=shapes[0].kv_heads, head_dim=shapes[0].dim), parameters


def _fill_with_stand_ins(model: Any) -> None:
    """A matrix takes the memory of one row and one column, since its rows overlap."""
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        for name, blank in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.zeros_like(blank, device=_CPU))
    model.initialize_weights()  # computes buffers, such as rope's frequencies
    for module in model.modules():
        for name, blank in list(module.named_parameters(recurse=False)):
            values = torch.randn(sum(blank.shape) + 1, generator=generator)
            stand_in = values.as_strided(blank.shape, [1] * blank.dim())
            setattr(module, name, nn.Parameter(stand_in, requires_grad=False))


class _CheapLinear(TorchFunctionMode):
    """Like a real linear layer, it treats each row on its own, which is all the check relies on."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is not F.linear:
            return function(*args, **kwargs or {})
        x, weight = args[:2]
        columns: Tensor = torch.arange(len(weight)) % x.shape[-1]
        return x[..., columns] * weight[:, 0] / 4  # small, so that roundings do not grow
