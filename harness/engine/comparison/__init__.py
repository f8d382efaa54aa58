"""The one comparison.

`examine` is the only code that runs two sides, and every route to a verdict calls it.
"""

from .examination import examine
from .request import Request

__all__ = ["Request", "examine"]
