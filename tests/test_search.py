import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from toys import normal, scratch_bytes

import jtrace
from jtrace import search
from jtrace.search import annealing
from jtrace.search.recipes import Given

OBJECTIVES = ["le-mo", "le", "mo"]
SOLVERS = {
    "default": None,
    "greedy": search.greedy(),
    "beam": search.beam(3, 3),
    "reinsert": search.reinsert(reach=3),
    "anneal": search.anneal(iterations=60, chains=2, proposals=3),
    "hill_climb": search.hill_climb(),
    "tabu": search.tabu(iterations=6, graph="bubble"),
    "genetic": search.genetic(population=6, generations=5),
}


def look_up(table, keep):
    return table[(keep << jnp.arange(keep.shape[1])[None]).sum(1)]


def table_of(seed, t):
    return np.random.default_rng(seed).uniform(size=2**t).astype(np.float32)


def solve(table, **settings):
    return search.solve(jtrace.bind(look_up, table), len(table).bit_length() - 1, **settings)


def curve(table, order):
    return table[len(table) - 1 - np.cumsum([0, *(1 << int(feature) for feature in order)])]


def score(table, order, objective="le-mo"):
    lerf, morf = (np.trapezoid(curve(table, way), dx=1 / len(order)) for way in (order, order[::-1]))
    return {"le-mo": lerf - morf, "le": lerf, "mo": morf}[objective]


def assert_consistent(table, result, objective="le-mo"):
    order = np.asarray(result.order)
    assert sorted(order) == list(range(len(order)))
    assert_array_equal(result.lerf, curve(table, order))
    assert_array_equal(result.morf, curve(table, order[::-1]))
    assert_allclose(result.score, score(table, order, objective), atol=1e-6)


@pytest.mark.parametrize(("t", "objective"), [(1, "le"), (2, "mo"), (4, "le-mo"), *((7, one) for one in OBJECTIVES)])
def test_exact_equals_brute_force_and_stays_within_the_bound(t, objective):
    sign = -1 if objective == "mo" else 1
    for seed in range(3):
        table = table_of(seed, t)
        result = solve(table, objective=objective, solver=search.exact())
        best = max(sign * score(table, order, objective) for order in itertools.permutations(range(t)))
        assert_allclose(sign * result.score, best, atol=1e-6)
        assert_consistent(table, result, objective)
        assert result.evaluations == 2**t

        gains = {"le-mo": table[::-1] - table, "le": table[::-1], "mo": -table}[objective]
        sizes = np.bitwise_count(np.arange(2**t))
        assert_allclose(
            sign * result.bound, np.trapezoid([gains[sizes == k].max() for k in range(t + 1)], dx=1 / t), atol=1e-6
        )
        assert sign * result.score <= sign * result.bound + 1e-6


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.slow
def test_solvers_report_true_scores_within_budget(name, objective, key):
    t, sign = 8, -1 if objective == "mo" else 1
    settings = {"objective": objective, "solver": SOLVERS[name], "key": key, "budget": 150, "probability": True}
    leads = []
    for seed in range(8):
        # Cubes pile scores up near 0 and 1, where solvers take short cuts.
        table = np.float32(np.clip(table_of(seed, t) * 1.5 - 0.25, 0, 1) ** 3)
        result = solve(table, **settings)
        assert_consistent(table, result, objective)
        assert 2 * t <= result.evaluations <= 150
        assert sign * result.score <= sign * solve(table, objective=objective, solver=search.exact()).score + 1e-6
        assert (np.diff(sign * result.history.scores) >= -1e-6).all()
        assert (np.diff(result.history.evaluations) >= 0).all()
        assert_allclose(
            [result.history.scores[-1], result.history.evaluations[-1]], [result.score, result.evaluations], atol=1e-6
        )
        leads.append(sign * (result.score - score(table, np.arange(t), objective)))
    assert np.mean(leads) > 0.05

    constant = solve(np.full(2**t, 0.5, np.float32), **settings)
    assert_consistent(np.full(2**t, 0.5, np.float32), constant, objective)
    hopeless = solve(np.full(2**t, np.nan, np.float32), **settings)
    assert sorted(hopeless.order) == list(range(t))
    assert np.isnan(hopeless.score)


@pytest.mark.parametrize("name", ["default", "greedy", "anneal", "hill_climb"])
def test_nan_never_wins(name, key):
    table = table_of(0, 8)
    table[[1, 254, 7, 96]] = np.nan
    result = solve(table, objective="le-mo", solver=SOLVERS[name], key=key, budget=150, probability=True)
    assert np.isfinite(result.score)


@pytest.mark.parametrize("t", [1, 2])
@pytest.mark.parametrize("name", ["beam", "anneal", "tabu", "genetic"])
@pytest.mark.slow
def test_one_or_two_features(name, t, key):
    table = table_of(t, t)
    result = solve(table, solver=SOLVERS[name], key=key)
    assert_consistent(table, result)
    assert result.score >= 0


@pytest.mark.parametrize("objective", ["le", "mo"])
def test_greedy_is_the_authors_greedy(objective):
    table, taken = table_of(3, 8), []
    while len(taken) < 8:
        pick = max if objective == "le" else min
        taken.append(pick(set(range(8)) - set(taken), key=lambda feature: curve(table, [*taken, feature])[-1]))
    assert solve(table, solver=search.greedy(objective)).order.tolist() == (taken if objective == "le" else taken[::-1])


def test_exact_fills_a_large_table_in_several_steps():
    weights = normal(0, 20)
    result = search.solve(lambda keep: keep @ weights, 20, budget=2**20, batch_size=2**16)
    assert (result.order.tolist(), result.evaluations) == (np.argsort(weights).tolist(), 2**20)


def test_a_beam_wide_enough_is_exact():
    table = table_of(5, 7)
    assert_allclose(
        solve(table, solver=search.beam(35, None)).score, solve(table, solver=search.exact()).score, atol=1e-6
    )


def test_local_searches_end_in_local_optima(key):
    table = table_of(2, 8)
    order = solve(table, solver=search.hill_climb(), key=key).order.tolist()
    for i, j in itertools.combinations(range(8), 2):
        other = list(order)
        other[i], other[j] = other[j], other[i]
        assert score(table, other) <= score(table, order) + 1e-6
    for table in (table_of(seed, 8) for seed in range(10)):
        order = solve(table, solver=search.reinsert(50)).order.tolist()
        for i, j in itertools.permutations(range(8), 2):
            other = list(order)
            other.insert(j, other.pop(i))
            assert score(table, other) <= score(table, order) + 1e-5


def test_reinsertion_finds_a_far_move_without_trying_every_position():
    worth = normal(0, 24)
    solver = search.chain(Given(np.roll(np.argsort(worth), -1)), search.reinsert())
    result = search.solve(lambda keep: keep @ worth, 24, objective="le", solver=solver, budget=300)
    assert_array_equal(result.order, np.argsort(worth))  # one pass over all positions would take 552


@pytest.mark.slow
def test_the_cheap_default_brings_an_early_deletion_back_to_the_end():
    # Keeping feature 0 costs a little at every level, so a beam drops it first, but pays much among the last three.
    def late_bloomer(keep):
        return 0.2 + 0.005 * (keep @ jnp.linspace(0, 0.01, 40) + keep[:, 0] * jnp.where(keep.sum(1) > 3, -1, 100))

    assert search.solve(late_bloomer, 40, objective="le", budget=5000, probability=True).order[-1] == 0


def test_tabu_leaves_local_optima(key):
    tables = [table_of(seed, 8) for seed in range(8)]
    climbed, tabu = (
        [solve(table, solver=one, key=key).score for table in tables]
        for one in (search.hill_climb(), search.tabu(iterations=40))
    )
    assert (np.array(tabu) >= np.array(climbed) - 1e-6).all()
    assert np.mean(tabu) > np.mean(climbed) + 0.005


@pytest.mark.parametrize(("graph", "proposals"), [("complete", 1), ("complete", 5), ("bubble", 3)])
@pytest.mark.slow
def test_anneal_takes_the_steps_of_algorithm_1(graph, proposals, key):
    t, iterations, schedule = 16, 300, optax.exponential_decay(0.8, 1, 0.99)
    table, order = table_of(0, t), list(range(t))
    # The driver's key for the second stage (the first sets the start), then the one chain's.
    chain_key = jax.random.split(jax.random.split(key, 3)[2], 1)[0]
    swaps, uniforms = jax.vmap(lambda k: annealing.draw(chain_key, k, t, graph))(jnp.arange(iterations))
    temperatures, seen = np.asarray(schedule(np.arange(iterations))), [order]
    for i, j, uniform, temperature in zip(
        swaps.first.tolist(), swaps.second.tolist(), uniforms.tolist(), temperatures, strict=True
    ):
        other = list(order)
        other[i], other[j] = other[j], other[i]
        gain = t * (score(table, other) - score(table, order))
        if gain > 0 or uniform < np.exp(gain / temperature):
            order = other
            seen.append(order)
    assert len(seen) > 20

    settings = {
        "iterations": iterations,
        "temperature": schedule,
        "graph": graph,
        "start": np.arange(t),
        "proposals": proposals,
    }
    last = solve(table, solver=search.anneal(**settings, keep="last"), key=key)
    assert last.order.tolist() == order
    assert_allclose(last.history.scores[-1], max(score(table, one) for one in seen), atol=1e-6)
    if proposals == 1:
        assert last.evaluations <= 0.45 * 2 * t * iterations


def test_anneal_draws_swaps_uniformly(key):
    swaps, _ = jax.vmap(lambda k: annealing.draw(key, k, 4, "complete"))(jnp.arange(6000))
    pairs, counts = np.unique(np.stack([swaps.first, swaps.second], 1), axis=0, return_counts=True)
    assert list(map(tuple, pairs)) == list(itertools.combinations(range(4), 2))
    assert_allclose(counts, 1000, rtol=0.1)


def test_theorem_3_any_order_is_at_most_t_minus_1_swaps_away():
    # With weights that double, the best swap always puts the last misplaced feature in its place.
    t, weights = 7, 4.0 ** np.arange(7, dtype=np.float32)
    additive = jtrace.bind(lambda weights, keep: (keep * weights[None]).sum(1), weights)
    for seed in range(20):
        start = np.random.default_rng(seed).permutation(t)
        result = search.solve(additive, t, objective="le", solver=search.hill_climb(start=start, iterations=t - 1))
        assert result.order.tolist() == list(range(t))


@pytest.mark.slow
def test_a_chain_never_loses_ground_or_passes_the_budget(key):
    solver = search.chain(search.anneal("released", iterations=10), search.beam(2, 2), search.exact())
    table = table_of(1, 7)
    result = solve(table, objective="le", solver=solver, key=key, budget=128)
    assert_consistent(table, result, "le")
    assert result.evaluations <= 128
    assert result.score >= solve(table, objective="le", solver=search.greedy()).score


@pytest.mark.slow
def test_evaluations_count_what_the_set_function_saw(key):
    table, seen = table_of(0, 12), set()

    def spy(keep):
        jax.debug.callback(lambda rows: seen.update(map(bytes, np.asarray(rows))), keep)
        return look_up(jnp.asarray(table), keep)

    hosted = search.solve(spy, 12, budget=400, batch_size=1, progress=True)
    jax.effects_barrier()
    assert len(seen) <= hosted.evaluations <= min(1.02 * len(seen), 400)
    assert_array_equal(hosted.order, solve(table, budget=400).order)


def test_the_smallest_budget_gives_the_order_of_single_deletions():
    weights = normal(0, 20)
    result = search.solve(lambda keep: (keep * weights[None]).sum(1), 20, budget=62)
    assert_array_equal(result.order, np.argsort(weights))
    assert result.evaluations <= 62


@pytest.mark.parametrize("name", ["default", "anneal", "tabu", "genetic"])
@pytest.mark.slow
def test_memory_follows_the_budget_on_a_fine_grid(name, key):
    solver = None if name == "default" else search.SOLVERS[name]()

    def run(weights):
        return search.solve(jtrace.bind(lambda w, keep: keep @ w, weights), 784, solver=solver, budget=20_000, key=key)

    assert scratch_bytes(run, normal(0, 784)) < 400e6


@pytest.mark.parametrize(
    ("size", "settings", "message"),
    [
        (26, {"solver": search.exact()}, "67,108,864 evaluations"),
        (784, {"solver": search.exact()}, r"2\^784"),
        (10, {"solver": search.exact(), "budget": 1000}, "budget is 1,000"),
        (49, {"budget": 50}, "too small"),
        (49, {"budget": 97, "solver": search.hill_climb()}, "too small"),
        (5, {"solver": search.anneal()}, "pass key="),
        (5, {"solver": search.anneal}, r"search.anneal\(\)"),
        (5, {"solver": search.tabu(start=[0, 1, 1, 2, 3])}, "exactly once"),
        (5, {"objective": "most"}, "'le-mo', 'le', 'mo'"),
        (5, {"solver": (search.greedy(), search.tabu(start="random"))}, "Only the first"),
        (5000, {}, "at most 4,096"),
    ],
)
def test_refusals_name_the_cause(size, settings, message):
    with pytest.raises(ValueError, match=message):
        search.solve(lambda keep: keep.sum(1), size, **settings)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_an_order_is_never_worse_than_its_free_reverse(objective):
    worth = np.sort(normal(0, 12))[::-1]  # the features' own order is the worst
    result = search.solve(lambda keep: keep @ worth, 12, objective=objective, solver=search.hill_climb(), budget=24)
    assert result.order.tolist() == list(range(12))[::-1]
    assert_allclose(result.lerf, [*np.cumsum(worth)[::-1], 0], atol=1e-5)
    assert_allclose(result.history.scores[-1], result.score)
