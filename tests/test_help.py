"""The public functions' docstrings and their examples."""

import doctest
import importlib.util
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import convnet, normal

import jtrace

MODULES = (jtrace, jtrace.models, jtrace.paths, jtrace.plot, jtrace.references, jtrace.search)
PUBLIC = {f"{module.__name__}.{name}": getattr(module, name) for module in MODULES for name in module.__all__}
FUNCTIONS = {name: one for name, one in PUBLIC.items() if inspect.isfunction(one)}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, one in PUBLIC.items() if ">>>" in (inspect.getdoc(one) or "")])
def test_example(name, key, tmp_path, monkeypatch):
    if "torch" in name and not importlib.util.find_spec("torch"):
        pytest.skip("needs the torch extra")
    monkeypatch.chdir(tmp_path)
    x = normal(0, 16, 16, 3)
    names = {"jax": jax, "jnp": jnp, "np": np, "jtrace": jtrace, "model": convnet(), "x": x, "key": key}
    names["image"] = np.uint8(127 + 30 * x)
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), names, name, None, 0)
    assert doctest.DocTestRunner().run(test).failed == 0
    assert ".plot." not in name or any(tmp_path.iterdir())


def test_help_names_each_argument_and_the_result_and_has_an_example():
    for name, function in FUNCTIONS.items():
        described, _, rest = inspect.getdoc(function).partition("Returns:")
        assert re.findall(r"^    (\w+): ", described, re.MULTILINE) == list(inspect.signature(function).parameters), (
            name
        )
        assert ">>>" in rest, name
