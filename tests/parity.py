"""Each program of cases.py as a file that can be run as a script, or imported for `check`, `watch`
and pytest.
"""

import textwrap

from cases import CASES
from helpers import HEADER, SAMPLE
from repromatrix.core import flags
from repromatrix.driver.config.bundle import load_bundle

# Their verdict is about the bundle or the release, and no live call can have it.
ONLY_AS_BUNDLES = ("lacking_flag", "triton", "compiles_by_inductor_itself")
NAMES = [name for name in CASES if name not in ONLY_AS_BUNDLES]
DRIVER = """

import contextlib
import zlib

DTYPE = torch.{dtype}
OPTIONS = {options}
BACKWARD = {backward}


def prepared():
    torch.manual_seed(0)
    torch.set_default_dtype(DTYPE)
    model = build()
    torch.set_default_dtype(torch.float32)
    if isinstance(model, nn.Module):
        model.train({train})
    return model, torch.load({input!r}).to(DTYPE)


@contextlib.contextmanager
def modes():
    import torch._inductor.config as config

    with config.patch({config}), torch.set_grad_enabled({grad}), torch.autocast("cpu", enabled={autocast}):
        yield


def call_compiled():
    model, x = prepared()
    with modes():
        out = torch.compile(model, **OPTIONS)(x)
    if BACKWARD:
        generator = torch.Generator().manual_seed(zlib.crc32(b"out"))
        out.backward(((torch.randn(out.shape, generator=generator) * 32).round() / 32).to(out.dtype))


if __name__ == "__main__":
    call_compiled()
"""


def options_of(code, settings):
    """The arguments of torch.compile, as source."""
    if "BACKEND" in code:
        return "{'backend': BACKEND}"
    return repr(
        {
            "backend": settings.get(
                "backend", "inductor" if flags.compiler_options(settings) else "eager"
            )
        }
    )


def write_program(bundle, path):
    """The program of a bundle that `write_bundle` made."""
    meta = load_bundle(bundle).meta
    code = (bundle / "model.py").read_text().removeprefix(HEADER)
    driver = DRIVER.format(
        dtype=(meta.matrix.dtypes or ["float32"])[0],
        options=options_of(code, meta.settings),
        config=flags.compiler_options(meta.settings),
        backward=meta.grad == "backward",
        train=meta.train,
        input=str(SAMPLE / "input.pt"),
        grad=meta.grad != "none",
        autocast="autocast" in meta.settings,
    )
    path.write_text(HEADER + textwrap.dedent(code) + driver)
    return path
