"""A second model file, which only `auto_map` names."""

from .modeling_relic import RelicForCausalLM


class RelicModel(RelicForCausalLM):
    pass
