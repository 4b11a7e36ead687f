"""A script that runs a GGUF file in llama.cpp. `other_runtime.run_script` starts it, with texts and tokens."""

import json
import sys
from typing import Any

import numpy as np


def main() -> None:
    import llama_cpp

    job = json.load(sys.stdin)
    usual_options = llama_cpp.llama_cpp.llama_model_default_params

    def without_repacking() -> object:
        """The weights then stay mapped from the file, and take no memory of their own."""
        options = usual_options()
        options.use_extra_bufts = False
        return options

    llama_cpp.llama_cpp.llama_model_default_params = without_repacking
    count = len(job["tokens"])
    model = llama_cpp.Llama(sys.argv[1], n_ctx=count, n_batch=count, logits_all=True, verbose=True)
    ids: dict[str, Any] = {
        f"ids_{i}": model.tokenize(text.encode(), add_bos=True, special=True) for i, text in enumerate(job["texts"])
    }
    model.eval(job["tokens"])
    np.savez(sys.argv[2], logits=model.scores[:count], **ids)


if __name__ == "__main__":
    main()
