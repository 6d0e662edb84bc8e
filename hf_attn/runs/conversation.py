"""`hf-attn generate`: talking to a model or an adapter through its chat template."""

import warnings
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedTokenizerBase, TextStreamer, set_seed

from hf_attn.data.chat.generation import prompt_ids, stop_tokens
from hf_attn.data.chat.template import ANSWER, QUESTION, TEMPLATE_ERRORS
from hf_attn.data.shapes.messages import Message
from hf_attn.errors import InputError, as_input_error
from hf_attn.runs.base_model import GENERATION_CONFIG, BaseModel, on_device, stop_ids
from hf_attn.runs.config import RunConfig
from hf_attn.training.rows import context_length


class Dialogue:
    """Each reply sees all the turns before it."""

    def __init__(
        self,
        config: RunConfig,
        *,
        system: str | None,
        max_new_tokens: int,
        temperature: float | None,
    ) -> None:
        if max_new_tokens < 1 or not (temperature or 0) >= 0:
            raise InputError("--max_new_tokens must be 1 or more, and --temperature 0 or more")
        args, base = config.training_arguments(), BaseModel.open(config, may_be_adapter=True)
        self.tokenizer, self.variables = base.tokenizer, config.chat_template_kwargs or {}
        self.model, self.max_new_tokens = base.load(**on_device(config, args)), max_new_tokens
        self.messages: list[Message] = []
        if system is not None:
            self.messages.append({"role": "system", "content": system})
        if not self.tokenizer.chat_template:
            warnings.warn(
                f"hf_attn: {base.name} has no chat template, so it continues your text.",
                stacklevel=1,
            )
        self.generation = self.model.generation_config
        if base.adapter and (base.adapter.folder / GENERATION_CONFIG).exists():
            with as_input_error(
                f"cannot read the adapter {base.adapter.name}", OSError, ValueError
            ):
                self.generation = GenerationConfig.from_pretrained(base.adapter.folder)
        tags = (self.tokenizer.eos_token, *stop_tokens(self.tokenizer, self.variables))
        added = self.tokenizer.get_added_vocab()
        self.stops = [*stop_ids(vars(self.generation)), *(added[x] for x in tags if x in added)]
        if temperature is not None:
            self.generation.do_sample = temperature > 0
            self.generation.temperature = temperature or 1.0
        set_seed(args.seed)

    def reply(self, text: str, show: Callable[[str], None]) -> None:
        """Answer the user's next turn. `show` gets the answer piece by piece."""
        self.messages.append({"role": "user", "content": text})
        prompt = torch.tensor([self._prompt()], device=self.model.device)
        context = context_length(self.model.config.get_text_config())
        room = context - prompt.shape[1] if context else self.max_new_tokens
        if room < 1 or not prompt.numel():
            raise InputError(
                f"the conversation has {prompt.shape[1]} tokens, and the model takes 1 to {context}"
            )
        self.generation.update(
            max_new_tokens=min(self.max_new_tokens, room),
            eos_token_id=self.stops or None,
            pad_token_id=self.tokenizer.pad_token_id or 0,  # unused, with one sequence
            num_beams=1,  # Several could not be shown as they are written.
        )
        streamer = _Streamer(self.tokenizer, self.stops, show)
        self.model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            generation_config=self.generation,
            streamer=streamer,
        )
        self.messages.append({"role": "assistant", "content": self._content(streamer.text)})

    def _prompt(self) -> list[int]:
        with as_input_error("the message is not UTF-8: check its encoding", UnicodeError):
            text = "".join(turn["content"] for turn in self.messages).encode().decode()
        if not self.tokenizer.chat_template:
            return list(self.tokenizer.encode(text))
        return prompt_ids(self.tokenizer, self.messages, variables=self.variables)

    def _content(self, reply: str) -> str:
        """The reply without the frame that the template puts around it, such as a channel's name.

        One that was cut short before that frame has no content.
        """
        opening = ""
        with suppress(*TEMPLATE_ERRORS):
            prompt = self._render([*self.messages[:-1], QUESTION], add_generation_prompt=True)
            whole = self._render([*self.messages[:-1], QUESTION, ANSWER])
            opening = whole[len(prompt) :].rpartition(ANSWER["content"])[0].strip()
        content = reply.rpartition(opening)[2] if opening else reply
        with suppress(*TEMPLATE_ERRORS):
            self._render([*self.messages, {"role": "assistant", "content": content}])
            return content
        return "" if self.tokenizer.chat_template else content

    def _render(self, messages: list[Message], **options: object) -> str:
        options |= {**self.variables, "tokenize": False}
        return str(self.tokenizer.apply_chat_template(messages, **options))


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
