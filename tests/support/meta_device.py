"""The real executor and Triton back end on `meta` tensors, which have no values to wait for."""

import contextlib

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from kvrelay.distributed.sharding import Shard
from kvrelay.kernels.triton.backend import TritonKernels
from kvrelay.layers.lora import AdapterBank
from kvrelay.loader.dummy import DummyCheckpoint
from kvrelay.models.decoder import Decoder
from kvrelay.models.registry import decoder_spec
from tests.support.tiny_models import TINY_SHAPE

META = torch.device("meta")


def meta_decoder(deterministic=False, adapter_slots=0, **config):
    spec = decoder_spec({"architectures": ["LlamaForCausalLM"], **TINY_SHAPE, **config})
    kernels = TritonKernels(torch.float16, META, deterministic)
    adapters = AdapterBank(spec, Shard(), kernels, adapter_slots, max_rank=8)
    return Decoder(spec, DummyCheckpoint(torch.float16), kernels, Shard(), None, adapters)


def intercept_launches(monkeypatch):
    """Returns a list that gets the name and the tensors of each Triton launch. None is run."""
    launches = []

    def launcher(kernel, grid):
        def launch(*arguments, **options):
            tensors = _tensors(arguments, options)
            assert all(each.is_meta for each in tensors), "a stray CPU tensor in a launch"
            assert all(type(size) is int for size in grid), "a host sync for the grid"
            launches.append((kernel.fn.__name__, tensors))

        return launch

    monkeypatch.setattr(KernelInterface, "__getitem__", launcher)
    return launches


@contextlib.contextmanager
def never_waiting():
    """Fails on any operation for which a GPU's host would wait. Yields counts of the copies."""
    with _NoPythonData(), _NoWaits() as copies:
        yield copies


class _NoPythonData(TorchFunctionMode):
    """A list reaches a GPU by a blocking copy, which `meta` leaves out before it is dispatched."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        name, copies = function.__name__, False
        if name in ("tensor", "as_tensor", "asarray", "new_tensor"):
            copies = result.is_meta
        elif name in ("__getitem__", "__setitem__") and arguments[0].is_meta:
            index = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
            copies = any(isinstance(each, list) for each in index)
        assert not copies, f"a blocking copy to the device in {name}"
        return result


class _NoWaits(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.uploads = self.downloads = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        # In inference mode, composite operations such as `to` and `item` arrive whole.
        with self:
            decomposed = operation.decompose(*arguments, **options)
        if decomposed is not NotImplemented:
            return decomposed

        tensors = _tensors(arguments, options)
        on_device = [each.is_meta for each in tensors]
        if operation is torch.ops.aten.copy_.default and len(set(on_device)) == 2:
            self._note_copy(on_device[0], len(arguments) > 2 and arguments[2])
            return arguments[0]
        if operation is torch.ops.aten._to_copy.default:
            target = options.get("device") or tensors[0].device
            if target != tensors[0].device:
                self._note_copy(target == META, options.get("non_blocking"))
                return torch.zeros(tensors[0].shape, dtype=tensors[0].dtype, device=target)
        if any(on_device):
            # torch wraps a Python number in a CPU tensor of no dimensions.
            stray = [each for each in tensors if not each.is_meta and each.dim()]
            assert not stray, f"a stray CPU tensor in {operation}"
            assert not _needs_values(operation, tensors), f"a host sync in {operation}"
        return operation(*arguments, **options)

    def _note_copy(self, to_device, non_blocking):
        assert non_blocking, f"a blocking copy to the {'device' if to_device else 'host'}"
        self.uploads += to_device
        self.downloads += not to_device


def _needs_values(operation, tensors):
    if operation.overloadpacket in (torch.ops.aten.index, torch.ops.aten.index_put_):
        return any(each.dtype == torch.bool for each in tensors[1:])
    return {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operation.tags}


def _tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]
