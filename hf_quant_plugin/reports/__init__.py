"""What is told about a model: `report`, `evaluate` and the model card."""
