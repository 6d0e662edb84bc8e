"""Keeping a stock `Trainer` from dropping the columns that its collator reads.

Trainer removes every column that the model's forward does not name, before the collator sees it.
Training would go on without a row's boundaries or masks, and nothing could notice.
"""

import warnings
from functools import cache, wraps

from hf_attn.packing.sample import BOUNDARY_COLUMNS, TARGET_MASKS

READS = "packed_columns"  # the attribute in which a collator names its columns


@cache
def keep_columns_of_collators() -> None:
    """Trainer has no hook for this. A collator that is not ours may wrap one, so gets a warning."""
    from transformers import Trainer  # This takes a second, so it waits until a collator is built.

    stock = Trainer._set_signature_columns_if_needed

    @wraps(stock)
    def set_signature_columns(trainer: Trainer) -> None:
        stock(trainer)
        kept = trainer._signature_columns or ()
        if ours := getattr(trainer.data_collator, READS, ()):
            vars(trainer)["_signature_columns"] = list({*kept, *ours})
            return
        present = getattr(trainer.train_dataset, "column_names", None) or ()
        telling = (*BOUNDARY_COLUMNS, *TARGET_MASKS)
        if lost := [name for name in telling if name in present and name not in kept]:
            warnings.warn(
                f"hf_attn: Trainer drops {' and '.join(lost)} before its collator sees the rows. "
                "If that calls a PackingCollator, set remove_unused_columns=False.",
                stacklevel=1,
            )

    setattr(Trainer, stock.__name__, set_signature_columns)
