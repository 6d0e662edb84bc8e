"""`ImageFeed`: what a step's images need of the model, and their decoding ahead of the step."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hf_attn.errors import UnsupportedError
from hf_attn.grids.positions import multimodal_position_ids
from hf_attn.models.capabilities import capabilities
from hf_attn.models.parts import model_parts, vision_tower
from hf_attn.packing import pixels
from hf_attn.packing.pixels import IMAGE_INPUTS, VIDEO_INPUTS, ImageRef, Pixels
from hf_attn.packing.sample import Sample
from hf_attn.planning.passes import GlobalBatch, Pass

THREADS = 4
# The methods by which a model runs its tower, and their inputs.
TOWER_CALLS = {"get_image_features": IMAGE_INPUTS, "get_video_features": VIDEO_INPUTS[:2]}


class ImageFeed:
    """Decodes a step's images in threads, each image once, and holds them until the next step's."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.sees_images = any(hasattr(type(x), "get_image_features") for x in model.modules())
        self.is_used = False  # Text is not worth looking ahead for.
        self._threads = ThreadPoolExecutor(THREADS, "hf_attn-images")
        self._decoding: dict[int, Future[Pixels]] = {}

    def start(self, batch: GlobalBatch, passes: Iterable[Pass]) -> None:
        """Begin on the images of these passes, and let go of all others."""
        images = {x.key: x for sample in batch.samples_in(passes) for x in sample.images}
        self.is_used = self.is_used or bool(images)
        for image in images.values():  # transformers' lazy imports are not safe in threads.
            pixels.saved_processor(image.processor)
        self._decoding = {
            key: self._decoding.get(key) or self._threads.submit(pixels.decode, image, self._dtype)
            for key, image in images.items()
        }

    def decode(self, image: ImageRef) -> Pixels:
        started = self._decoding.get(image.key)
        return started.result() if started else pixels.decode(image, self._dtype)

    def positioned(self, sample: Sample) -> Sample:
        """The sample with positions on several axes, if the model gives its images such."""
        if not sample.images or "image_grid_thw" not in self.decode(sample.images[0]).tensors:
            return sample
        inputs = pixels.inputs_alone(sample.ids, sample.images, self.decode)
        return replace(sample, positions=multimodal_position_ids(self.model, inputs).numpy())

    def idle_tower(
        self, batch: GlobalBatch, own: Pass, of_all_ranks: Iterable[Pass]
    ) -> Callable[[Tensor], Tensor] | None:
        """What makes this pass run a sharded tower as often as the other ranks' passes do.

        FSDP gathers the tower's weights and reduces its gradients on all ranks at once. So a rank
        with nothing to show it borrows an image, whose features add 0 to the text's embeddings.
        """
        everyone, calls = batch.samples_in(of_all_ranks), {}
        for method, names in TOWER_CALLS.items():
            lender = next((x for x in everyone if _has(x, names[0])), None)
            if lender and not any(_has(x, names[0]) for x in batch.samples_in([own])):
                given = self.decode(lender.images[0]).tensors if lender.images else lender.media
                calls[method] = {name: given[name] for name in names if name in given}
        return partial(self._run_tower, calls) if calls else None

    def _run_tower(self, calls: dict[str, dict[str, Tensor]], embeddings: Tensor) -> Tensor:
        """The same embeddings, now with the tower's backward pass behind them."""
        for method, inputs in calls.items():
            owner: Any = [x for x in self.model.modules() if hasattr(type(x), method)][-1]
            output = getattr(owner, method)(**send_to_device(inputs, embeddings.device))
            for x in tree_leaves([output.pooler_output, output.get("deepstack_features", [])]):
                embeddings = embeddings + x[:0].sum().to(embeddings)
        return embeddings

    @cached_property
    def _dtype(self) -> torch.dtype:
        """That of the weights that get the pixels, if this model's images can be packed."""
        root, can = model_parts(self.model)[0], capabilities(self.model)
        name = type(root).__name__
        if not self.sees_images:
            raise UnsupportedError(
                f"the data has images, and {name} has no vision tower. Load the model with "
                "AutoModelForImageTextToText."
            )
        if can.family is None:
            raise UnsupportedError(f"the images of {name} cannot be packed: {can.why_not_unpad}")
        return (vision_tower(root) or root).dtype


def tower_cost(model: nn.Module, products_per_token: int) -> float:
    """What the vision tower spends on one number of an image, in tokens of the decoder."""
    if (tower := vision_tower(model)) is None:
        return 0.0
    side = getattr(tower.config, "patch_size", None)
    patch = 3 * (side if isinstance(side, int) else 16) ** 2
    patch *= getattr(tower.config, "temporal_patch_size", 1)
    weights = list(tower.parameters())
    # Without a backward pass, it does about half of what the decoder does for each weight.
    share = 1 if any(weight.requires_grad for weight in weights) else 1 / 2
    return float(share * sum(map(torch.numel, weights)) / (patch * products_per_token))


def _has(sample: Sample, name: str) -> bool:
    return name in sample.media or (name == "pixel_values" and bool(sample.images))
