"""The device axis. Its names are ours, and not all of them are torch's."""

INTERPRETER = "triton-interpreter"
# We install no build for these and have never run on one. By name: what users call it, and what
# torch does.
UNSUPPORTED = {"rocm": ("ROCm", "cuda"), "xpu": ("Intel XPU", "xpu"), "mps": ("Apple MPS", "mps")}
DEVICES = ("cpu", "cuda", INTERPRETER, *UNSUPPORTED)
# The variable that tells a worker parent, which has no job yet.
INTERPRETS = "REPROMATRIX_INTERPRETS"


def torch_device(device: str) -> str:
    if device in UNSUPPORTED:
        return UNSUPPORTED[device][1]
    return "cpu" if device == INTERPRETER else device


def stands_for(device: str, is_hand_written: bool) -> set[str]:
    """The devices that a cell answers for.

    On the CPU, only the interpreter can run a hand-written Triton kernel.
    """
    return {device, "cpu"} if device == INTERPRETER and is_hand_written else {device}


def is_accelerator(device: str) -> bool:
    return torch_device(device) != "cpu"


def is_jetson(card: str) -> bool:
    return "nvgpu" in card or "tegra" in card.lower()


def variables(device: str) -> dict[str, str]:
    """To be set before triton is imported."""
    return {"TRITON_INTERPRET": "1", INTERPRETS: "1"} if device == INTERPRETER else {}


def packages(device: str) -> tuple[str, ...]:
    return ("triton",) if device == INTERPRETER else ()
