"""Tiny models with their processors, chats about pictures, and each chat alone as the oracle."""

import json
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from PIL import Image

from hf_attn.checks.tiny import random_model
from tests.data.support import byte_tokenizer
from tests.models.support import full_config

FAMILIES = "idefics3 smolvlm gemma3 gemma4 llama4 mistral3 qwen2_5_vl qwen3_vl qwen3_5".split()
WITHOUT_TORCHVISION = ("idefics3", "gemma3")
SIZES = {"a": (16, 12), "b": (16, 12), "c": (8, 16), "d": (8, 8)}  # a and b get the same tokens
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _tokenizer(*tokens, **named):
    plain = byte_tokenizer(TEMPLATE)
    plain.add_tokens([*tokens, *named.values()], special_tokens=True)
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=plain.backend_tokenizer,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        extra_special_tokens=named,
    )


def _processor(family):
    """The processor, what its template writes for an image, and the token that features replace."""
    if family in ("idefics3", "smolvlm"):
        tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
        tokenizer = _tokenizer("<global-img>", "<fake_token_around_image>", "<image>", *tiles)
        sizes = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 8}}
        if family == "idefics3":
            made = tf.Idefics3Processor(tf.Idefics3ImageProcessorPil(**sizes), tokenizer, 4)
        else:
            images, videos = tf.SmolVLMImageProcessor(**sizes), tf.SmolVLMVideoProcessor()
            made = tf.SmolVLMProcessor(images, tokenizer, videos, 4)
        return made, "<image>", "<image>"
    if family == "gemma3":
        tokenizer = _tokenizer(boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
        images = tf.Gemma3ImageProcessorPil(size={"height": 8, "width": 8})
        return tf.Gemma3Processor(images, tokenizer, image_seq_length=16), "<boi>", "<soft>"
    if family == "gemma4":
        names = "boi eoi boa eoa audio".split()
        tokenizer = _tokenizer(image_token="<soft>", **{f"{x}_token": f"<{x}>" for x in names})
        images = tf.Gemma4ImageProcessor(patch_size=2, pooling_kernel_size=2, max_soft_tokens=70)
        others = tf.Gemma4AudioFeatureExtractor(), images, tokenizer, tf.Gemma4VideoProcessor()
        return tf.Gemma4Processor(*others), "<soft>", "<soft>"
    if family == "llama4":
        names = "image image_start image_end patch tile_x_separator tile_y_separator".split()
        tokenizer = _tokenizer(*(f"<|{name}|>" for name in names))
        images = tf.Llama4ImageProcessor(size={"height": 8, "width": 8}, max_patches=4)
        return tf.Llama4Processor(images, tokenizer, patch_size=2), "<|image|>", "<|patch|>"
    if family == "mistral3":
        tokenizer = _tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
        images = tf.PixtralImageProcessor(size={"longest_edge": 16}, patch_size=2)
        return tf.PixtralProcessor(images, tokenizer, 2, 2), "[IMG]", "[IMG]"
    names = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
    images = tf.Qwen2VLImageProcessor(size={"shortest_edge": 16, "longest_edge": 256}, patch_size=2)
    kind = "Qwen2_5_VL" if family == "qwen2_5_vl" else "Qwen3VL"
    videos = tf.Qwen2VLVideoProcessor() if family == "qwen2_5_vl" else tf.Qwen3VLVideoProcessor()
    made = getattr(tf, f"{kind}Processor")(images, _tokenizer(*names, "<|video_pad|>"), videos)
    return made, "".join(names), names[1]


def _config(family, tokenizer, token):
    settings = full_config(family).to_dict()
    text, tower = settings["text_config"], settings["vision_config"]
    text.update(vocab_size=384, max_position_embeddings=1024)
    if family in ("idefics3", "smolvlm"):
        tower.update(image_size=8, patch_size=2)
        settings.update(scale_factor=2)
    elif family == "gemma3":  # an image that is longer than the window
        settings.update(mm_tokens_per_image=16)
    elif family == "gemma4":
        tower.update(position_embedding_size=64)
        text.update(vocab_size_per_layer_input=384)
    elif family == "mistral3":
        tower.update(image_size=16)
    for name in settings.keys() & {"image_token_id", "image_token_index"}:
        settings[name] = tokenizer.convert_tokens_to_ids(token)
    for name in settings.keys() & {"video_token_id", "audio_token_id"}:
        settings[name] = 383
    return tf.AutoConfig.for_model(**settings)


@cache
def _saved(family):
    folder, (processor, written, token) = tempfile.TemporaryDirectory(), _processor(family)
    processor.chat_template = TEMPLATE.replace("IMAGE", written)
    processor.save_pretrained(folder.name)
    config = _config(family, processor.tokenizer, token)
    random_model(config, "eager", tf.AutoModelForImageTextToText).save_pretrained(folder.name)
    return folder


def checkpoint(family="idefics3"):
    if family not in WITHOUT_TORCHVISION:
        pytest.importorskip("torchvision")
    if family == "smolvlm":
        pytest.importorskip("num2words")
    return _saved(family).name


@cache
def processor_of(family="idefics3"):
    return tf.AutoProcessor.from_pretrained(checkpoint(family))


def load(folder, **options):
    return tf.AutoModelForImageTextToText.from_pretrained(folder, **options)


def eager(folder):
    return load(folder, attn_implementation="eager")


def picture(name):
    noise = np.random.default_rng(ord(name)).integers(0, 256, (*SIZES[name][::-1], 3), np.uint8)
    return Image.fromarray(noise)


def chat(*turns):
    """Turns of the user and the assistant. In them, `{a}` stands for the picture of that name."""

    def parts(turn):
        pieces = turn.replace("}", "{").split("{")
        return [
            {"type": "image", "image": f"{x}.png"} if n % 2 else {"type": "text", "text": x}
            for n, x in enumerate(pieces)
            if x
        ]

    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": parts(turn)} for n, turn in enumerate(turns)]


CHATS = [
    chat("{a}What?", "Noise."),
    chat("{b}What?", "More."),
    chat("Hello?", "Hello."),
    chat("{a}Which colour?", "All."),
    chat("{a}or {c}?", "Both.", "And {d}", "No."),
    chat("See {c}", "Seen."),
]


def write(folder, rows):
    """A file of these records or chats, with all the pictures beside it."""
    for name in SIZES:
        picture(name).save(Path(folder, f"{name}.png"))
    records = (row if isinstance(row, dict) else {"messages": row} for row in rows)
    (file := Path(folder, "chats.jsonl")).write_text("\n".join(map(json.dumps, records)))
    return str(file)


def alone(processor, messages, *, prompt=False):
    """What the processor itself makes of a chat."""
    names = [part["image"][0] for x in messages for part in x["content"] if "image" in part]
    text = processor.apply_chat_template(messages, add_generation_prompt=prompt)
    images = [list(map(picture, names))] if names else None
    return processor(text=text, images=images, add_special_tokens=False, return_tensors="pt").to(
        torch.float32
    )


def labels_alone(processor, messages):
    """The replies with their end tokens."""
    ids = alone(processor, messages).input_ids[0]
    labels = torch.full_like(ids, -100)
    for reply in range(1, len(messages), 2):
        start = alone(processor, messages[:reply], prompt=True).input_ids.shape[1]
        stop = alone(processor, messages[: reply + 1]).input_ids.shape[1] - 1
        labels[start:stop] = ids[start:stop]
    return labels


def logits_alone(model, processor, chats):
    return torch.cat([model(**alone(processor, x), use_cache=False).logits[0] for x in chats])


def loss_alone(model, processor, chats, reduction="mean"):
    labels = torch.cat([labels_alone(processor, messages) for messages in chats])
    logits = logits_alone(model, processor, chats)
    return F.cross_entropy(logits[:-1], labels[1:], reduction=reduction)


def assert_stepped(after, before):
    """`after` has the weights of `before`, less their gradients."""
    learnt = {name: x for name, x in before.named_parameters() if x.grad is not None}
    floor = 1e-3 * max(x.grad.abs().max() for x in learnt.values())
    for name, weight in before.named_parameters():
        grad = weight.grad if name in learnt else torch.zeros_like(weight)
        error = (weight - after[name] - grad).abs().max()
        assert error < 2e-3 * max(grad.abs().max(), floor) + 1e-6, name
