"""Tiny checkpoints with everything switched on that the real ones use, and samples for them."""

import tempfile
from functools import cache

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    FalconModel,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from hf_attn import patch
from hf_attn.checks.tiny import random_model
from hf_attn.models.parts import model_parts
from tests.helpers import assert_same, assert_same_gradients, tiny_config

# A type of each kind that the patch repacks. `make sweep` has the others.
KINDS = """
    cohere2 deepseek_v3 diffllama falcon gemma2 gemma3 gemma3_text gemma4 gemma4_text gpt2 gpt_oss
    granitemoe hrm_text llama llama4 llama4_text minicpm3 ministral3 mistral3 mistral_large4 mixtral
    opt qwen2_5_vl qwen2_moe qwen3 qwen3_5 qwen3_5_moe_text qwen3_next qwen3_vl qwen4_text stablelm
    """.split()
if not FalconModel._can_set_attn_implementation():  # In 5.17 it has attention classes of its own.
    KINDS.remove("falcon")
LOADABLE = [
    name
    for name in KINDS
    if name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
]
IMAGE, VIDEO, START, END = range(120, 124)
PER_TOKEN = ("input_ids", "mm_token_type_ids", "token_type_ids")

_QWEN3_TOWER = {"out_hidden_size": 64, "num_position_embeddings": 16}
_DEEPSTACK = {**_QWEN3_TOWER, "deepstack_visual_indexes": [0]}
QWEN_TOWERS = {
    "qwen2_vl": {"embed_dim": 32},
    # Windows of 4 x 4 patches in the first layer, whole frames in the second.
    "qwen2_5_vl": {"out_hidden_size": 64, "window_size": 8, "fullatt_block_indexes": [1]},
    "qwen3_vl": _DEEPSTACK,
    "qwen3_vl_moe": _DEEPSTACK,
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"], _QWEN3_TOWER),
}
# In each of these an image is 8 x 8 pixels, and four tokens.
OTHER_TOWERS = {
    "gemma3": {"image_size": 8},
    "gemma4": {"pooling_kernel_size": 2, "position_embedding_size": 8},
    "gemma4_unified": {"pooling_kernel_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32},
    "llama4": {
        "image_size": 8,
        "intermediate_size": 256,
        **dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 32),
    },
    "mistral3": {"image_size": 8},
    "mistral_large4": {"image_size": 8},
}
_GEMMA4 = {
    "final_logit_softcapping": 2.0,
    "use_bidirectional_attention": "vision",
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "per_layer_config": {layer: {"head_dim": 32} for layer in (1, 3)},
}
_N_GRAMS = {"ple_layer_ids": [2], "ngram_vocab_size_base": 50, "ple_embed_dim": 32}
_N_GRAMS |= {"heads_per_ngram": 2, "split_ngram_parts": 2, "eos_token_id": 9}
_N_GRAMS |= {"number_of_conv_states": 3}
TEXT = {
    "gemma3_text": {"final_logit_softcapping": 2.0},  # which the composite's own forward ignores
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "qwen4_moe_text": _N_GRAMS,
    "qwen4_exp_text": _N_GRAMS,
}


def full_config(family):
    settings = tiny_config(family).to_dict()
    text = settings.get("text_config", settings)
    text.update(TEXT.get(text["model_type"], {}))
    if family in QWEN_TOWERS:
        settings["vision_config"].update(patch_size=2, **QWEN_TOWERS[family])
        settings.update(video_token_id=VIDEO, vision_start_token_id=START, vision_end_token_id=END)
    elif family in OTHER_TOWERS:
        vision = settings["vision_config"]
        if vision is None:
            default = type(tiny_config(family)).sub_configs["vision_config"]().model_type
            vision = tiny_config(default).to_dict()
        settings["vision_config"] = {**vision, "patch_size": 2, **OTHER_TOWERS[family]}
        settings.update({"mm_tokens_per_image": 4} if family == "gemma3" else {})
    for name in settings.keys() & {"image_token_id", "image_token_index"}:
        settings[name] = IMAGE
    return AutoConfig.for_model(**settings)


def auto_class(config):
    composite = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if composite else AutoModelForCausalLM


@cache
def _saved(family):
    folder, config = tempfile.TemporaryDirectory(), full_config(family)
    random_model(config, "eager", auto_class(config)).save_pretrained(folder.name)
    return folder, auto_class(config)


def load(family, **settings):
    """As a user does it: from a checkpoint, with its vision tower, and then in training mode."""
    folder, auto = _saved(family)
    return auto.from_pretrained(folder.name, **settings).train()


def loaded_pair(family, **options):
    """The model patched, and stock with eager attention."""
    return patch(load(family), **options), load(family, attn_implementation="eager")


def processed(family, content):
    """What the family's processor would return.

    In `content` a number is that much text, a pair is an image's height and width in patches, and
    a triple is a video's frames, height and width.
    """
    ids, grids = [], {IMAGE: [], VIDEO: []}
    for item in content:
        if isinstance(item, int):
            ids += torch.randint(3, 100, (item,)).tolist()
            continue
        token, (frames, height, width) = (IMAGE, (1, *item)) if len(item) == 2 else (VIDEO, item)
        grids[token].append([frames, height, width])
        frame = [token] * (height * width // 4)
        if family.startswith("qwen2"):
            ids += [START, *frame * frames, END]
        else:  # Later models mark off each frame.
            ids += [START, *frame, END] * frames
    ids = torch.tensor([ids])
    if family not in QWEN_TOWERS:
        return {"input_ids": ids, **_square_images(family, ids, len(grids[IMAGE]))}
    sample = {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE) + 2 * (ids == VIDEO)}
    for token, pixels, key in (
        (IMAGE, "pixel_values", "image_grid_thw"),
        (VIDEO, "pixel_values_videos", "video_grid_thw"),
    ):
        if grids[token]:
            sample[key] = torch.tensor(grids[token])
            sample[pixels] = torch.randn(int(sample[key].prod(1).sum()), 24)
    if grids[VIDEO] and family == "qwen2_5_vl":
        sample["second_per_grid_ts"] = 1.5 + torch.arange(len(grids[VIDEO]))
    return sample


def _square_images(family, ids, count):
    marks = "token_type_ids" if family == "gemma3" else "mm_token_type_ids"
    sample = {marks: (ids == IMAGE).long()} if family.startswith("gemma") else {}
    if not count:
        return sample
    if family.startswith("gemma4"):  # whose processor cuts the patches
        side, values = (2, 48) if family == "gemma4_unified" else (4, 12)
        places = torch.cartesian_prod(torch.arange(side), torch.arange(side)).expand(count, -1, 2)
        pixels = torch.rand(count, side * side, values)
        return {**sample, "pixel_values": pixels, "image_position_ids": places}
    sizes = {"image_sizes": torch.full((count, 2), 8)} if family.startswith("mistral") else {}
    return {**sample, **sizes, "pixel_values": torch.randn(count, 3, 8, 8)}


def padded(samples, side):
    batch = {}
    for key in {key for sample in samples for key in sample}:
        values = [sample[key] for sample in samples if key in sample]
        if key in PER_TOKEN:
            batch[key] = pad_sequence([x[0] for x in values], True, padding_side=side)
        else:
            batch[key] = torch.cat(values)
    return {**batch, "attention_mask": (batch["input_ids"] > 0).long()}


def with_labels(batch):
    """Every token of a padded batch but each sample's first becomes a target."""
    follows = F.pad(batch["attention_mask"], (1, -1)) * batch["attention_mask"]
    return {**batch, "labels": batch["input_ids"].masked_fill(follows == 0, -100)}


def loss_alone(eager, samples):
    """The mean over all tokens but the samples' first, with each sample alone."""
    logits = [eager(**sample, use_cache=False).logits[0, :-1] for sample in samples]
    targets = [sample["input_ids"][0, 1:] for sample in samples]
    return F.cross_entropy(torch.cat(logits), torch.cat(targets))


def assert_trains_as_alone(model, output, eager, samples):
    """The loss of `output` is fused, and it and its gradients are those of each sample alone."""
    assert not isinstance(output.logits, torch.Tensor)
    expected = loss_alone(eager, samples)
    assert_same(output.loss, expected, 1e-5)
    for each, loss in ((model, output.loss), (eager, expected)):
        each.zero_grad()
        loss.backward()
    assert_same_gradients(model, eager)


def tokens_computed(model):
    """A list that gains the number of tokens in each call of the decoder's first layer."""
    counts = []

    def count(_, args, kwargs):
        counts.append((args[0] if args else kwargs["hidden_states"]).shape[:2].numel())

    model_parts(model)[1].layers[0].register_forward_pre_hook(count, with_kwargs=True)
    return counts
