"""A script that runs a folder in mlx-lm. `other_runtime.run_script` starts it, with the tokens to run."""

import json
import sys
from pathlib import Path

import numpy as np


def main() -> None:
    import mlx.core as mx
    from mlx_lm.utils import load_model

    model, _ = load_model(Path(sys.argv[1]))
    model.set_dtype(mx.float32)  # on a CPU, MLX also adds up in 16 bits
    logits = model(mx.array([json.load(sys.stdin)["tokens"]]))[0]
    np.savez(sys.argv[2], logits=np.array(logits.astype(mx.float32)))


if __name__ == "__main__":
    main()
