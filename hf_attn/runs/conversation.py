"""`hf-attn generate`: talking to a model or an adapter through its chat template."""

import json
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedTokenizerBase, TextStreamer, set_seed

from hf_attn.data.chat.targets import TargetFinder
from hf_attn.data.chat.template import ANSWER, QUESTION, ChatTemplate, stop_tokens
from hf_attn.data.images import ImageReader, LazyProcessor
from hf_attn.data.records import Report
from hf_attn.data.shapes.messages import IMAGE_MARK, Message, Tool, to_tools
from hf_attn.data.tokenise import tokens_of
from hf_attn.errors import InputError, as_input_error
from hf_attn.packing.pixels import ImageRef, decode, inputs_alone
from hf_attn.patches.experts import keep_routed
from hf_attn.runs.base_model import GENERATION_CONFIG, BaseModel, on_device, stop_ids
from hf_attn.runs.config import RunConfig
from hf_attn.training.rows import context_length


class Dialogue:
    """Each reply sees all the turns before it. The `images` come with the first question."""

    def __init__(
        self,
        config: RunConfig,
        *,
        system: str | None,
        max_new_tokens: int,
        temperature: float | None,
        tools: Path | None = None,
        images: Sequence[Path] = (),
    ) -> None:
        if max_new_tokens < 1 or not (temperature or 0) >= 0:
            raise InputError("--max_new_tokens must be 1 or more, and --temperature 0 or more")
        args, base = config.training_arguments(), BaseModel.open(config, may_be_adapter=True)
        self.tokenizer, self.variables = base.tokenizer, config.chat_template_kwargs or {}
        self.messages: list[Message] = []
        if system is not None:
            self.messages.append({"role": "system", "content": system})
        if not self.tokenizer.chat_template:
            warnings.warn(
                f"hf_attn: {base.name} has no chat template, so it continues your text.",
                stacklevel=1,
            )
        self.template = ChatTemplate(self.tokenizer, self.variables)
        self.tools = _read_tools(tools, self.template) if tools else None
        self.image_reader, self.images = None, []
        if images:
            processor = base.preprocessor
            if not isinstance(processor, LazyProcessor):
                raise InputError(f"--image needs a model that sees images, unlike {base.name}")
            self.image_reader = ImageReader(processor, config.max_pixels, self.variables)
            content, files = IMAGE_MARK * len(images), list(map(str, images))
            shown = {"role": "user", "content": content, "images": files}
            self.images = self.image_reader.read([shown], Path(), Report())[1]
        self.model, self.max_new_tokens = base.load(**on_device(config, args)), max_new_tokens
        self.generation = prepare_to_generate(self.model, base, self.template)
        if temperature is not None:
            self.generation.do_sample = temperature > 0
            self.generation.temperature = temperature or 1.0
        set_seed(args.seed)

    def reply(self, text: str, show: Callable[[str], None]) -> None:
        """Answer the user's next turn. `show` gets the answer piece by piece."""
        question: Message = {"role": "user", "content": text}
        if self.images and not any("images" in message for message in self.messages):
            marked = IMAGE_MARK * len(self.images) + text.replace(IMAGE_MARK, "")
            question |= {"content": marked, "images": len(self.images)}
        self.messages.append(question)
        inputs = prompt_inputs(self.model, *self._prompt())
        prompt = inputs["input_ids"]
        context = context_length(self.model.config.get_text_config())
        room = context - prompt.shape[1] if context else self.max_new_tokens
        if room < 1 or not prompt.numel():
            raise InputError(
                f"the conversation has {prompt.shape[1]} tokens, and the model takes 1 to {context}"
            )
        self.generation.max_new_tokens = min(self.max_new_tokens, room)
        streamer = _Streamer(self.tokenizer, self.generation.eos_token_id or [], show)
        self.model.generate(**inputs, generation_config=self.generation, streamer=streamer)
        reply = {"role": "assistant", "content": content_of(streamer.text, self.template)}
        if self.tokenizer.chat_template and not self.template.trial(QUESTION, reply):
            reply["content"] = ""  # It was cut short inside a frame, which the template refuses.
        self.messages.append(reply)

    def _prompt(self) -> tuple[list[int], list[ImageRef]]:
        with as_input_error("the message is not UTF-8: check its encoding", UnicodeError):
            text = "".join(turn["content"] for turn in self.messages).encode().decode()
        if reader := self.image_reader:
            prompt = reader.expanded(reader.finder.prompt(self.messages, self.tools), self.images)
        elif self.tokenizer.chat_template:
            prompt = TargetFinder(self.tokenizer, self.variables).prompt(self.messages, self.tools)
        else:
            return list(self.tokenizer.encode(text)), []
        ids, _, images = next(tokens_of([prompt], self.tokenizer))
        return ids, images


def prompt_inputs(model: Any, ids: list[int], images: Sequence[ImageRef]) -> dict[str, Tensor]:
    """What `generate` takes for one prompt."""
    inputs = inputs_alone(np.array(ids, np.int64), images, partial(decode, dtype=model.dtype))
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    return {name: tensor.to(model.device) for name, tensor in inputs.items()}


def prepare_to_generate(model: Any, base: BaseModel, template: ChatTemplate) -> GenerationConfig:
    """Returns the adapter's settings or else the model's, with every token that ends a reply."""
    keep_routed(model)  # or peft would copy all experts for each token
    settings: GenerationConfig = model.generation_config
    if base.adapter and (base.adapter.folder / GENERATION_CONFIG).exists():
        with as_input_error(f"cannot read the adapter {base.adapter.name}", OSError, ValueError):
            settings = GenerationConfig.from_pretrained(base.adapter.folder)
    tokenizer, added = base.tokenizer, base.tokenizer.get_added_vocab()
    tags = (tokenizer.eos_token, *stop_tokens(tokenizer, template.variables))
    stops = [*stop_ids(vars(settings)), *(added[tag] for tag in tags if tag in added)]
    # Padding only follows a stop, and the tokenizer's own may have no embedding.
    settings.eos_token_id, settings.pad_token_id = stops or None, 0
    # One reply at a time, as tokens alone, and ended by a token.
    settings.num_beams = settings.num_return_sequences = 1
    settings.return_dict_in_generate = False
    settings.stop_strings = model.generation_config.stop_strings = None
    # A config that was written for vLLM says "greedy" and "no limit" in these ways.
    if settings.temperature == 0:
        settings.do_sample, settings.temperature = False, 1.0
    if settings.top_k == -1:
        settings.top_k = 0
    return settings


def content_of(reply: str, template: ChatTemplate) -> str:
    """A reply without what the template itself writes before one, such as a channel's name."""
    trial = template.trial(QUESTION, ANSWER).partition(QUESTION["content"])[2]
    opening = trial.partition(ANSWER["content"])[0].removeprefix(template.generation_prompt).strip()
    return reply.rpartition(opening)[2] if opening else reply


def _read_tools(file: Path, template: ChatTemplate) -> list[Tool]:
    with as_input_error(f"--tools {file} must be a JSON list of tools", OSError, ValueError):
        tools = to_tools(json.loads(file.read_bytes()))
    if not tools:
        raise InputError(f"--tools {file} lists no tool")
    if not template.tokenizer.chat_template or "tools" not in template.words:
        raise InputError("the chat template shows no tools. Give one that does: --chat_template")
    return tools


class _Streamer(TextStreamer):
    """Hands on the reply's text. Only the token that ends it is left out."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, stops: list[int], show: Callable[[str], None]
    ) -> None:
        super().__init__(tokenizer, skip_prompt=True)
        self.stops, self.show, self.text = stops, show, ""

    def put(self, value: Tensor) -> None:
        if self.next_tokens_are_prompt or value.item() not in self.stops:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        self.show(text)
