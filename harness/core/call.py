"""The arguments of one call.

Torch's hooks pass the two parts separately, so each has a name too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

Args = Sequence[Any]
Kwargs = dict[str, Any]


class Call(NamedTuple):
    args: Args
    kwargs: Kwargs
