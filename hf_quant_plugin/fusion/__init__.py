"""Runs blocks, attention, MLPs and experts natively, where a probe shows that this gives the same result.

`probe/` recognises a module and describes it as a plan, which is plain data. `runtime/` guards and runs a plan.
Neither imports the other, and `dispatch` joins them. docs/fusion.md describes what is recognised, and how.
"""

from .describe import describe_fusion as notes
from .install import fuse, has_fused_attention, unfuse

__all__ = ["fuse", "has_fused_attention", "notes", "unfuse"]
