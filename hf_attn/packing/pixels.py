"""From a sample's images to the tensors that a vision tower takes. A row itself holds no pixels."""

import hashlib
import io
import json
import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from hf_attn.attention.boundaries import Ints
from hf_attn.errors import InputError, as_input_error

if TYPE_CHECKING:  # Text needs no Pillow.
    from PIL.Image import Image

IMAGES = "image_refs"  # the column in which `load_samples` lists a row's images
# What processors call their tensors: the pixels first, and then what describes them.
IMAGE_INPUTS = (
    *("pixel_values", "pixel_attention_mask"),
    *("image_grid_thw", "image_sizes", "image_position_ids"),
)
VIDEO_INPUTS = ("pixel_values_videos", "video_grid_thw", "second_per_grid_ts")
TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")  # 1 for a token of an image
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
MAX_PIXELS = 80_000_000
READING = "reading.json"  # beside a saved processor: what its own files do not say


class ImageRef(NamedTuple):
    """One image of a sample.

    Attributes:
        path, checksum: Its file, and the SHA-256 of that.
        width, height: Its size, upright and within `max_pixels`.
        values: How many numbers the processor makes of it, which is what the tower's work follows.
        processor: The folder in which that is saved.
        start, stop: Its tokens in the sample.
    """

    path: str
    checksum: str
    width: int
    height: int
    values: int
    processor: str
    start: int = 0
    stop: int = 0

    @property
    def key(self) -> int:
        """62 bits that are the same for images with the same pixels, on every machine."""
        digest = hashlib.sha256(f"{self.checksum} {Path(self.processor).name}".encode())
        return int(digest.hexdigest()[:16], 16) >> 2


class Pixels(NamedTuple):
    """What a processor makes of one image, and for each of `TOKEN_TYPES` the ids that it marks."""

    tensors: dict[str, Tensor]
    marked: dict[str, Ints]


Decode = Callable[[ImageRef], Pixels]


def decode(image: ImageRef, dtype: torch.dtype = torch.float32) -> Pixels:
    """Read the file, and run the processor on it. Not every tower casts pixels to its `dtype`."""
    with as_input_error(f"cannot read the image {image.path} any more", OSError):
        content = Path(image.path).read_bytes()
    if hashlib.sha256(content).hexdigest() != image.checksum:
        raise InputError(f"{image.path} has changed since the data was read. Restore it.")
    picture = open_picture(content, image.path).resize((image.width, image.height))
    output = run_processor(image.processor, picture)
    ids = np.asarray(output["input_ids"][0])
    tensors = {name: torch.as_tensor(output[name]) for name in IMAGE_INPUTS if name in output}
    return Pixels(
        tensors | {"pixel_values": tensors["pixel_values"].to(dtype)},
        {name: ids[np.asarray(output[name][0]) == 1] for name in TOKEN_TYPES if name in output},
    )


def open_picture(content: bytes, name: str) -> "Image":
    """In RGB, turned as its EXIF says, and on white where it is transparent."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    damage = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)
    with as_input_error(f"cannot read the image {name}", *damage):
        Image.init()
        known = [kind for kind in FORMATS if kind in Image.OPEN]  # Not every Pillow has AVIF.
        try:
            stored = Image.open(io.BytesIO(content), formats=known)
        except UnidentifiedImageError:
            raise ValueError(f"it is damaged, or none of {', '.join(known)}") from None
        if stored.width * stored.height > MAX_PIXELS:
            size = f"{stored.width:,} x {stored.height:,}"
            raise ValueError(f"{size} is over the limit of {MAX_PIXELS:,} pixels. Shrink it")
        picture = ImageOps.exif_transpose(stored)
        if picture.mode.startswith("I"):  # 16 bits of grey, which Pillow would clip to white
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        if picture.has_transparency_data:
            white = Image.new("RGBA", picture.size, "white")
            picture = Image.alpha_composite(white, picture.convert("RGBA"))
        return picture.convert("RGB")


def size_within(width: int, height: int, max_pixels: int | None) -> tuple[int, int]:
    """The same shape, with at most so many pixels.

    >>> size_within(400, 100, 10_000), size_within(40, 10, 10_000)
    ((200, 50), (40, 10))
    """
    scale = min(1, math.sqrt(max_pixels / (width * height))) if max_pixels else 1
    return max(1, int(width * scale)), max(1, int(height * scale))


def run_processor(folder: str, picture: "Image", **options: bool) -> Mapping[str, Any]:
    """The output for a text that is nothing but this picture."""
    processor = saved_processor(folder)
    output: Mapping[str, Any] = processor(
        text=[processor.image_token],
        images=[[picture]],
        add_special_tokens=False,
        padding=False,
        images_kwargs={"return_tensors": "pt"},
        **options,
    )
    return output


@lru_cache(maxsize=4)
def saved_processor(folder: str) -> Any:
    """The one that `ImageRef.processor` names. Once it is loaded, threads may share it."""
    problem = "the processor that these rows were read with is gone: call load_samples again"
    with as_input_error(problem, OSError):
        reading = json.loads(Path(folder, READING).read_bytes())
    processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    if processor.image_processor.backend != reading["backend"]:  # They resize differently.
        load = transformers.AutoImageProcessor.from_pretrained
        processor.image_processor = load(folder, backend=reading["backend"])
    processor.tokenizer("")  # clears any truncation and padding, which would need a lock later
    images = processor.image_processor
    if reading["max_pixels"] and (tile := getattr(images, "max_image_size", None)):
        # SmolVLM's would enlarge every image again, to `size`, before it cuts that into tiles.
        tiles = max(1, math.isqrt(reading["max_pixels"]) // tile["longest_edge"])
        edge = min(images.size["longest_edge"], tiles * tile["longest_edge"])
        images.size = type(images.size)(longest_edge=edge)
    return processor


def token_types(ids: Ints, pixels: Sequence[Pixels]) -> dict[str, Ints]:
    """Which of these tokens belong to the images, if their processor tells its model that."""
    return {
        name: np.isin(ids, np.concatenate([each.marked[name] for each in pixels])).astype(np.int64)
        for name in (pixels[0].marked if pixels else ())
    }


def inputs_alone(ids: Ints, images: Sequence[ImageRef], read: Decode = decode) -> dict[str, Tensor]:
    """One sample by itself, as its processor would give it to the model."""
    pixels = list(map(read, images))
    per_token = {"input_ids": ids, **token_types(ids, pixels)}
    inputs = {name: torch.tensor(values)[None] for name, values in per_token.items()}
    return inputs | join([each.tensors for each in pixels])


def join(parts: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """The tensors of several images or samples as one batch, padded as processors pad them."""
    joined = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        tensors = [part[name] for part in parts if name in part]
        if len(shapes := {tuple(x.shape[1:]) for x in tensors}) > 1:
            if not all(x.keys() & {"image_sizes", "pixel_attention_mask"} for x in parts if x):
                raise InputError(
                    f"the samples' {name} have the shapes {sorted(shapes)}, and nothing would tell "
                    "the model of padding. Keep all that the processor returns."
                )
            tensors = [_padded(x, np.max(list(shapes), axis=0).tolist()) for x in tensors]
        joined[name] = torch.cat(tensors) if len(tensors) > 1 else tensors[0]
    return joined


def _padded(tensor: Tensor, shape: list[int]) -> Tensor:
    padded = tensor.new_zeros(len(tensor), *shape)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded
