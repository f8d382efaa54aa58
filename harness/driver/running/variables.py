"""The environment variables that workers get: an allow-list, so no token and no leftover TORCH*
setting.
"""

import os
import re
from pathlib import Path

ALLOWED = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|LC_\w+|TZ|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|HF_HOME|HF_HUB_(CACHE|OFFLINE)"
    r"|HF_HUB_(DISABLE_XET|\w+_TIMEOUT)|XDG_CACHE_HOME|SDKROOT|OPENBLAS_(CORETYPE|L2_SIZE)"
    r"|(HIP|ROCR)_VISIBLE_DEVICES|HSA_OVERRIDE_GFX_VERSION|ROCM_PATH|ZE_AFFINITY_MASK"
)
# Needed to find compilers and libraries. They can change an answer, so they are part of a result's
# key.
TOOLCHAIN = (
    "CXX",
    "CC",
    "CUDA_HOME",
    "CUDA_PATH",
    "LD_LIBRARY_PATH",
    "LIBRARY_PATH",
    "CPATH",
    "CPLUS_INCLUDE_PATH",
)
# Where Triton finds CUDA's tools and libraries. NVIDIA's images set them.
TRITONS_TOOLS = re.compile(
    r"TRITON_(PTXAS\w*|CUOBJDUMP|NVDISASM|CUDACRT|CUDART|CUPTI\w*|LIBCUDA|LIBDEVICE)_PATH"
)
IGNORED = re.compile(r"(PY)?TORCH\w*|ATEN_\w+|TRITON_\w+|(ONEDNN|DNNL)_\w+|NVIDIA_TF32_OVERRIDE")


def toolchain_variables() -> dict[str, str]:
    names = [*TOOLCHAIN, *sorted(filter(TRITONS_TOOLS.fullmatch, os.environ))]
    return {name: os.environ[name] for name in names if os.environ.get(name)}


def tool_variables(given: dict[str, str]) -> dict[str, str]:
    """Returns the variables without which nothing may compile."""
    return {
        name: value
        for name, value in given.items()
        if name in TOOLCHAIN or name.startswith("TRITON_")
    }


def passed_on_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if ALLOWED.fullmatch(name)}


def is_passed_on(name: str) -> bool:
    return bool(ALLOWED.fullmatch(name) or TRITONS_TOOLS.fullmatch(name)) or name in TOOLCHAIN


def ignored_variables() -> list[str]:
    return sorted(name for name in os.environ if IGNORED.fullmatch(name) and not is_passed_on(name))


def worker_variables(
    python: Path, kernels: Path, toolchain: Path, own: dict[str, str], gpu: bool
) -> dict[str, str]:
    return {
        **passed_on_variables(),
        **toolchain_variables(),
        # As if its environment were activated.
        "PATH": os.pathsep.join([str(python.parent), *os.get_exec_path()]),
        "PYTHONHASHSEED": "0",
        "PYTHONUTF8": "1",
        # Far fewer page faults, for tensors and for g++.
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
        "OPENBLAS_NUM_THREADS": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(kernels),
        "TMPDIR": str(toolchain),  # Precompiled headers go here, whatever the cache folder is.
        "REPROMATRIX_TOOLCHAIN": str(toolchain),
        "TORCH_WARM_POOL": "0",
        **({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if gpu else {"CUDA_VISIBLE_DEVICES": ""}),
        **own,
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # A forked child would hang on its parent's pool.
    }
