"""Small jobs that ask a release, or a bundle, about itself."""

from __future__ import annotations

from torch.utils import collect_env

from ...core.jobs import CollectEnv, Inspect, Inspection, KnownFlags, ListFlags
from ...core.protocol import Context
from .. import torch_private
from ..bundles.program import Program


def describe_environment(job: CollectEnv, context: Context) -> str:
    # collect_env asks pip, which environments built by uv do not have.
    collect_env.get_pip_packages = lambda *args, **kwargs: ("pip", job.packages)
    collect_env.get_conda_packages = lambda *args, **kwargs: None
    return str(collect_env.get_pretty_env_info())


def inspect_bundle(job: Inspect, context: Context) -> Inspection:
    program = Program(job.program)
    return Inspection(program.instantiate().castable, len(program.calls))


def list_flags(job: ListFlags, context: Context) -> KnownFlags:
    values = torch_private.config_values()
    plain = {key: value for key, value in values.items() if value is None or isinstance(value, int)}
    return KnownFlags(
        {key: type(value).__name__ for key, value in values.items()},
        plain,
        torch_private.backends(),
    )
