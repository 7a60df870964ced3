"""A checkpoint's tensors in a transformers model."""

from typing import Any

import torch

from kvrelay.config.model_spec import DecoderSpec
from kvrelay.errors import SetupError
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.loader.reader import TensorSource
from kvrelay.models.transformers_backend.spec import class_and_config

_LOAD_ERRORS = {
    "missing_keys": "The checkpoint lacks the tensor {}: download it again.",
    "unexpected_keys": "config.json does not account for the tensor {}.",
    "mismatched_keys": "A tensor has another shape than config.json implies: {}.",
}


def load_model(source: TensorSource, spec: DecoderSpec, dtype: torch.dtype) -> Any:
    """On the host, with eager attention."""
    model_class, config = class_and_config(spec.transformers_class, spec.config)
    options = {"dtype": dtype, "attn_implementation": "eager"}
    if isinstance(source, Checkpoint):
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=source.read_all(),
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported by name
            **options,
        )
        for kind, message in _LOAD_ERRORS.items():
            if report[kind]:
                raise SetupError(message.format(f"{min(report[kind])!s:.200}"))
    else:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # every worker makes up the same values
            model = model_class._from_config(config, **options)
    return model.eval().requires_grad_(False)
