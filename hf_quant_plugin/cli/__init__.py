"""The `hf-quant` command. `app.py` declares it, and imports the rest only when a command runs."""
