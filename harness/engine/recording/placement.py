"""Which of a script's devices, generators and tensors follow the cell's device, and which stay on
the CPU.
"""

from __future__ import annotations

from typing import Any

import torch


class Placement:
    def __init__(self) -> None:
        self.wants_cuda = False  # Whether the script has named the GPU, which then may read "cpu".
        self.used_gpu = False  # Whether a recorded call had a tensor there.
        self.named_cpu: dict[int, Any] = {}
        self.given_device: dict[int, Any] = {}

    def made(self, kind: Any, device: object, literal: bool) -> object:
        """The script makes a torch.device or a Generator.

        `literal` says that it wrote "cpu" there.
        """
        value = kind(device)
        if literal or id(device) in self.named_cpu:
            self.named_cpu[id(value)] = value
        else:
            self.given_device[id(value)] = value
        return value

    def stays_on_cpu(self, value: Any) -> bool:
        # A model that is all on the CPU follows the cell, whatever else uses the GPU.
        if torch.cuda.is_initialized():
            return bool(getattr(value, "device", value).type == "cpu" and self.used_gpu)
        if isinstance(value, torch.Generator):
            return id(value) not in self.given_device
        return self.wants_cuda and id(value) in self.named_cpu
