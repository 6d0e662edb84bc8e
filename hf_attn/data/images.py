"""A record's images: where they stand, whether they can be read, and the tokens that each gets.

A message with images has an `IMAGE_MARK` in its content for each, and lists them under `images`.
"""

import base64
import hashlib
import io
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from urllib.parse import unquote, urlparse

import transformers
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from hf_attn.data.chat.targets import SampleText, TargetFinder
from hf_attn.data.records import JsonObject, Record, Report, cache_folder, is_blank, is_null, parsed
from hf_attn.data.shapes.columns import Columns
from hf_attn.data.shapes.conversations import Conversation
from hf_attn.data.shapes.messages import IMAGE_MARK, Message
from hf_attn.errors import InputError, UnsupportedError, as_input_error
from hf_attn.packing import pixels
from hf_attn.packing.pixels import ImageRef

MAX_BYTES = 2**28  # of an image's file
NEEDS_EXTRA = "Images need Pillow, and most processors torchvision: pip install 'hf-attn[vision]'"
COLUMN = re.compile(r"(image|img)s?(_(url|path|file)s?)?")
PLACEHOLDER = "<image>"
FILE_NAME = re.compile(r"(?is)data:image/.*|[^\n]{1,300}\.(png|jpe?g|webp|gif|bmp|tiff?|avif)")
# The keys under which a part or a cell holds its image, with the content before a mere name.
ENCODED = ("base64", "data")
HOLDERS = "bytes base64 data image image_url source inline_data inlineData url path value".split()
BASE64 = re.compile(r"data:[^,]{0,100};base64,|(?=(/9j/|iVBORw0K|R0lGOD|UklGR)[\w+/=\s]{30,}\Z)")


@dataclass(frozen=True, kw_only=True)
class LazyProcessor:
    """A tokenizer, and the way to its processor, which data without images never needs.

    `identity` changes whenever the processor's settings do.
    """

    tokenizer: PreTrainedTokenizerBase
    load: Callable[[], Any]
    identity: str

    @classmethod
    def of(cls, processor: Any) -> "LazyProcessor":
        tokenizer, images = copy(processor.tokenizer), getattr(processor, "image_processor", None)
        tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
        identity = f"{type(images).__name__} {processor.to_json_string()}"
        return cls(tokenizer=tokenizer, load=partial(copy, processor), identity=identity)


class ReadImage(NamedTuple):
    """An image that can be decoded, and the text that stands for it."""

    ref: ImageRef
    text: str


class ImageReader:
    """Reads images for one processor. `finder` is for the conversations that have any."""

    def __init__(
        self, source: LazyProcessor, max_pixels: int | None, variables: Mapping[str, object]
    ) -> None:
        self.source, self.max_pixels, self.variables = source, max_pixels, variables
        self._by_checksum: dict[str, ReadImage] = {}
        self._by_size: dict[tuple[int, int], tuple[int, str]] = {}

    @cached_property
    def key(self) -> str:
        """What differs between readers that would make other tokens or pixels of an image."""
        tokens = sorted(self.source.tokenizer.get_added_vocab().items())
        libraries = transformers.__version__, bool(find_spec("torchvision"))
        parts = [self.source.identity, self.max_pixels, tokens, libraries]
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]

    @cached_property
    def processor(self) -> Any:
        if not find_spec("PIL"):
            raise UnsupportedError(NEEDS_EXTRA)
        processor = self.source.load()
        replaces = getattr(type(processor), "replace_image_token", None)
        if replaces in (None, ProcessorMixin.replace_image_token):
            raise self._unsupported("it does not say which tokens stand for an image")
        processor.tokenizer = self.source.tokenizer
        return processor

    @cached_property
    def finder(self) -> TargetFinder:
        """Some checkpoints give their tokenizer a template for text alone."""
        tokenizer = copy(self.source.tokenizer)
        if "image" not in str(tokenizer.chat_template).lower():
            tokenizer.chat_template = self.processor.chat_template or tokenizer.chat_template
        if not tokenizer.chat_template:
            raise UnsupportedError("images need a chat template. Give one with --chat_template.")
        return TargetFinder(tokenizer, self.variables)

    def samples(
        self, chat: Conversation, column: list[Any], record: Record, train_on: str, report: Report
    ) -> list[SampleText]:
        """Those of a record's chat, with the images in its messages and in its `column`."""
        messages, images = self.read(_with_images(chat.messages, column), record.folder, report)
        note = partial(report.add, where=record.where)
        texts = self.finder.samples(chat._replace(messages=messages, as_text=None), train_on, note)
        return [self.expanded(text, images) for text in texts]

    def read(
        self, messages: list[Message], folder: Path, report: Report
    ) -> tuple[list[Message], list[ReadImage]]:
        """The messages with counts in place of their images, and those in order.

        The `report` notes the files that the result rests on.
        """
        report.rest_on(self._folder / pixels.READING)
        given = (image for message in messages for image in message.get("images", ()))
        images = [self._read(image, folder, report) for image in given]
        counted = [x | {"images": len(x["images"])} if "images" in x else x for x in messages]
        text = self.finder.template.render(list(map(self.finder.prepared, counted)))
        if (shown := text.count(token := self.processor.image_token)) != len(images):
            raise InputError(
                f"the chat template writes {shown} of {token} for {len(images)} images. Move the "
                "images to the user's messages, or use a --chat_template that shows them."
            )
        return counted, images

    def expanded(self, sample: SampleText, images: Sequence[ReadImage]) -> SampleText:
        """The sample with each image's own text. One of a conversation's start may lack some."""
        token = self.processor.image_token
        text, *rest = sample.text.split(token)
        targets, placed = sample.targets, []
        for (ref, own), after in zip(images, rest, strict=False):
            start, growth = len(text), len(own) - len(token)
            targets = targets and [
                (low + growth * (low > start), high + growth * (high > start))
                for low, high in targets
            ]
            placed.append((ref, (start, start + len(own))))
            text += own + after
        return replace(sample, text=text, targets=targets, images=placed)

    def _read(self, image: Any, folder: Path, report: Report) -> ReadImage:
        if hasattr(image, "getexif"):  # one of Pillow's, from a stream or a transform
            image.save(stored := io.BytesIO(), "TIFF", exif=image.getexif(), compression="tiff_lzw")
            image = stored.getvalue()
        if isinstance(found := _file_or_content(image, folder), Path):
            path, name = found.absolute(), str(found)
            with as_input_error(f"cannot read the image {name:.300}", OSError, ValueError):
                report.rest_on(path)
                if not path.is_file():
                    raise ValueError(
                        "there is no such file. Paths start from the data file's folder"
                    )
                if path.stat().st_size > MAX_BYTES:
                    raise ValueError(f"it is over the limit of {MAX_BYTES:,} bytes. Shrink it")
                content = path.read_bytes()
        else:
            content, name = found, "that the row holds"
        checksum = hashlib.sha256(content).hexdigest()
        if checksum not in self._by_checksum:
            self._by_checksum[checksum] = self._measure(content, checksum, name)
        if not isinstance(found, Path):  # It needs a file of its own, to be read when it is due.
            path = cache_folder("images") / checksum
            if not (path.is_file() and path.read_bytes() == content):
                _write_whole(path, lambda unfinished: unfinished.write_bytes(content))
            report.rest_on(path)
        ref, text = self._by_checksum[checksum]
        return ReadImage(ref._replace(path=str(path)), text)

    def _measure(self, content: bytes, checksum: str, name: str) -> ReadImage:
        """All of it is decoded, so that damage shows now. Its tokens follow from its size."""
        picture = pixels.open_picture(content, name)
        size = pixels.size_within(*picture.size, self.max_pixels)
        if size not in self._by_size:
            with as_input_error(f"the processor refuses the image {name}", ValueError):
                self._by_size[size] = self._try_processor(picture.resize(size))
        values, text = self._by_size[size]
        return ReadImage(ImageRef("", checksum, *size, values, str(self._folder)), text)

    def _try_processor(self, picture: Any) -> tuple[int, str]:
        asked = {"return_text_replacement_offsets": True}
        output = dict(pixels.run_processor(str(self._folder), picture, **asked))
        replacements = output.pop("text_replacement_offsets", [[]])[0]
        text = "".join(each["replacement"] for each in replacements)
        ids = self.finder.escaper.encode([text])[0][0]
        if list(output.pop("input_ids")[0]) != ids:
            raise self._unsupported("it changes more of a text than the image's token")
        if unknown := output.keys() - {"attention_mask", *pixels.IMAGE_INPUTS, *pixels.TOKEN_TYPES}:
            raise self._unsupported(f"hf_attn cannot pack its {', '.join(sorted(unknown))}")
        return output["pixel_values"].numel(), text

    @cached_property
    def _folder(self) -> Path:
        """Where the processor is saved, so that whoever gets a row can make its pixels."""
        processor, folder = self.processor, cache_folder("processors") / self.key

        def save(unfinished: Path) -> None:
            processor.save_pretrained(unfinished)
            reading = {"backend": processor.image_processor.backend, "max_pixels": self.max_pixels}
            (unfinished / pixels.READING).write_text(json.dumps(reading))

        if not folder.exists():
            _write_whole(folder, save)
        return folder

    def _unsupported(self, reason: str) -> UnsupportedError:
        return UnsupportedError(f"this model's processor is not supported, as {reason}.")


def _write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """Other processes may write the same file or folder at the same time."""
    with TemporaryDirectory(dir=path.parent) as scratch:
        write(unfinished := Path(scratch, path.name))
        with suppress(*[OSError] * unfinished.is_dir()):  # A folder that is there stays.
            unfinished.replace(path)


def pop_column(fields: JsonObject) -> tuple[str, list[Any]]:
    """The name of the record's column of images, and those. It is removed from `fields`."""
    cells = {name: fields.pop(name) for name in list(filter(COLUMN.fullmatch, fields))}
    names = [name for name, cell in cells.items() if not is_blank(cell)]
    if len(names) > 1:
        raise InputError(
            f"{names[0]} and {names[1]} both hold images. Leave one out: --columns {names[1]}="
        )
    name, cell = (names[0], cells[names[0]]) if names else ("images", [])
    if isinstance(cell, str) and cell.startswith("[") and cell.rstrip().endswith("]"):
        cell = parsed(cell, name)
    return name, [x for x in (cell if isinstance(cell, list) else [cell]) if not is_null(x)]


def check_none_is_meant(conversation: Conversation, record: JsonObject, columns: Columns) -> None:
    """Refuse a record without images that looks as if it should have one."""
    for name, cell in record.items():
        first = cell[0] if isinstance(cell, list) and cell else cell
        if isinstance(first, str) and FILE_NAME.fullmatch(first):
            columns.check_media_is_read(name)
    asked = (x["content"] for x in conversation.messages if x["role"] == "user")
    lines = (line.strip() for text in asked if PLACEHOLDER in text for line in text.splitlines())
    if not any(map(COLUMN.fullmatch, columns.left_out)) and any(
        line.startswith(PLACEHOLDER) or line.endswith(PLACEHOLDER) for line in lines
    ):
        raise InputError(
            f"a question has {PLACEHOLDER}, and the row has no image. Map its column, as in "
            "--columns images=photo, or take the tag for text: --columns images="
        )


def _with_images(messages: list[Message], column: list[Any]) -> list[Message]:
    """The column's images go into the empty parts, or to each `<image>`, or else at the start."""
    if not any("images" in message for message in messages):
        messages = _with_empty_parts(messages, len(column))
    empty = [x for message in messages for x in message.get("images", ()) if _held(x) is None]
    numbers = [part.get("index", n) for n, part in enumerate(empty)]
    if any(n not in range(len(column)) for n in numbers) or len(set(numbers)) < len(column):
        raise InputError(
            f"the messages have {len(empty)} empty places for images, and the images column has "
            f"{len(column)}. Give each image one empty image part, or one {PLACEHOLDER}."
        )
    remaining, filled = (column[int(n)] for n in numbers), []
    for number, message in enumerate(messages, start=1):
        if parts := message.get("images"):
            if message["role"] == "assistant":
                raise InputError(
                    "images cannot be in a reply. Move them to a question, or do without all: "
                    "--columns images="
                )
            if message["content"].count(IMAGE_MARK) != len(parts):
                raise InputError(
                    f"message {number} has the noncharacter {IMAGE_MARK!a}. Remove it."
                )
            images = [next(remaining) if _held(part) is None else part for part in parts]
            message = message | {"images": images}
        filled.append(message)
    return filled


def _with_empty_parts(messages: list[Message], count: int) -> list[Message]:
    """A part for each `<image>` in a question. Without any, the first question gets `count`."""
    asking = [n for n, message in enumerate(messages) if message["role"] != "assistant"]
    texts = {n: text for n in asking if PLACEHOLDER in (text := messages[n]["content"])}
    first = next((n for n in asking if messages[n]["role"] == "user"), None)
    if not texts and first is not None:
        texts[first] = PLACEHOLDER * count + messages[first]["content"]
    messages = list(messages)
    for n, text in texts.items():
        parts: list[JsonObject] = [{}] * text.count(PLACEHOLDER)
        marked = text.replace(PLACEHOLDER, IMAGE_MARK)
        messages[n] = messages[n] | {"content": marked, "images": parts}
    return messages


def _held(value: Any) -> Any:
    """What a part or a cell holds, however it is wrapped. None for an empty part."""
    while isinstance(value, dict):
        key = next((key for key in HOLDERS if not is_blank(value.get(key))), None)
        value = value.get(key)
        if key in ENCODED and isinstance(value, str) and not value.startswith("data:"):
            return f"data:;base64,{value}"
    return value


def _file_or_content(image: object, folder: Path) -> Path | bytes:
    """A relative path starts from `folder`. Nothing is fetched."""
    value = _held(image)
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or not value.strip():
        raise InputError(
            f"an image must be a path, a data URL or a file's bytes, but is {image!r:.60}. If it "
            "is none, leave its column out, as in --columns image="
        )
    if encoded := BASE64.match(value):
        with as_input_error("an image's base64 is damaged", ValueError):
            return base64.b64decode(unquote(value[encoded.end() :]) + "==")
    if re.match(r"(?i)file://", value):
        return Path(unquote(urlparse(value).path))
    if re.match(r"\w\w+://", value):
        raise InputError(f"{value:.200} is not fetched. Download the image, and give its path.")
    return folder / Path(value.strip().replace("\\", "/")).expanduser()
