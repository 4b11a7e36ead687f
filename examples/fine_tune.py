"""Fine-tunes a 4-bit model with LoRA on a text file, and uploads the base and the adapter.

pip install peft trl
python fine_tune.py my_texts.txt your-name/my-model
"""

import argparse
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from hf_quant_plugin import QuantConfig

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("texts", type=Path, help="a UTF-8 file with one text on each line")
parser.add_argument("repo", help="the adapter goes here, and its quantized base to <repo>-base")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=50)
args = parser.parse_args()

texts = [line for line in args.texts.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
if not texts:
    parser.error(f"{args.texts} holds no text")
tokenizer = AutoTokenizer.from_pretrained(args.model)
base = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32", quantization_config=QuantConfig(bits=4))
base.push_to_hub(f"{args.repo}-base", private=True)  # first, so that a wrong name or token costs no training time

trainer = SFTTrainer(
    base,
    SFTConfig(
        "checkpoints",
        max_steps=args.steps,
        learning_rate=5e-4,
        per_device_train_batch_size=2,
        max_length=256,
        bf16=False,
        report_to=[],
    ),
    train_dataset=Dataset.from_dict({"text": texts}),
    processing_class=tokenizer,
    peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()

# With this, AutoPeftModelForCausalLM.from_pretrained(repo) fetches the very base that the adapter was trained on.
trainer.model.peft_config["default"].base_model_name_or_path = f"{args.repo}-base"
tokenizer.push_to_hub(args.repo, private=True)
trainer.model.push_to_hub(args.repo, private=True)
