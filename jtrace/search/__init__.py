"""Solvers for the best order of deleting features. They see a set function, and nothing of models."""

from jtrace.search.annealing import anneal
from jtrace.search.beam_search import beam, greedy
from jtrace.search.climbing import hill_climb, tabu
from jtrace.search.exact_search import exact
from jtrace.search.genetic_search import genetic
from jtrace.search.problem import Problem, Route, both_sides, prefixes, ranks
from jtrace.search.recipes import chain
from jtrace.search.reinsertion import reinsert
from jtrace.search.solution import History, Solution
from jtrace.search.solver import Question, Solver
from jtrace.search.solving import solve
from jtrace.search.surrogate_search.solver import surrogate

_ALL = (exact, surrogate, greedy, beam, reinsert, anneal, hill_climb, tabu, genetic)
SOLVERS = {solver.__name__: solver for solver in _ALL}

__all__ = [
    "SOLVERS", "History", "Problem", "Question", "Route", "Solution", "Solver", "anneal", "beam", "both_sides",
    "chain", "exact", "genetic", "greedy", "hill_climb", "prefixes", "ranks", "reinsert", "solve", "surrogate", "tabu",
]  # fmt: skip
