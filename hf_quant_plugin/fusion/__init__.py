"""Runs blocks, attention, MLPs and experts in a few native calls, where a probe shows that this gives the same result.

`probe/` recognises a module and describes it as a plan, which is plain data. `runtime/` guards and runs a plan.
Neither imports the other, and `dispatch` joins them. docs/fusion.md describes what is recognised, and how.
"""

from .describe import describe_fusion as notes
from .install import fuse, unfuse

__all__ = ["fuse", "notes", "unfuse"]
