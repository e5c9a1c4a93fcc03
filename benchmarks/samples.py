"""Real inputs for the real models. An error measured on noise would say little."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from PIL import Image
from sklearn.datasets import load_sample_images

Tensors = dict[str, NDArray[Any]]

_SIDE = 224
_MEAN, _DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def photos(random: np.random.Generator, rows: int) -> Tensors:
    """Random crops of scikit-learn's two sample photographs, normalized as for ImageNet."""
    pictures, crops = load_sample_images().images, []
    for _ in range(rows):
        picture = pictures[random.integers(len(pictures))]
        side = random.integers(_SIDE // 2, min(picture.shape[:2]))
        top, left = (random.integers(size - side + 1) for size in picture.shape[:2])
        crop = Image.fromarray(picture[top : top + side, left : left + side])
        crops.append(np.asarray(crop.resize((_SIDE, _SIDE)), np.float32) / 255)
    return {"x": ((np.stack(crops) - _MEAN) / _DEVIATION).transpose(0, 3, 1, 2).copy()}


def sentences(random: np.random.Generator, rows: int, length: int) -> Tensors:
    """Random stretches of the project's licence, as BERT's tokens."""
    first, *tokens, last = _licence()
    starts = random.integers(len(tokens) - length, size=rows)
    ids = np.array([[first, *tokens[start : start + length - 2], last] for start in starts])
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }


@cache
def _licence() -> list[int]:
    tokenizer = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    ids = json.loads(tokenizer.read_bytes())["model"]["vocab"]
    words = re.findall(r"\w+|\S", (Path(__file__).parents[1] / "LICENSE").read_text().lower())
    return [ids[word] for word in ("[CLS]", *words, "[SEP]") if word in ids]
