"""Task scores of five kinds of model, dense and quantized. It needs espeak-ng, rapidfuzz and scikit-image."""

import argparse
import io
import math
import random
import re
import subprocess
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from measure import header, machine, row
from transformers import AutoProcessor, AutoTokenizer, pipeline

from hf_quant_plugin import QuantConfig, report

# Sample photographs of scikit-image, model-labelled with the ImageNet classes that fit each.
PHOTOGRAPHS = {
    "chelsea": {281, 282, 285},  # tabby, tiger cat, Egyptian cat
    "coffee": {967, 968},  # espresso, cup
    "rocket": {657, 744, 812},  # missile, projectile, space shuttle
    "camera": {872},  # tripod
}


def sentences(text: str, count: int) -> list[list[str]]:
    """Those of 8 to 20 plain words, evenly spaced."""
    found = [each.split() for each in re.findall(r"(?<= \. )[A-Z][a-z]*(?: [A-Za-z]+){7,19}(?= \.)", text)]
    return found[:: max(1, len(found) // count)][:count]


def gaps(text: str, tokenizer: Any, mask: str) -> tuple[list[str], list[str]]:
    """200 sentences, each without one word of a single token, and those words."""
    chooser, prompts, answers = random.Random(0), [], []
    for words in sentences(text, 200):
        at = chooser.choice([i for i, word in enumerate(words) if len(tokenizer.tokenize(word)) == 1])
        prompts.append(" ".join([*words[:at], mask, *words[at + 1 :]]) + ".")
        answers.append(words[at].lower())
    return prompts, answers


def share_equal(found: list[Any], expected: list[Any]) -> float:
    return 100 * sum(a == b for a, b in zip(found, expected, strict=True)) / len(found)


def perplexity(model: Any, text: str) -> tuple[float, list[Any]]:
    ids = AutoTokenizer.from_pretrained(model.name_or_path)(text, return_tensors="pt", verbose=False).input_ids
    windows = [ids[:, i * ((ids.shape[1] - 256) // 8) :][:, :256] for i in range(8)]
    outputs = [model(window, labels=window) for window in windows]
    answers = [token for output in outputs for token in output.logits[0].argmax(-1).tolist()]
    return math.exp(sum(output.loss.item() for output in outputs) / len(outputs)), answers


def span_filling(model: Any, text: str) -> tuple[float, list[Any]]:
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    prompts, expected = gaps(text, tokenizer, "<extra_id_0>")
    tokens = model.generate(**tokenizer(prompts, padding=True, return_tensors="pt"), max_new_tokens=2)
    answers = [tokenizer.decode(token).strip().lower() for token in tokens[:, 2]]  # after the start and the sentinel
    return share_equal(answers, expected), answers


def mask_filling(model: Any, text: str) -> tuple[float, list[Any]]:
    fill = pipeline("fill-mask", model=model, tokenizer=model.name_or_path, top_k=1)
    prompts, expected = gaps(text, fill.tokenizer, fill.tokenizer.mask_token)
    answers = [result[0]["token_str"] for result in fill(prompts, batch_size=8)]
    return share_equal(answers, expected), answers


def speech(words: list[str]) -> np.ndarray:
    command = ["espeak-ng", "-v", "en-us", "-s", "150", "--stdout", " ".join(words)]
    with wave.open(io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout)) as file:
        samples, rate = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15, file.getframerate()
    length = len(samples) * 16_000 // rate
    return np.fft.irfft(np.fft.rfft(samples), length).astype(np.float32) * (length / len(samples))


def word_error_rate(model: Any, text: str) -> tuple[float, list[Any]]:
    from rapidfuzz.distance import Levenshtein

    processor, spoken = AutoProcessor.from_pretrained(model.name_or_path), sentences(text, 20)
    parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
    listen = pipeline("automatic-speech-recognition", model=model, **parts)
    options = {"language": "en", "num_beams": 1, "max_new_tokens": 40}
    heard = [
        re.findall("[a-z0-9]+", listen(speech(words), generate_kwargs=options)["text"].lower()) for words in spoken
    ]
    errors = sum(Levenshtein.distance(a, [word.lower() for word in b]) for a, b in zip(heard, spoken, strict=True))
    return 100 * errors / sum(map(len, spoken)), heard


def image_accuracy(model: Any, text: str) -> tuple[float, list[Any]]:
    """On each photograph whole, and on its four corners of three quarters' width and height."""
    import skimage.data
    from PIL import Image

    processor = AutoProcessor.from_pretrained(model.name_or_path)
    classify = pipeline("image-classification", model=model, image_processor=processor, top_k=1)
    answers, right = [], []
    for name, classes in PHOTOGRAPHS.items():
        image = Image.fromarray(getattr(skimage.data, name)()).convert("RGB")
        w, h = image.width // 4, image.height // 4
        crops = [image.crop((x, y, x + 3 * w, y + 3 * h)) for x in (0, w) for y in (0, h)]
        labels = [result[0]["label"] for result in classify([image, *crops])]
        answers, right = answers + labels, right + [model.config.label2id[label] in classes for label in labels]
    return 100 * sum(right) / len(right), answers


TASKS: dict[str, tuple[str, str, Callable[[Any, str], tuple[float, list[Any]]]]] = {
    "openai-community/gpt2": ("AutoModelForCausalLM", "perplexity", perplexity),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", "% of gaps filled", span_filling),
    "google-bert/bert-base-uncased": ("AutoModelForMaskedLM", "% of gaps filled", mask_filling),
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", "% word errors", word_error_rate),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", "% right", image_accuracy),
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="WikiText-2's test.txt")
    parser.add_argument("--models", nargs="+", default=list(TASKS), choices=list(TASKS))
    parser.add_argument("--bits", type=int, nargs="+", default=[4])
    args = parser.parse_args()
    text = args.text.read_text(encoding="utf-8-sig")

    print(machine())
    header("model", "bits", "MB", "measure", "score", "% of answers as dense")
    for name in args.models:
        auto_class, unit, task = TASKS[name]
        dense: list[Any] = []
        for bits in (None, *args.bits):
            options = {"quantization_config": QuantConfig(bits=bits)} if bits else {}
            model = getattr(transformers, auto_class).from_pretrained(name, dtype=torch.float32, **options)
            score, answers = task(model, text)
            dense = dense or answers
            row(name, bits or "dense", report(model).bytes / 1e6, unit, score, share_equal(answers, dense))


if __name__ == "__main__":
    main()
