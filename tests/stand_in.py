"""A stand-in for a GPU. It computes on the CPU, and fails wherever a real one would.

Importing this registers a torch backend for the whole process, so only `device_checks.py` does.
"""

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

backend_registration._setup_privateuseone_for_python_backend("stand_in")
DEVICE = torch.device("stand_in", 0)
aten = torch.ops.aten

generator = torch.Generator().manual_seed(7)
torch.stand_in.manual_seed = torch.stand_in.manual_seed_all = generator.manual_seed
torch.stand_in.get_rng_state = lambda device=None: generator.get_state()
torch.stand_in.set_rng_state = lambda state, device=None: generator.set_state(state)
torch.stand_in.get_amp_supported_dtype = lambda: [torch.bfloat16]

TAKE_CPU_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class DeviceTensor(torch.Tensor):
    """It has no storage of its own: `on_cpu` holds its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, on_cpu):
        layout = {"strides": on_cpu.stride(), "storage_offset": on_cpu.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, on_cpu.shape, dtype=on_cpu.dtype, device=DEVICE, **layout
        )
        tensor.on_cpu = on_cpu
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return compute(op, *args, **kwargs or {})

    def numpy(self, force=False):
        if not force:
            raise TypeError("NumPy cannot read a device's memory.")
        return self.on_cpu.numpy(force=True)

    def tolist(self):
        return self.on_cpu.tolist()

    def __deepcopy__(self, memo):
        copy = DeviceTensor(self.on_cpu.detach().clone()).requires_grad_(self.requires_grad)
        copy.__dict__ |= self.__dict__ | {"on_cpu": copy.on_cpu}
        return copy

    def as_subclass(self, cls):
        return self  # a wrapper cannot change its class

    def __repr__(self):
        return f"{self.on_cpu} on {DEVICE}"


def is_on_device(value):
    return isinstance(value, DeviceTensor)


def check_one_device(op, args, kwargs):
    """But for a copy, indices and scalars that are only read, tensors must share a device."""
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{op} got a generator of the CPU.")
    if op.overloadpacket is aten.copy_:
        return
    if op.overloadpacket in TAKE_CPU_INDICES:
        args = (args[0], [*filter(is_on_device, args[1])], *args[2:])
    tensors = list(filter(torch.is_tensor, tree_leaves([args, kwargs])))
    target = args[0] if op._schema.is_mutable else None
    places = {is_on_device(x) for x in tensors if is_on_device(x) or x.ndim or x is target}
    if len(places) > 1:
        raise RuntimeError(f"{op} got tensors on two devices.")


def compute(op, *args, **kwargs):
    check_one_device(op, args, kwargs)
    leaves_device = kwargs.get("device") is not None and kwargs["device"].type != DEVICE.type
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    originals = {
        id(x.on_cpu if is_on_device(x) else x): x
        for x in tree_leaves([args, kwargs])
        if torch.is_tensor(x) and op._schema.is_mutable
    }
    args, kwargs = tree_map_only(DeviceTensor, lambda x: x.on_cpu, (args, kwargs))

    if torch.Tag.nondeterministic_seeded in op.tags:
        cpu_state = torch.get_rng_state()
        torch.set_rng_state(generator.get_state())
        results = op(*args, **kwargs)
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(cpu_state)
    else:
        results = op(*args, **kwargs)
    if leaves_device:
        return results
    return tree_map_only(
        torch.Tensor, lambda x: originals[id(x)] if id(x) in originals else DeviceTensor(x), results
    )


def copy_from(source, target, non_blocking=False):
    return compute(aten.copy_.default, target, source)


def computing(op):
    return lambda *args, **kwargs: compute(op, *args, **kwargs)


libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
libraries[0].fallback(compute, "PrivateUse1")
libraries[1].impl("_copy_from", copy_from, "PrivateUse1")
# torch builds these from an empty tensor that it resizes, which a wrapper cannot be.
for op in (aten.arange.default, aten.arange.start, aten.arange.start_step, aten.eye.default):
    libraries[1].impl(op, computing(op), "PrivateUse1")
