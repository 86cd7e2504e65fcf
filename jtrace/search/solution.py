"""What a search returns."""

from typing import NamedTuple

import jax

from jtrace.core.pytrees import pytree
from jtrace.core.result import Result


class History(NamedTuple):
    """The best score against the evaluations spent, as 256 points; a point repeats until the next one."""

    evaluations: jax.Array
    scores: jax.Array


@pytree
class Solution(Result):
    """The result of `solve`.

    Attributes:
        order: (t,) features, from least to most important.
        score: The objective's area.
        lerf: (t + 1,) scores as features are deleted along the order.
        morf: (t + 1,) scores as they are deleted along its reverse.
        evaluations: The masks that went to the set function, without padding.
        history: The best score against evaluations.
        bound: From `exact`, the score of the best subset of each size, nested or not.
    """

    order: jax.Array
    score: jax.Array
    lerf: jax.Array
    morf: jax.Array
    evaluations: jax.Array
    history: History
    bound: jax.Array | None
