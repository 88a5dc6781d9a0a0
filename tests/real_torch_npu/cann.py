"""Builds stand-ins for CANN's libraries, from the names that torch-npu's own files ask for."""

import ctypes
import mmap
import re
from pathlib import Path
from typing import NamedTuple

from tests.support.processes import succeed

SOC_NAMES = {"310p": "Ascend310P3", "a2": "Ascend910B3", "a3": "Ascend910_9391"}
RUNTIME = Path(__file__).with_name("runtime.c")
SOURCES = (Path(__file__), RUNTIME)

# torch-npu links to these, or opens them by name. All find their symbols in libascendcl.
_OTHER_LIBRARIES = (
    *("acl_op_compiler", "acl_tdt_channel", "atb", "ge_runner", "graph", "hccl"),
    *("ascend_hal", "msprofiler", "nnopbase", "opapi"),
)
_LINKED = re.compile(r"acl|rt[A-Z]|Msprof|Hccl|_ZN3atb")
# Looked up with dlsym, so they appear only as text.
_LOOKED_UP = re.compile(rb"\0(acl(?:nn|rt|mdlRI|prof)[A-Z]\w+|acl(?:Create|Destroy)\w+)(?=\0)")
# torch-npu does without these where CANN lacks them, and success would have to fill something in.
_LEFT_OUT = re.compile(
    r"aclrt(GetDeviceInfo|\w+ResLimit|\w+InCurrentThread|MallocHostWithCfg|MemcpyBatch\w*"
    r"|HostRegister\w*|MemcpyAsyncWithCondition|PointerGetAttributes|GetLogicDevIdByUserDevId"
    r"|DeviceGetUuid|GetPrimaryCtxState)|aclprofGetSupportedFeatures\w*"
)


class Counts(NamedTuple):
    launches: int  # of kernels, outside graphs and their updates
    replays: int
    replayed: int  # the kernels in those graphs
    updates: int
    waits: int  # for a stream, an event or the card
    uploads: int
    uploaded_bytes: int
    downloads: int
    downloaded_bytes: int
    card_copies: int


def build(package, home):
    libraries = [*package.glob("lib/*.so"), *package.glob("_C*.so")]
    wanted = _linked(libraries) | _looked_up(libraries)
    (folder := home / "lib64").mkdir()
    for name in ("compiler", "opp", "runtime"):  # torch-npu checks that they exist
        (home / name).mkdir()
    (stubs := home / "stubs.c").write_text(
        '#include "runtime.c"\n' + "".join(_stub(name) for name in sorted(wanted - _written()))
    )
    _compile(folder, "ascendcl", stubs, f"-I{RUNTIME.parent}")
    for name in _OTHER_LIBRARIES:
        _compile(folder, name, "/dev/null", f"-L{folder}", "-Wl,--no-as-needed", "-lascendcl")


def take_notes():
    """(name, bytes) for what has reached this process's runtime since the last call."""
    take = ctypes.CDLL("libascendcl.so").stand_in_take_notes
    take.restype = ctypes.c_char_p
    return [(name, int(size)) for name, size in map(str.split, take().decode().splitlines())]


def take_counts():
    """What has reached this process's runtime since the last call."""
    counts = (ctypes.c_size_t * len(Counts._fields))()
    ctypes.CDLL("libascendcl.so").stand_in_take_counts(counts)
    return Counts(*counts)


def switch_on(name):
    """For this process: `skips_card_copies` or `downloads_zeros`."""
    ctypes.c_int.in_dll(ctypes.CDLL("libascendcl.so"), f"stand_in_{name}").value = 1


def _linked(libraries):
    def symbols(which):
        lines = succeed("nm", "--dynamic", which, *libraries).splitlines()
        return {line.split()[-1] for line in lines if " " in line}

    return set(filter(_LINKED.match, symbols("--undefined-only") - symbols("--defined-only")))


def _looked_up(libraries):
    names = set()
    for library in libraries:
        with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            names |= {name.decode() for name in _LOOKED_UP.findall(data)}
    kernels = {name.removesuffix("GetWorkspaceSize") for name in names if name.startswith("aclnn")}
    names |= kernels | {f"{name}GetWorkspaceSize" for name in kernels}
    return {name for name in names if not _LEFT_OUT.fullmatch(name)}


def _written():
    return set(re.findall(r"^(?!static)\w[\w *]*?\b(\w+)\(", RUNTIME.read_text(), re.MULTILINE))


def _stub(name):
    if name.startswith("aclnn") and not name.endswith("GetWorkspaceSize"):
        return f'long {name}() {{ return stand_in_launch("{name}", 0); }}\n'
    if name.startswith("_ZN3atb15CreateOperation"):
        return f"long {name}(void *settings, void **made) {{ *made = &operation; return 0; }}\n"
    if name.startswith(("aclCreate", "aclprofCreate")) or name == "aclopCreateAttr":
        return f"void *{name}() {{ return &object; }}\n"
    return f"long {name}() {{ return 0; }}\n"


def _compile(folder, name, source, *options):
    library = f"lib{name}.so"
    flags = "-shared", "-fPIC", f"-Wl,-soname,{library}", "-Wl,-rpath,$ORIGIN"
    succeed("gcc", *flags, "-o", folder / library, "-xc", source, *options)
