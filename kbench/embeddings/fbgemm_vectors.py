"""Gives FBGEMM its vector kernels on the CPU. Checked on FBGEMM 1.9 with torch 2.14.

torch 2.14 holds two copies of cpuinfo's table of instruction sets, and fills in the one in libtorch.so. FBGEMM reads
the one in libc10.so, sees no AVX2, and runs a scalar kernel that is many times slower.

Loading libtorch.so with RTLD_GLOBAL also cures that, but fbgemm_gpu then calls the older FBGEMM inside torch, and
the baseline is no longer the version that was installed. So the table is copied instead.
"""

import ctypes
import functools
import platform
from pathlib import Path

import fbgemm_gpu
import torch

_TABLE = "cpuinfo_isa"
_INSTRUCTION_SET = "_ZN6fbgemm20fbgemmInstructionSetEv"  # fbgemm::fbgemmInstructionSet()
_SCALAR = 0  # fbgemm::inst_set_t::anyarch
_RTLD_DL_SYMENT = 1


class _ElfSymbol(ctypes.Structure):
    _fields_ = (("before_size", ctypes.c_byte * 16), ("size_bytes", ctypes.c_uint64))


@functools.cache
def enable_vector_kernels() -> bool:
    """Returns whether FBGEMM has them now. It chooses once per process, so after a lookup it may be too late."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return True
    in_torch = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch.so"))
    in_fbgemm = ctypes.CDLL(str(Path(fbgemm_gpu.__file__).with_name("fbgemm.so")))
    in_torch.cpuinfo_initialize()
    filled, read = (ctypes.addressof(ctypes.c_char.in_dll(library, _TABLE)) for library in (in_torch, in_fbgemm))
    ctypes.memmove(read, filled, min(_size_bytes(read), _size_bytes(filled)))
    return getattr(in_fbgemm, _INSTRUCTION_SET)() != _SCALAR


def _size_bytes(address: int) -> int:
    """The size of the variable at `address`, from its library's symbol table."""
    place, symbol = (ctypes.c_void_p * 4)(), ctypes.POINTER(_ElfSymbol)()
    ctypes.CDLL("libdl.so.2").dladdr1(ctypes.c_void_p(address), place, ctypes.byref(symbol), _RTLD_DL_SYMENT)
    return symbol.contents.size_bytes
