"""`load_samples`: any source of fine-tuning data as token ids and labels."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from hf_attn.data.batches import batches
from hf_attn.data.images import LazyProcessor
from hf_attn.data.records import Report
from hf_attn.data.shapes.columns import Columns
from hf_attn.data.sources import Source, SourceLike, open_source
from hf_attn.data.tokenise import LoadOptions, Row

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

TokenizerOrProcessor = PreTrainedTokenizerBase | ProcessorMixin | LazyProcessor


def load_samples(
    source: SourceLike,
    tokenizer: TokenizerOrProcessor,
    *,
    split: str | None = None,
    columns: Mapping[str, str | None] | None = None,
    train_on: str = "assistant",
    skip_bad_rows: bool = False,
    keep_columns: Iterable[str] = (),
    streaming: bool = False,
    chat_template_kwargs: Mapping[str, object] | None = None,
    encoding: str | None = None,
    max_pixels: int | None = None,
) -> "Dataset | IterableDataset":
    """Read and tokenise conversations, prompts with answers, plain text or ready token ids.

    Args:
        source: A JSON Lines, JSON, CSV, TSV, Excel, Parquet or text file; a glob, a folder or a
            list of those; a `datasets` data set, saved or in memory; or a Hub name, as
            `owner/name` or `owner/name:configuration`.
        tokenizer: The model's tokenizer, with its chat template if it has one. For chats with
            images, its processor.
        split: Which split of a data set, a folder or a glob to read. The default is `train`.
        columns: Our names to the source's, as in `{"prompt": "q", "completion": "a"}`. A column,
            or a key of the messages, that is mapped to None is left out.
        train_on: `"assistant"` for every reply with its end-of-turn token, `"last"` for the last
            reply alone, `"all"` for every token, or `"each_turn"` for one sample for each reply.
        skip_bad_rows: Skip and count the rows that would raise `ValueError`.
        keep_columns: Columns of the source to carry over.
        streaming: Tokenise while iterating, with no cache, and return an `IterableDataset`.
        chat_template_kwargs: Variables for the chat template, such as `{"enable_thinking": False}`.
            A record's own column of that name goes before them.
        encoding: That of text files without a byte-order mark, such as `"cp1252"`. Unset: UTF-8.
        max_pixels: Shrink an image that has more pixels than this, before the processor gets it.

    Returns:
        Rows of `input_ids`, `labels` (unshifted, -100 where there is no target), `is_text` (plain
        text, which may be split anywhere) and `where` (file and line). With `"each_turn"`,
        `turn_group` is the same for all samples of one conversation. With a processor,
        `image_refs` names each image's file and place. Nothing is truncated.

    >>> from datasets import Dataset
    >>> from tokenizers import Tokenizer, models, pre_tokenizers
    >>> from transformers import PreTrainedTokenizerFast
    >>> words = Tokenizer(models.WordLevel({"<end>": 0, "Tea?": 1, "Yes.": 2}, "<end>"))
    >>> words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    >>> tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    >>> source = Dataset.from_list([{"question": "Tea?", "answer": "Yes."}])
    >>> [row["labels"] for row in load_samples(source, tokenizer, streaming=True)]
    [[-100, 2, 0]]
    """
    from datasets import Features, IterableDataset  # slow to import

    from hf_attn.data.cache import cached_dataset

    tokenizer, processor = _with_processor(tokenizer)
    options = LoadOptions(
        tokenizer=tokenizer,
        processor=processor,
        max_pixels=max_pixels,
        columns=Columns(columns, keep_columns),
        train_on=train_on,
        skip_bad_rows=skip_bad_rows,
        variables=chat_template_kwargs or {},
        streaming=streaming,
    )
    found = open_source(source, split, encoding, streaming=streaming)
    if not streaming:
        return cached_dataset(found, options)
    first = next(batches(found, replace(options), Report()))  # so that most mistakes show now
    features = Features.from_arrow_schema(first.schema)
    return IterableDataset.from_generator(partial(_stream, found, options), features=features)


def load_pairs(
    source: SourceLike,
    tokenizer: TokenizerOrProcessor,
    *,
    split: str | None = None,
    columns: Mapping[str, str | None] | None = None,
    skip_bad_rows: bool = False,
    chat_template_kwargs: Mapping[str, object] | None = None,
    encoding: str | None = None,
    max_pixels: int | None = None,
) -> "Dataset":
    """Preference pairs: `input_ids` and `labels` after `chosen_` and `rejected_`, and `where`."""
    from hf_attn.data.cache import cached_dataset

    tokenizer, processor = _with_processor(tokenizer)
    options = LoadOptions(
        tokenizer=tokenizer,
        processor=processor,
        max_pixels=max_pixels,
        columns=Columns(columns),
        train_on="assistant",
        skip_bad_rows=skip_bad_rows,
        variables=chat_template_kwargs or {},
        pairs=True,
    )
    return cached_dataset(open_source(source, split, encoding, streaming=False), options)


def _with_processor(
    given: TokenizerOrProcessor,
) -> tuple[PreTrainedTokenizerBase, LazyProcessor | None]:
    if isinstance(given, ProcessorMixin):
        given = LazyProcessor.of(given)
    return (given.tokenizer, given) if isinstance(given, LazyProcessor) else (given, None)


def _stream(source: Source, options: LoadOptions) -> Iterator[Row]:
    """Warns at the end, and as each new kind turns up, since a stream may never end."""
    report, warned = Report(), Report()
    for batch in batches(source, replace(options), report):  # A used one cannot be pickled.
        if report.counts.keys() != warned.counts.keys():
            report.warn(stacklevel=2)
            warned.counts = dict(report.counts)
        yield from batch.to_pylist()
    if report.counts != warned.counts:
        report.warn(stacklevel=2)
