"""Logit processors: functions that the operator registers, and that requests choose by name."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from kvrelay.errors import SetupError

# (logits, prompt, output, parameters). It edits the logits in place, or returns new ones.
Processor = Callable[[Tensor, Sequence[int], Sequence[int], dict[str, Any]], Tensor | None]


def load_processors(registrations: Sequence[str]) -> dict[str, Processor]:
    processors = {}
    for registration in registrations:
        name, _, target = registration.partition("=")
        module, _, function = target.partition(":")
        if not (name and module and function):
            raise SetupError(f"Write --logit-processor {registration!r} as NAME=module:function.")
        try:
            processors[name] = getattr(importlib.import_module(module), function)
        except Exception as error:  # importing runs the operator's code
            raise SetupError(
                f"--logit-processor {name} could not be loaded ({error!r}): install its module, "
                "or add its folder to PYTHONPATH."
            ) from error
    return processors
