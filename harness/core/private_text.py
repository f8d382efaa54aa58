"""Which strings may be private, and taking them out of a text.

Any string may be, unless it is a word of torch's.
"""

import collections
import itertools
import os
import re
import types
from collections.abc import Iterable, Iterator, Mapping

from .files import is_users

CONCEALED = "<private>"
SHORTEST = 4  # A shorter string tells nothing, and would be found in every text.
SHORTEST_NUMBER = 6  # Shorter ones are sizes and settings.
FEW_BITS = 2  # That are set in a number which is round in base 2.
MANY_NUMBERS = 16  # A longer list of them is data.
# Characters. A message may be cut anywhere, so a long string is known by its beginning.
RECOGNISED_BY = 24
MOST_VALUES = 200_000  # That are looked at for strings, nearest first.
QUOTED = re.compile(r"""'(?:[^'\\\n]|\\.)*'?|"(?:[^"\\\n]|\\.)*"?""")

# What torch, NumPy and the common model libraries take as options or use as keys.
_WORDS = """
    cpu cuda meta mps xpu rocm gloo nccl fork spawn forkserver __main__ utf-8 true false auto
    default none RANK LOCAL_RANK WORLD_SIZE MASTER_ADDR MASTER_PORT localhost 127.0.0.1
    GLOO_SOCKET_IFNAME eager aot_eager aot_eager_decomp_partition inductor cudagraphs
    reduce-overhead max-autotune max-autotune-no-cudagraphs accuracy compile_error runtime_error
    highest high medium ieee tf32 avx2 avx512 bool uint8 int8 int16 int32 int64 half float double
    float16 bfloat16 float32 float64 complex64 complex128 fp16 bf16 fp32 -inf mean batchmean prod
    amax amin multiply floor trunc left right lower higher midpoint zeros ones constant reflect
    reflection replicate circular border same valid full reduced complete ortho nearest
    nearest-exact linear bilinear bicubic trilinear area forward backward train eval test relu
    leaky_relu gelu gelu_new silu swish tanh sigmoid softmax fan_in fan_out sdpa tensor params step
    betas weight bias weight_decay momentum momentum_buffer exp_avg exp_avg_sq max_exp_avg_sq loss
    logits labels input_ids attention_mask position_ids token_type_ids pixel_values hidden_states
    last_hidden_state pooler_output past_key_values attentions
"""
PUBLIC_WORDS = frozenset(_WORDS.lower().split())
DEVICE = re.compile(r"cuda:\d+")
NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?")


def may_be_private(text: str) -> bool:
    if len(text.strip()) < SHORTEST or not any(letter.isalnum() for letter in text):
        return False
    if NUMBER.fullmatch(text):
        return len(text.strip("+-0.")) >= SHORTEST_NUMBER
    return not (text.lower() in PUBLIC_WORDS or DEVICE.fullmatch(text))


def may_be_identifier(value: object) -> bool:
    """A whole number of many digits, such as a customer's.

    A size or a limit is round, in base 10 or in base 2.
    """
    if type(value) is not int or value.bit_length() > 256 or not may_be_private(str(value)):
        return False
    return all(bin(abs(value) + step).rstrip("0").count("1") > FEW_BITS for step in (-1, 0, 1))


def neutral_number(neutral_text: str) -> int:
    """Returns a stand-in for a number that was taken for a string. text3 becomes 3, so that
    different numbers stay apart.
    """
    return int(neutral_text.removeprefix("text"))


def spellings(private: str) -> set[str]:
    """As it is, as repr writes it, and line by line."""
    forms = {private, repr(private)[1:-1], *map(str.strip, private.splitlines())}
    return set(filter(may_be_private, forms))


def conceal_one(text: str, private: str) -> str:
    beginning = private[:RECOGNISED_BY]
    if beginning not in text:
        return text
    # A plain word could be part of another. Anything else is private wherever it stands.
    is_word = private.isalpha() and len(private) < 8
    pattern = rf"(?<![^\W_]){private}(?![^\W_])" if is_word else re.escape(beginning)
    parts = []
    done = 0
    for found in re.finditer(pattern, text):
        if found.start() >= done:
            parts += [text[done : found.start()], CONCEALED]
            following = text[found.start() : found.start() + len(private)]
            done = found.start() + len(os.path.commonprefix([private, following]))  # noqa: RUF071
    return "".join([*parts, text[done:]])


def conceal(text: str, strings: Iterable[str]) -> str:
    present = {
        form for private in strings for form in spellings(private) if form[:RECOGNISED_BY] in text
    }
    for private in sorted(present, key=lambda form: (-len(form), form)):
        text = conceal_one(text, private)
    return text


def as_a_key(key: object) -> object:
    """A key like `input` is also a word of torch's messages, so it is looked for only in quotes."""
    return repr(key) if isinstance(key, str) and key.isidentifier() and may_be_private(key) else key


def parts_of(value: object) -> Iterable[object]:
    """What a value holds. Of a library's objects, only models are looked into."""
    if isinstance(value, Mapping):
        return itertools.chain(map(as_a_key, value), value.values())
    if isinstance(value, (list, tuple, set, frozenset, collections.deque)):
        return value
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        return [*cells, *variables_in(value.__globals__)] if is_users(value.__globals__) else []
    if isinstance(value, types.ModuleType):
        return variables_in(vars(value)) if is_users(vars(value)) else []
    fields = getattr(value, "__dict__", {})
    if "_modules" in fields:  # The keys of a model's own tables are the names of its layers.
        own = (
            part
            for name, part in fields.items()
            if name not in ("_modules", "_parameters", "_buffers")
        )
        return [*own, *fields["_modules"].values()]
    is_torchs = type(value).__module__.startswith(("torch.", "triton", "sympy", "repromatrix"))
    return [] if is_torchs else variables_in(fields)


def variables_in(namespace: Mapping[str, object]) -> list[object]:
    return [value for name, value in list(namespace.items()) if not str(name).startswith("__")]


def strings_in(roots: Iterable[object]) -> Iterator[str]:
    waiting = collections.deque(roots)
    seen: dict[int, object] = {}  # Holding each keeps its id from being reused.
    while waiting and len(seen) < MOST_VALUES:
        value = waiting.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, (str, bytes, os.PathLike)):
            yield os.fsdecode(value)
            continue
        if may_be_identifier(value):
            yield str(value)
        try:
            waiting.extend(itertools.islice(parts_of(value), MOST_VALUES // 10))
        except Exception:  # The user's own containers may refuse to be read.
            continue


def private_numbers(values: Iterable[str]) -> tuple[str, ...]:
    """Returns the values of variables that a program may have turned into whole numbers."""
    return tuple(value for value in values if value.isdigit() and may_be_private(value))
