"""A text as a model's input."""

from typing import Any

from jtrace.core.pytrees import pytree, take


@pytree
class Tokens:
    """One text, as a text model's `preprocess` gives it. `x[None]` is a batch of one.

    Methods remove words by giving their tokens the id `mask_id`. An explanation has one value for each token.

    Attributes:
        ids: (length,) token ids, with special tokens and padding.
        attention_mask: (length,) booleans, false for padding.
        segments: (length,), 1 in the second text of a pair and otherwise 0.
        words: (length,), the number of each token's word; -1 for special tokens and padding, which always stay.
        mask_id: The id of the mask token.
    """

    ids: Any
    attention_mask: Any
    segments: Any
    words: Any
    mask_id: Any

    def __getitem__(self, index: Any) -> Tokens:
        return take(self, index)
