"""Keeping a stock `Trainer` from dropping the columns that its collator reads.

Trainer removes every column that the model's forward does not name, before the collator sees it.
Training would go on without a row's boundaries or masks, and nothing could notice.
"""

from functools import cache, wraps

READS = "_hf_attn_columns"  # the attribute in which a collator names its columns


@cache
def keep_columns_of_collators() -> None:
    """Trainer has no hook for this. With a collator that is not ours, it stays as it was."""
    from transformers import Trainer  # This takes a second, so it waits until a collator is built.

    stock = Trainer._set_signature_columns_if_needed

    @wraps(stock)
    def set_signature_columns(trainer: Trainer) -> None:
        stock(trainer)
        if ours := getattr(trainer.data_collator, READS, ()):
            vars(trainer)["_signature_columns"] = list({*(trainer._signature_columns or ()), *ours})

    setattr(Trainer, stock.__name__, set_signature_columns)
