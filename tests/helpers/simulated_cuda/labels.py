"""A tensor on the simulated device is a tensor in host memory that is labelled `cuda:0`."""

import ctypes
import hashlib
import subprocess
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

_SOURCE = Path(__file__).with_suffix(".cpp")


@cache
def library():
    """Load labels.cpp, which is compiled once for each version of it and of torch."""
    version = hashlib.sha256(_SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:12]
    path = _SOURCE.parent / "__pycache__" / f"labels-{version}.so"
    path.parent.mkdir(exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            root, draft = Path(torch.__file__).parent, path.with_suffix(".draft")
            flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", _SOURCE, "-o", draft, *flags], check=True)
            draft.rename(path)
    loaded = ctypes.PyDLL(str(path))
    loaded.label_tensor.argtypes = loaded.label_storage.argtypes = ctypes.c_void_p, ctypes.c_bool
    return loaded


def label(tensors, cuda):
    for tensor in tensors:
        library().label_tensor(tensor._cdata, cuda)


def label_storage(storage, cuda):
    library().label_storage(storage._cdata, cuda)


@contextmanager
def on_host(device_tensors):
    """Label the tensors `cpu` within this block, so that the CPU's kernels take them."""
    label(device_tensors, cuda=False)
    try:
        yield
    finally:
        label(device_tensors, cuda=True)


def tensors_in(*values):
    """Return the tensors among an operation's arguments or results."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
    return found
