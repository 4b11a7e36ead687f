"""Finds images and sound, and turns them into a model's inputs with its own processor."""

import inspect
import os
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedModel

from ..log import warn_once
from .model_inputs import Inputs
from .paths import is_hidden, is_list_of_paths, select_split

IMAGES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
SOUNDS = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff")
SECONDS = 30  # the most that is read of one recording
_PROMPT = "Describe this."
# Processors' switches that cut an image into tiles. The tiles multiply the work, and teach a calibration little.
_TILING = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")
_USUAL_SIDE = 512  # of a made-up image


def suffixes_for(model: PreTrainedModel) -> tuple[str, ...]:
    """Returns the kinds of file that the model's arguments can take."""
    names = inspect.signature(model.forward).parameters.keys()
    return IMAGES * ("pixel_values" in names) + SOUNDS * bool(names & {"input_features", "input_values"})


def find_media(data: object, split: str, suffixes: tuple[str, ...] = IMAGES + SOUNDS) -> list[Path]:
    """Returns the files of these kinds that `data` names: as a file, a folder, or a list of either."""
    given = data if is_list_of_paths(data) else [data] if isinstance(data, str | os.PathLike) else []
    found: list[Path] = []
    for text in (os.path.expanduser(each) for each in given if suffixes):
        if os.path.isdir(text):
            folder = Path(text)
            files = (file for file in folder.rglob("*") if file.suffix.lower() in suffixes and file.is_file())
            names = sorted(name for file in files if not is_hidden(name := file.relative_to(folder)))
            found += [folder / name for name in select_split(names, split, folder)]
        elif text.lower().endswith(suffixes) and os.path.isfile(text):
            found.append(Path(text))
    return found


def load_processor(given: object, model: PreTrainedModel, **hub_options: object) -> Any:
    """Returns a processor. `given` is one, its name, or anything else for the one stored with `model`."""
    from transformers import AutoFeatureExtractor, AutoProcessor, PreTrainedTokenizerBase  # slow to import

    is_name = isinstance(given, str | os.PathLike)
    if given is not None and not is_name and not isinstance(given, PreTrainedTokenizerBase):
        return given
    name, options = (given, {}) if is_name else (model.name_or_path, hub_options)
    # An encoder of sound often comes with no tokenizer, which its processor would ask for.
    is_sound_encoder = (
        suffixes_for(model) == SOUNDS and not model.can_generate() and model.main_input_name != "input_ids"
    )
    auto: Any = AutoFeatureExtractor if is_sound_encoder else AutoProcessor
    try:
        processor = auto.from_pretrained(name, **{"trust_remote_code": False, **options})
    except (OSError, ValueError) as error:
        raise ValueError(
            f"No processor could be loaded from {str(name)!r} ({error}). Pass one as tokenizer=."
        ) from error
    if isinstance(processor, PreTrainedTokenizerBase):
        raise ValueError(
            f"{str(name)!r} has a tokenizer, but no processor for images or sound. Pass one as tokenizer=."
        )
    return processor


class MediaEncoder:
    """Makes the inputs for one image or recording. A model that reads text beside it is asked to describe it."""

    def __init__(self, model: PreTrainedModel, processor: Any) -> None:
        self.processor, self.dtype = processor, model.dtype
        self.names = inspect.signature(model.forward).parameters.keys()
        self.takes_images = "pixel_values" in self.names

    def read(self, path: Path, text: str | None = None) -> Inputs:
        """`text` is for calibration. It stands for the answer or the transcript, and keeps an image in one piece."""
        is_image = path.suffix.lower() in IMAGES
        try:
            content = _read_image(path) if is_image else _read_sound(path, self._rate)
        except (OSError, RuntimeError, ValueError) as error:
            kind = "an image" if is_image else "sound"
            raise ValueError(f"{path} cannot be read as {kind} ({error}). Remove or convert it.") from error
        return self._encode("image" if is_image else "audio", content, text)

    def make_up(self) -> Inputs:
        """Returns inputs of noise, which take as long as real ones."""
        random = np.random.default_rng(0)
        if not self.takes_images:
            return self._encode("audio", random.normal(0, 0.1, SECONDS * self._rate).astype(np.float32), None)
        pixels = random.integers(0, 256, (_USUAL_SIDE, _USUAL_SIDE, 3), np.uint8)
        return self._encode("image", _require("PIL.Image").fromarray(pixels), None)

    @property
    def _rate(self) -> int:
        return getattr(self.processor, "feature_extractor", self.processor).sampling_rate

    def _encode(self, kind: str, content: object, text: str | None) -> Inputs:
        tokenizer = getattr(self.processor, "tokenizer", None)
        options: dict[str, Any] = {"return_tensors": "pt"} | ({"sampling_rate": self._rate} if kind == "audio" else {})
        if tokenizer is None:
            inputs = dict(self.processor(content, **options))
        else:
            options |= {"images": [content]} if kind == "image" else {"audio": content}
            if text and kind == "image":
                images = getattr(self.processor, "image_processor", None)
                options |= {switch: False for switch in _TILING if getattr(images, switch, False)}
            if "input_ids" in self.names:
                options["text"] = [self._write_text(kind, text)]
            inputs = dict(self.processor(**options))
            if text and "decoder_input_ids" in self.names and "input_ids" not in self.names:
                inputs["decoder_input_ids"] = tokenizer(text, return_tensors="pt")["input_ids"]
        return {name: each.to(self.dtype) if _holds_floats(each) else each for name, each in inputs.items()}

    def _write_text(self, kind: str, answer: str | None) -> str:
        if not getattr(self.processor, "chat_template", None):
            return _PROMPT
        turns = [{"role": "user", "content": [{"type": kind}, {"type": "text", "text": _PROMPT}]}]
        return self.processor.apply_chat_template(turns, add_generation_prompt=True) + (answer or "")


def read_media(
    files: list[Path], model: PreTrainedModel, processor: Callable[[], Any], option: str, texts: list[str] | None = None
) -> list[Inputs]:
    """Returns a sample for each file. They take turns with `texts`."""
    encoder = MediaEncoder(model, processor())
    samples = [encoder.read(file, texts[place % len(texts)] if texts else None) for place, file in enumerate(files)]
    warn_once(f"{option}: took {len(files):,} file{'s' * (len(files) > 1)} of images or sound, such as {files[0]}.")
    return samples


def _holds_floats(value: Any) -> bool:
    return hasattr(value, "is_floating_point") and value.is_floating_point()


def _require(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            "Reading images and sound needs three packages. Run: pip install pillow soundfile soxr"
        ) from error


def _read_image(path: Path) -> object:
    images = _require("PIL.Image")
    try:
        with images.open(path) as image:
            return _require("PIL.ImageOps").exif_transpose(image).convert("RGB")
    except images.DecompressionBombError as error:
        raise ValueError(error) from error


def _read_sound(path: Path, rate: int) -> np.ndarray:
    with _require("soundfile").SoundFile(path) as file:
        samples = file.read(SECONDS * file.samplerate, dtype="float32", always_2d=True).mean(1)
        if not len(samples):
            raise ValueError("it is empty")
        return _require("soxr").resample(samples, file.samplerate, rate)
