"""Which settings cure a difference, and which of the bundle's own it needs."""

from collections.abc import Callable

from ...core import flags
from ...core.flags import Settings
from ...core.jobs import ListFlags
from ..cells.cell import Cell
from ..config.flags import spell
from ..results.record import Record
from ..running.task import Task
from ..shrinking import shrink
from .experiments import Experiments, same_failure

# Each turns off one optimisation, or asks for eager's arithmetic. The mildest come first and are
# preferred.
REMEDIES: Settings = {
    "pattern_matcher": False,
    "emulate_precision_casts": True,
    "eager_numerics.division_rounding": True,
    "emulate_divison_rounding": True,
    "numerics": "strict",
    "layout_optimization": False,
    "epilogue_fusion": False,
    "comprehensive_padding": False,
    "split_cat_fx_passes": False,
    "joint_graph_constant_folding": False,
    "constant_and_index_propagation": False,
    "allow_buffer_reuse": False,
    "inplace_buffers": False,
    "reorder_for_locality": False,
    "loop_ordering_after_fusion": False,
    "split_reductions": False,
    "fallback_random": True,
    "functorch.cse": False,
    "dynamo.specialize_float": True,
    "dynamo.automatic_dynamic_shapes": False,
    "fx_graph_cache": False,
    "max_fusion_size": 1,
    "cpp.simdlen": 1,
}
Holds = Callable[[Record], bool]


def spelled(settings: Settings) -> list[str]:
    return [spell({key: value}) for key, value in settings.items()]


def as_python(settings: Settings) -> str:
    return " and ".join(flags.compiler_statements(settings))


class SettingSearch:
    def __init__(self, experiments: Experiments) -> None:
        self.experiments = experiments
        self.cell = experiments.cell

    def make(self, settings: Settings) -> Cell:
        return self.cell.with_settings(settings)

    def first(self, candidates: list[Settings], holds: Holds) -> Settings | None:
        return self.experiments.first(candidates, self.make, lambda settings, record: holds(record))

    def fewest(self, options: Settings, base: Settings, holds: Holds, least: int) -> Settings:
        def first(candidates: list[list[str]]) -> list[str] | None:
            tried = [{**base, **{key: options[key] for key in keys}} for keys in candidates]
            found = self.first(tried, holds)
            return None if found is None else candidates[tried.index(found)]

        return {key: options[key] for key in shrink(list(options), first, least)}

    def remedies(self, stage: str) -> Settings:
        """Returns the settings that this release has, that would change something, and that act no
        later than the faulty stage.
        """
        task = Task(
            self.cell.release,
            ListFlags(),
            self.cell.requirements,
            self.cell.settings.get("env", {}),
        )
        current = {
            **self.experiments.pool.perform(task).value("listing flags").values,
            **self.cell.settings,
        }
        early = {"dynamo": ("dynamo.",), "aot_autograd": ("dynamo.", "functorch.")}.get(
            stage, ("",)
        )
        found = {
            k: v
            for k, v in REMEDIES.items()
            if k in current and current[k] != v and k.startswith(early)
        }
        return {
            key: value
            for key, value in found.items()
            if self.cell.device == "cpu" or not key.startswith("cpp.")
        }

    def cure(self, stage: str, cured: Holds) -> tuple[Settings, Record | None]:
        """The fewest remedies that cure it, and the cell that showed so; or none, and what all
        together gave.
        """
        options = self.remedies(stage)
        base = self.cell.settings
        if not options:
            return {}, None
        together = self.experiments.outcome({**base, **options}, self.make)
        if together and cured(together):
            found = self.fewest(options, base, cured, least=1)
        elif together and together.verdict == self.experiments.record.verdict:
            return {}, together
        else:  # Together they break something else, which says nothing of each alone.
            single = self.first([{**base, key: value} for key, value in options.items()], cured)
            tried = single or {}
            found = {
                key: value for key, value in tried.items() if key not in base or base[key] != value
            }
        return found, self.experiments.outcome({**base, **found}, self.make) if found else together

    def needed(self) -> Settings:
        return self.fewest(
            self.cell.settings,
            {},
            lambda record: same_failure(self.experiments.record, record),
            least=0,
        )
