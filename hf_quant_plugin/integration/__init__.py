"""Everything that plugs the package into transformers and PEFT."""
