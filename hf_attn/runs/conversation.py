"""Talking to a model or an adapter through its chat template."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase, TextStreamer, set_seed

from hf_attn.data.chat.template import TEMPLATE_ERRORS
from hf_attn.data.records import SURROGATE
from hf_attn.data.shapes.messages import Message
from hf_attn.errors import InputError, as_input_error
from hf_attn.runs import loading, stopping
from hf_attn.runs.settings import Values, run_settings, training_arguments
from hf_attn.runs.tokenizer import load_tokenizer, render
from hf_attn.training.rows import context_length


class Conversation:
    """Each reply sees all the turns before it."""

    def __init__(self, values: Values) -> None:
        self.limit, temperature = values["max_new_tokens"], values["temperature"]
        if self.limit < 1 or not (temperature or 0) >= 0:
            raise InputError("--max_new_tokens must be 1 or more, and --temperature 0 or more")
        self.run = loading.with_base_model(run_settings(values), either=True)
        args = training_arguments(values)
        self.tokenizer = load_tokenizer(self.run)
        self.model = loading.load_tuned(self.run, args, self.tokenizer)
        self.messages: list[Message] = []
        if values["system"] is not None:
            self.messages.append({"role": "system", "content": values["system"]})
        if not self.tokenizer.chat_template:
            warnings.warn(
                f"hf_attn: {self.run.model} has no chat template, so it continues your text.",
                stacklevel=1,
            )
        generation = self.model.generation_config
        for token in (
            self.tokenizer.eos_token_id,
            stopping.end_of_turn_id(self.tokenizer, self.run),
        ):
            stopping.stop_at(token, generation)
        self.stops = stopping.stops_of(generation)
        if temperature is not None:
            generation.do_sample, generation.temperature = temperature > 0, temperature or 1.0
        set_seed(args.seed)

    def reply(self, text: str, show: Callable[[str], None]) -> None:
        """Answer the user's next turn. `show` gets the answer piece by piece."""
        self.messages.append({"role": "user", "content": text})
        if any(SURROGATE.search(message["content"]) for message in self.messages):
            raise InputError(
                "the message is not UTF-8: check the terminal's or the file's encoding"
            )
        prompt = torch.tensor([self._prompt()], device=self.model.device)
        context = context_length(self.model.config.get_text_config())
        room = context - prompt.shape[1] if context else self.limit
        if room < 1 or not prompt.numel():
            raise InputError(
                f"the conversation has {prompt.shape[1]} tokens, and the model takes 1 to {context}"
            )
        streamer = _Streamer(self.tokenizer, self.stops, show)
        self.model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=min(self.limit, room),
            pad_token_id=self.tokenizer.pad_token_id or 0,  # unused, with one sequence
            streamer=streamer,
            num_beams=1,  # Several could not be shown as they are written.
        )
        self.messages.append({"role": "assistant", "content": streamer.text})

    def _prompt(self) -> list[int]:
        if not self.tokenizer.chat_template:
            return list(self.tokenizer.encode("".join(turn["content"] for turn in self.messages)))
        with as_input_error("the chat template refuses this (see --system)", *TEMPLATE_ERRORS):
            text = render(self.tokenizer, self.run, self.messages, prompt=True)
        return list(self.tokenizer.encode(text, add_special_tokens=False))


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
