"""Tiny models of images and sound with their processors, and folders of files for them."""

import numpy as np
import pytest
import torch
import transformers

from support.commands import publishable

_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}


def save_vit(folder):
    pytest.importorskip("PIL")
    torch.manual_seed(0)
    config = transformers.ViTConfig(**_SIZES, image_size=32, patch_size=8, num_labels=5, initializer_range=0.2)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    settings = '{"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}'
    (folder / "preprocessor_config.json").write_text(settings)
    return folder


def save_wav2vec2(folder):
    torch.manual_seed(0)
    convolutions = {"conv_dim": (16, 16), "conv_stride": (40, 40), "conv_kernel": (40, 40)}
    config = transformers.Wav2Vec2Config(**_SIZES, **convolutions, num_conv_pos_embeddings=16)
    transformers.Wav2Vec2Model(config).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return folder


def save_bert(folder, kind="BertModel", **changes):
    torch.manual_seed(0)
    config = transformers.BertConfig(**_SIZES, vocab_size=123, initializer_range=0.2, **changes)
    getattr(transformers, kind)(config).save_pretrained(folder / "bare")
    return publishable(folder / "bare", folder / "bert")


def save_images(folder, count=6):
    """As people have them: of several sizes, modes and formats, in subfolders, beside other files."""
    images = pytest.importorskip("PIL.Image")
    (folder / "cats").mkdir(parents=True)
    (folder / "metadata.csv").write_text("file_name,label\n0.png,cat\n")
    (folder / "._0.png").write_bytes(b"a Mac's attributes")
    for index in range(count):
        name, mode = [("png", "RGBA"), ("JPG", "L"), ("webp", "RGB")][index % 3]
        pixels = np.random.default_rng(index).integers(0, 256, (8, 6 + index, 3), np.uint8)
        images.fromarray(pixels).resize((50, 40 + index)).convert(mode).save(folder / "cats" / f"{index}.{name}")
    return folder


def tone(pitch, rate):
    return np.sin(np.arange(rate) * 2 * np.pi * pitch / rate).astype(np.float32) / 2


def save_sounds(folder):
    pytest.importorskip("soxr")
    soundfile = pytest.importorskip("soundfile")
    folder.mkdir()
    soundfile.write(folder / "0.wav", np.stack([tone(440, 44_100)] * 2, 1), 44_100)
    soundfile.write(folder / "1.FLAC", tone(300, 16_000), 16_000)
    return folder
