"""Which images a record has, and where they stand in its messages.

A message with images has an `IMAGE_MARK` in its content for each, and lists them under `images`.
"""

import base64
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

from hf_attn.data.records import JsonObject, is_blank, is_null, parsed
from hf_attn.data.shapes.columns import Columns, tidy
from hf_attn.data.shapes.conversations import Conversation
from hf_attn.data.shapes.messages import IMAGE_MARK, Message
from hf_attn.errors import InputError, as_input_error

COLUMN = re.compile(r"(image|img)s?(_(url|path|file)s?)?")
PLACEHOLDER = "<image>"
FILE_NAME = re.compile(r"(?is)data:image/.*|[^\n]{1,300}\.(png|jpe?g|webp|gif|bmp|tiff?|avif)")
# The keys under which a part or a cell holds its image, with the content before a mere name.
ENCODED = ("base64", "data")
HOLDERS = (
    "bytes",
    *ENCODED,
    "image",
    "image_url",
    "source",
    "inline_data",
    "inlineData",
    "url",
    "path",
    "value",
)
BASE64 = re.compile(r"data:[^,]{0,100};base64,|(?=(/9j/|iVBORw0K|R0lGOD|UklGR)[\w+/=\s]{30,}\Z)")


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


def unread_column(name: str) -> str:
    return (
        f"{name} holds media, and is not read. If those are images, map it with --columns "
        f"images={name}. Or do without it: --columns {name}="
    )


def check_none_is_meant(conversation: Conversation, record: JsonObject, columns: Columns) -> None:
    """Refuse a record without images that looks as if it should have one."""
    for name, cell in record.items():
        first = cell[0] if isinstance(cell, list) and cell else cell
        is_unread = not columns.reads(name) and tidy(name) not in columns.left_out
        if is_unread and isinstance(first, str) and FILE_NAME.fullmatch(first):
            raise InputError(unread_column(name))
    questions = (x["content"] for x in conversation.messages if x["role"] == "user")
    lines = (
        line.strip() for text in questions if PLACEHOLDER in text for line in text.splitlines()
    )
    if not any(map(COLUMN.fullmatch, columns.left_out)) and any(
        line.startswith(PLACEHOLDER) or line.endswith(PLACEHOLDER) for line in lines
    ):
        raise InputError(
            f"a question has {PLACEHOLDER}, and the row has no image. Map its column, as in "
            "--columns images=photo, or take the tag for text: --columns images="
        )


def with_images(conversation: Conversation, column: list[Any]) -> Conversation:
    """The column's images go into the empty parts, or to each `<image>`, or else at the start."""
    messages = conversation.messages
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
    return conversation._replace(messages=filled, as_text=None)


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
        messages[n] = messages[n] | {
            "content": text.replace(PLACEHOLDER, IMAGE_MARK),
            "images": parts,
        }
    return messages


def _held(value: Any) -> Any:
    """What a part or a cell holds, however it is wrapped. None for an empty part."""
    while isinstance(value, dict):
        key = next((key for key in HOLDERS if not is_blank(value.get(key))), None)
        value = value.get(key)
        if key in ENCODED and isinstance(value, str) and not value.startswith("data:"):
            return f"data:;base64,{value}"
    return value


def file_or_content(image: object, folder: Path) -> Path | bytes:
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
