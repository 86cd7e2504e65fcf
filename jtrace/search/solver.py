"""The contract between a solver and the loop that runs it."""

from typing import Any, ClassVar

import jax

from jtrace.core.pytrees import pytree, static
from jtrace.search.problem import Problem, Route


@pytree
class Question:
    """The masks that a solver wants scored. Their shape is the same at every step.

    Attributes:
        keep: (..., t) booleans, true for the features that stay.
        needed: Which of them to score; it broadcasts to (...). The others cost nothing, and get a score of 0.
        notes: Any pytree that `ask` has worked out and `tell` needs.
        typical: How many are usually needed, which sizes the batch.
        repeats: A mask that was scored before is free. False promises that there is none, and saves the look-up.
    """

    keep: jax.Array
    needed: jax.Array
    notes: Any = None
    typical: int = static(default=256)
    repeats: bool = static(default=True)


class Solver:
    """A search for an order, as pure functions of a state: `init`, then `ask` and `tell` in turns.

    Subclass it as a pytree, with `jax.tree_util.register_dataclass`. All three functions are traced. The state is
    any pytree of fixed shapes with a `route`, the solver's present `Route`, and a boolean `done`.

    The loop packs the needed masks into batches, counts them, and keeps the best route whose scores were measured.
    It ends the solver when it is `done` or a question passes the budget, and then completes the best route's curves.
    """

    starts_scored: ClassVar[bool] = True
    """Whether `init` needs the scores of its start."""
    keeps_budget: ClassVar[bool] = False
    """Whether it fits its questions into `left` itself, with both curves of its result."""
    measures_curves: ClassVar[bool] = False
    """Whether, when it runs alone, it ends on a route with both curves known. The model is then compiled once less."""

    def returns_last(self) -> bool:
        """Whether its last route counts, and not the best one seen."""
        return False

    def cost(self, problem: Problem) -> int:
        """About how many evaluations it takes at most. It is not traced, and raises if the solver cannot run."""
        raise NotImplementedError

    def init(self, problem: Problem, start: Route, key: jax.Array | None) -> Any:
        """The first state. `start` is the best route so far, and `key` is None if the user gave none."""
        raise NotImplementedError

    def ask(self, problem: Problem, state: Any, left: jax.Array) -> Question:
        """What to score next. `left` is the number of evaluations that the budget still allows."""
        raise NotImplementedError

    def tell(self, problem: Problem, state: Any, question: Question, scores: jax.Array) -> Any:
        """The next state. `scores` has the shape of the question's masks without their last axis."""
        raise NotImplementedError
