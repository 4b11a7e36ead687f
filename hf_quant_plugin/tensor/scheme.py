"""How a weight is rounded."""

from dataclasses import dataclass, replace

UNIFORM = "uniform"
AFFINE = "affine"
TRELLIS = "trellis"


@dataclass(frozen=True)
class Scheme:
    """The width of a weight's codes, how they are grouped, and the codebook that gives them their values."""

    bits: int
    group_size: int  # inputs for each scale; -1 is one group for each row
    symmetric: bool = False  # stores no zero points
    codebook: str = UNIFORM

    def fitted(self, in_features: int) -> "Scheme":
        """Returns the same scheme with `group_size` between 1 and `in_features`."""
        return self if 0 < self.group_size <= in_features else replace(self, group_size=in_features)

    @property
    def max_code(self) -> int:
        return (1 << self.bits) - 1
