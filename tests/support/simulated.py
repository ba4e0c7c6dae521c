"""An accelerator in Python. It computes on the CPU, raises when devices mix, and notes each wait for the host.

It is a check of where tensors are, and says nothing of CUDA. A process keeps it for good, so use a fresh one.
Its tensors view the host's memory under another device's name, so views, strides and gloo work as they are.
"""

import inspect
import traceback
from contextlib import nullcontext
from functools import partial
from itertools import islice

import torch
import torch.distributed as dist
from torch._C import DispatchKey
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "sim"
waits = []  # for each, the innermost lines that led to it
_libraries = []
# On a GPU the host needs these results, or the sizes of them.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim", "bincount"}
_WAITING |= {"fake_quantize_per_channel_affine_cachemask"}  # it checks the range of its zero points
_TAKING_HOST_INDICES = {"index", "index_put_", "_index_put_impl_"}
_COLLECTIVES = ("broadcast", "all_reduce", "all_gather", "all_gather_into_tensor", "all_gather_single", "reduce")
_COLLECTIVES += ("reduce_scatter_tensor", "reduce_scatter_single", "all_to_all_single")
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")


class _Module(_DummyBackendModule):
    def manual_seed(self, seed):
        """It draws from the host's generator."""

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def device(self, device):
        return nullcontext()

    def synchronize(self, device=None):
        _note_wait()


def _note_wait():
    places = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(inspect.currentframe()))
    innermost = islice((place for place in places if place[0] != __file__), 3)
    waits.append(" < ".join(f"{file.rpartition('/')[2]}:{line}" for file, line in innermost))


def _mapped(function, value):
    """Every operation passes through here, where torch's own `tree_map` would cost more than the operation."""
    if type(value) in (list, tuple):
        return type(value)([_mapped(function, item) for item in value])
    if type(value) is dict:
        return {key: _mapped(function, item) for key, item in value.items()}
    return function(value)


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _viewing(tensor, storage, like):
    with torch._C._AutoDispatchBelowADInplaceOrView():
        place = storage, like.storage_offset(), like.shape, like.stride()
        torch.ops.aten.set_.source_Storage_storage_offset._op_dk(DispatchKey.CPU, tensor, *place)
    return tensor


def _on_device(host, tensor=None):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(NAME, 0), memory.nbytes())
    storage.host = memory  # which so lives as long as the storage
    return _viewing(torch._C._acc.create_empty_tensor([0], host.dtype) if tensor is None else tensor, storage, host)


def _on_host(value):
    if isinstance(value, torch.device) and value.type == NAME:
        return torch.device("cpu")
    if not _is_ours(value):
        return value
    return _viewing(torch.empty(0, dtype=value.dtype), value.untyped_storage().host, value)


def _compute(operation, *args, **kwargs):
    name, given = operation._schema.name.removeprefix("aten::"), []
    _mapped(given.append, (args, kwargs))
    strays = [t for t in given if isinstance(t, torch.Tensor) and t.is_cpu and t.ndim]
    if strays and not (name in _TAKING_HOST_INDICES and _is_ours(args[0])):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {NAME} and cpu")
    masks = name in _TAKING_HOST_INDICES and any(t is not None and t.dtype == torch.bool for t in args[1])
    if name in _WAITING or masks:
        _note_wait()
    hosts = {id(value): _on_host(value) for value in given}
    args, kwargs = _mapped(lambda value: hosts[id(value)], (args, kwargs))
    results = operation(*args, **kwargs)
    inputs = {id(hosts[id(value)]): value for value in given if isinstance(value, torch.Tensor)}

    def back(result):
        if not isinstance(result, torch.Tensor):
            return result
        if (own := inputs.get(id(result))) is None:
            return _on_device(result)
        return own if (own.shape, own.stride()) == (result.shape, result.stride()) else _on_device(result, own)

    return _mapped(back, results)


def _copy(source, target, non_blocking=False):
    if target.is_cpu:
        _note_wait()
    _on_host(target).copy_(_on_host(source))
    return target


def _convolve(*args):
    return _compute(torch.ops.aten.convolution.default, *args)


def _convolve_backward(gradient, images, weight, *rest):
    return _compute(torch.ops.aten.convolution_backward.default, gradient, images, weight, [len(weight)], *rest)


def install():
    """Makes the trainer choose it, in this process."""
    from trainer.distributed import world

    _setup_privateuseone_for_python_backend(NAME, _Module())
    torch.autograd.set_multithreading_enabled(False)
    aten, rest = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([aten, rest])
    rest.fallback(_compute, "PrivateUse1")
    own = {"_copy_from": _copy, "convolution_overrideable": _convolve, "record_stream": lambda *_: None}
    own["convolution_backward_overrideable"] = _convolve_backward
    for name in _VIEWS:
        own[name] = partial(getattr(torch.ops.aten, name).default._op_dk, DispatchKey.CPU)
    for name, kernel in own.items():
        aten.impl(name, kernel, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # or Module.to would replace the parameters
        aten.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)
    device = torch.device(NAME, 0)
    world.choose_device = lambda *_: device
    for name in _COLLECTIVES:
        if hasattr(dist, name):
            setattr(dist, name, partial(_through_gloo, getattr(dist, name)))
    return device


def _through_gloo(collective, *args, **kwargs):
    return collective(*_mapped(_on_host, args), **_mapped(_on_host, kwargs))


def install_for_deepspeed(device):
    """Its CPU accelerator, under the other name."""
    from trainer.backend.zero.setup import load_deepspeed

    load_deepspeed(torch.device("cpu"))
    from deepspeed import get_accelerator

    vars(get_accelerator()).update(
        device_name=lambda index=None: NAME if index is None else str(device),
        current_device_name=lambda: str(device),
        on_accelerator=_is_ours,
        synchronize=lambda index=None: _note_wait(),
    )
