"""Sums and what is built on them: softmaxes, normalisations, pooling and resampling."""

from __future__ import annotations

import math

import torch

from ....core import policy
from ..noise import unit_roundoff
from ..tensors import substitute
from .base import OperatorCall, OpRule, Undefined


class Softmax(OpRule):
    def shaken_operands(self, call: OperatorCall) -> list[torch.Tensor]:
        # Subtracting the maximum is exact where it matters, however large the operands are.
        return []


class LogSoftmax(Softmax):
    def scale(
        self, call: OperatorCall, size: torch.Tensor, first: torch.Tensor | None
    ) -> torch.Tensor:
        """A sum's relative error is its logarithm's absolute one."""
        return size.div_(call.roundoffs).mul_(policy.FUNCTION_ERROR).add_(1)


class RmsNorm(OpRule):
    def terms(self, call: OperatorCall, first: torch.Tensor) -> int:
        width = math.prod(call.bound["normalized_shape"])
        # The weight's gradient sums rows.
        return int(max(width, first.numel() // width) if call.backward else width)


class Centring(OpRule):
    """A rounded mean shifts its whole group one way."""

    def groups(self, call: OperatorCall, shape: list[int]) -> list[int]:
        return shape[:2]

    def size(self, call: OperatorCall, result: torch.Tensor) -> torch.Tensor:
        return result.abs()

    def centred(self, call: OperatorCall) -> torch.Tensor:
        # cuDNN's backward takes the input first.
        gradient: torch.Tensor = call.bound.get("grad_output", call.operands[0])
        return gradient

    def group_error(
        self, call: OperatorCall, result: torch.Tensor
    ) -> tuple[torch.Tensor, list[int]] | None:
        if (
            call.length == 1
            or not call.operands
            or (first := self.centred(call)).shape != result.shape
        ):
            return None
        groups = self.groups(call, list(first.shape))
        error = (unit_roundoff(result.dtype) * call.growth + self.coherent_error(call, first)) / 2
        return self.size(call, result).mul_(error), groups + [1] * (first.dim() - len(groups))


class LayerNorm(Centring, RmsNorm):
    def groups(self, call: OperatorCall, shape: list[int]) -> list[int]:
        return shape[: len(shape) - len(call.bound["normalized_shape"])]


class GroupNorm(Centring):
    def terms(self, call: OperatorCall, first: torch.Tensor) -> int:
        return int(
            first.numel() // (1 if call.backward else call.bound["N"]) // call.bound["group"]
        )


class BatchNorm(Centring):
    def written(self, call: OperatorCall) -> frozenset[str]:
        # Though the schema does not say so.
        updates = call.bound.get("training") and not call.backward
        return call.op.written | ({"running_mean", "running_var"} if updates else set())

    def terms(self, call: OperatorCall, first: torch.Tensor) -> int:
        return (
            int(first.numel() // first.shape[1])
            if call.backward or call.bound.get("training")
            else 1
        )

    def groups(self, call: OperatorCall, shape: list[int]) -> list[int]:
        return [1, shape[1]]

    def size(self, call: OperatorCall, result: torch.Tensor) -> torch.Tensor:
        bound = call.bound
        gradient = self.centred(call)
        # The same thing, whatever cuDNN calls it.
        inverse = bound.get("save_invstd", bound.get("save_var"))
        if (
            not call.backward
            or not bound.get("train", bound.get("update", True))
            or inverse is None
        ):
            return result.abs()
        # Where the gradient is nearly constant over a channel, the result is far smaller than its
        # terms.
        gain = inverse * (1 if bound.get("weight") is None else bound["weight"])
        return result.abs().add_((gradient * gain.view(-1, *[1] * (gradient.dim() - 2))).abs())


class Scatter(OpRule):
    def collisions(self, call: OperatorCall) -> int:
        index = call.bound["index"].long()
        shape = call.bound["self"].shape
        counts = index.new_zeros(shape).scatter_add_(
            call.bound["dim"], index, torch.ones_like(index)
        )
        return int(counts.max()) if counts.numel() else 0


class Spreading(OpRule):
    """Its backward pass adds each gradient to the few neighbours that it came from."""

    def collisions(self, call: OperatorCall) -> int:
        image = call.bound.get("self", call.bound.get("input"))
        elements = math.prod(call.bound.get("input_size", ())) if image is None else image.numel()
        return (
            int(4 * math.ceil(call.operands[0].numel() / max(elements, 1))) if call.backward else 0
        )


class AdaptivePool(Spreading):
    def terms(self, call: OperatorCall, first: torch.Tensor) -> int:
        if "output_size" not in call.bound:
            return super().terms(call, first)
        return int(math.prod(first.shape[2:]) // max(1, math.prod(call.bound["output_size"])) + 1)


class ImageGrid(OpRule):
    def terms(self, call: OperatorCall, first: torch.Tensor) -> int:
        """Coordinates are rounded at the scale of the image,
        and errors grow with the root of this.
        """
        return int(max(first.shape[2:], default=1) ** 2)


class Resampling(ImageGrid, Spreading):
    def undefined(self, call: OperatorCall) -> Undefined | None:
        """Eager resizes a uint8 image in fixed point, and rounds after each dimension.

        The compiler rounds once.
        """
        image = call.tensors[0]
        if image.dtype != torch.uint8 or call.op.written:
            return None

        def round_once(result: torch.Tensor, alternative: int) -> None:
            exact = call.op.func(**substitute(call.bound, {id(image): image.double()}))
            near_a_tie = policy.RESIZE_TIE if alternative % 2 else -policy.RESIZE_TIE
            result.copy_((exact + near_a_tie).round().clamp(0, 255))

        return Undefined("how a resized uint8 image is rounded", round_once, bounded=True)

    def coherent_error(self, call: OperatorCall, operand: torch.Tensor) -> float:
        return 0.0  # It sums only a few neighbours.

    def result_error(
        self, call: OperatorCall, error: torch.Tensor, unit: float, nominal: torch.dtype
    ) -> torch.Tensor:
        if call.backward:
            return error
        # A rounded coordinate mixes in a neighbour, however small its weight or the result should
        # be.
        image = call.operands[0]
        return error.add_(image.abs().mean().to(error.dtype), alpha=unit * max(image.shape[2:]) / 2)


class NllLoss(OpRule):
    def terms(self, call: OperatorCall, first: torch.Tensor) -> int:
        return int(first.shape[0]) if first.dim() else 1


RULES = [
    OpRule("sum nansum cumsum trace", additive=True, reduces=True),
    OpRule("index_add", additive=True, reduces=True, atomic=True),
    OpRule("index_reduce _embedding_bag*backward", atomic=True),
    Scatter("scatter_add", additive=True, reduces=True, atomic=True),
    Scatter("scatter_reduce", atomic=True),
    Spreading("*_pad?d_backward avg_pool3d_backward", atomic=True),
    OpRule("mean prod", reduces=True),
    Softmax("_softmax _safe_softmax", exponential=True, at_most_one=True),
    LogSoftmax("_log_softmax logsumexp logcumsumexp"),
    RmsNorm("*rms_norm*"),
    LayerNorm("*layer_norm*"),
    GroupNorm("*group_norm*"),
    BatchNorm("*batch_norm*"),
    AdaptivePool("*adaptive*", atomic=True),
    ImageGrid("affine_grid*"),
    Resampling("upsample* _upsample* grid_sampler*", atomic=True),
    NllLoss("nll_loss*"),
]
