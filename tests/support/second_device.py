"""A simulated accelerator over CPU tensors, which refuses mixed devices and counts transfers.

`install` registers a backend for good, so call it in a process of its own. Autocast is not simulated.
"""

import copy
from collections import Counter

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

NAME = "simulated"
TRANSFERS = Counter()
aten = torch.ops.aten
INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}
READING = {aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default}


class OnDevice(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {
            "strides": values.stride(),
            "storage_offset": values.storage_offset(),
            "dtype": values.dtype,
        }
        tensor = Tensor._make_wrapper_subclass(cls, values.shape, **layout, device=torch.device(NAME, 0))
        tensor.values_on_cpu = values
        return tensor

    def __repr__(self):
        return f"OnDevice({self.values_on_cpu})"

    def __deepcopy__(self, memo):
        tensor = OnDevice(copy.deepcopy(self.values_on_cpu, memo))
        return nn.Parameter(tensor, self.requires_grad) if isinstance(self, nn.Parameter) else tensor

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError(f"can't convert a {NAME} tensor to numpy")
        return self.cpu().numpy(force=True)

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        self.values_on_cpu = other.values_on_cpu

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        return _run(function, arguments, options or {})


def _is_ours(device):
    return device is not None and torch.device(device).type == NAME


def _run(function, arguments, options):
    tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Tensor)]
    ours = [tensor for tensor in tensors if isinstance(tensor, OnDevice)]
    on_cpu = [tensor for tensor in tensors if not isinstance(tensor, OnDevice) and tensor.dim()]
    target = options.get("device")
    if not ours and not _is_ours(target):
        return function(*arguments, **options)
    if function is aten.copy_.default and len(ours) == 1:
        TRANSFERS["uploads" if isinstance(arguments[0], OnDevice) else "reads"] += 1
    elif function is aten._to_copy.default and target is not None and _is_ours(target) != bool(ours):
        TRANSFERS["reads" if ours else "uploads"] += 1
    elif ours and on_cpu:  # As on CUDA, only a scalar or an index may come from the CPU.
        indices = arguments[1] if function in INDEXING and isinstance(arguments[0], OnDevice) else ()
        if not all(any(tensor is index for index in indices) for tensor in on_cpu):
            raise RuntimeError(f"{function} was given tensors on two devices")
        TRANSFERS["uploads"] += len(on_cpu)
    TRANSFERS["reads"] += function in READING
    plain = tree_map_only(OnDevice, lambda tensor: tensor.values_on_cpu, (arguments, options))
    result = function(*plain[0], **plain[1] | ({"device": torch.device("cpu")} if target else {}))
    if target is not None and not _is_ours(target):
        return result
    given = {id(tensor): tensor for tensor in tensors} | {id(t.values_on_cpu): t for t in ours}
    return tree_map_only(Tensor, lambda t: given[id(t)] if id(t) in given else OnDevice(t), result)


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        return _run(function, arguments, options or {})


class _Literals(TorchFunctionMode):
    """PyTorch builds tensors from Python's numbers and lists below the reach of a dispatch mode."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function in (torch.tensor, torch.as_tensor) and _is_ours(options.get("device")):
            if not isinstance(arguments[0], Tensor):
                return function(*arguments, **options | {"device": None}).to(options["device"])
        elif arguments and isinstance(first := arguments[0], OnDevice):
            if function is Tensor.new_tensor:
                return torch.tensor(*arguments[1:], **{"dtype": first.dtype} | options).to(first.device)
            if function in (Tensor.__getitem__, Tensor.__setitem__):
                index = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
                values = [
                    torch.as_tensor(value).to(first) if not isinstance(value, Tensor) else value
                    for value in arguments[2:]
                ]
                return function(first, tuple(map(_as_index, index)), *values)
            if function is nn.functional.scaled_dot_product_attention:
                return _attention(*arguments, **options)
        return function(*arguments, **options)


def _as_index(index):
    if isinstance(index, list | range) or getattr(index, "__array_interface__", {}).get("shape"):
        return torch.as_tensor(index, dtype=None if len(index) else torch.long)
    return index


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    return aten._scaled_dot_product_attention_math(query, key, value, attn_mask, 0.0, is_causal, **options)[0]


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float32, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        pass


def install():
    """From now on, `auto` is the simulated device. Returns what must be kept alive."""
    from saltus.engine import Engine, head
    from saltus.engine.models import loading

    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    autocast = torch.library.Library("_", "IMPL")
    autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.autograd.set_multithreading_enabled(False)
    loading.choose_device = lambda name: torch.device(NAME, 0)
    head.CHUNK_LOGITS[NAME] = head.CHUNK_LOGITS["cpu"]

    adam, save_weights = torch.optim.AdamW, Engine.save_weights
    torch.optim.AdamW = lambda *given, **options: adam(*given, **options | {"fused": False, "foreach": False})

    def on_cpu(tensors):
        return tree_map(lambda tensor: tensor.detach().cpu(), dict(tensors))

    # safetensors reads a tensor's storage, which a wrapper lacks.
    def save_from_cpu(engine, folder, **options):
        weights = engine.model.state_dict()
        if engine.model.config.tie_word_embeddings:
            weights = {name: weight for name, weight in weights.items() if "lm_head" not in name}
        save_weights(engine, folder, state_dict=on_cpu(weights), **options)

    import safetensors.torch

    flatten = safetensors.torch._flatten_as_ptr
    safetensors.torch._flatten_as_ptr = lambda tensors, *rest: flatten(on_cpu(tensors), *rest)
    Engine.save_weights = save_from_cpu
    return autocast, _Factories().__enter__(), _Literals().__enter__()
