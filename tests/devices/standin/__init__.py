"""`install()` gives PyTorch the device "standin" of `device.cpp`, for the rest of the process."""

import ctypes
import hashlib
import os
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType

import torch
from torch.utils._python_dispatch import _disable_current_modes

NAME, COUNT = "standin", 2
SOURCE = Path(__file__).with_name("device.cpp")


def build():
    """The compiled library. It is kept in the environment, for each source and PyTorch."""
    key = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    library, home = Path(sys.prefix, f"{NAME}-{key}.so"), Path(torch.__file__).parent
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")
        abi = f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"
        compiling = ["c++", "-std=c++20", "-w", "-shared", "-fPIC", abi, f"-I{home}/include"]
        linking = [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run([*compiling, SOURCE, "-o", partial, *linking], check=True)
        partial.replace(library)
    return library


@cache
def install():
    from tests.devices.standin import kernels

    path = str(build())
    torch.ops.load_library(path)
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, _device_module(ctypes.CDLL(path)))
    kernels.register()


def _device_module(native):
    """The part of `torch.cuda` that PyTorch and the tests use. Like MPS, it lists no generators."""
    module = ModuleType(f"torch.{NAME}")
    for name in ("current_device", "wait_count", "memory_allocated", "max_memory_allocated"):
        getattr(native, name).restype = ctypes.c_int64
        setattr(module, name, getattr(native, name))

    def index_of(device):
        index = device if isinstance(device, int) else torch.device(device).index
        return native.current_device() if index is None else index

    def generator(device=NAME):
        with _disable_current_modes():
            return torch.ops.standin.default_generator(index_of(device))

    @contextmanager
    def device(chosen):
        before = native.current_device()
        native.set_device(index_of(chosen))
        try:
            yield
        finally:
            native.set_device(before)

    def get_rng_state(device=NAME):
        return generator(device).get_state()

    def set_rng_state(new_state, device=NAME):
        generator(device).set_state(new_state)

    def manual_seed(seed):
        generator().manual_seed(seed)

    def manual_seed_all(seed):
        for index in range(COUNT):
            generator(index).manual_seed(seed)

    vars(module).update(
        {f.__name__: f for f in (get_rng_state, set_rng_state, manual_seed, manual_seed_all)},
        device=device,
        get_rng_state_all=lambda: list(map(get_rng_state, range(COUNT))),
        device_count=lambda: COUNT,
        is_available=lambda: True,
        is_initialized=lambda: True,
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        reset_peak_memory_stats=native.reset_peak_memory_stats,
        generator=generator,
    )
    return module
