"""A device that refuses float64, as Apple's MPS does. Its tensors wrap ones on the CPU."""

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "modest"


class Held(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        if inner.dtype == torch.float64:
            raise TypeError("this device has no float64")
        shape = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        held = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=f"{NAME}:0", **shape)
        held.inner = inner
        return held

    def data_ptr(self):
        return self.inner.data_ptr()

    def tolist(self):
        return self.inner.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError("used outside the mode")


class Device(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        target = kwargs.get("device")
        here = target.type == NAME if target else any(isinstance(x, Held) for x in tree_leaves((args, kwargs)))
        plain, named = tree_map_only(Held, lambda held: held.inner, (args, kwargs))
        result = func(*plain, **({**named, "device": "cpu"} if target else named))
        if func._schema.is_mutable:
            return kwargs.get("out", args[0]) if func._schema.returns else None
        return tree_map_only(torch.Tensor, Held, result) if here else result


class Module(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


def install():
    """Call this in a fresh process. The device works inside the context that it returns."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, Module())
    return Device()
