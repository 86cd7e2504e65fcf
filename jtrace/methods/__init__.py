"""Explanation methods. Each is `method(model, x, target=None, *, key=None, ...)`."""

import inspect
from collections.abc import Callable
from typing import Any

from jtrace.core.binding import Bound, bind
from jtrace.methods.cam import grad_cam
from jtrace.methods.deep_lift import deep_lift
from jtrace.methods.full_grad import full_grad
from jtrace.methods.gradients import gradient, input_x_gradient, smoothgrad
from jtrace.methods.guided_backprop import guided_backprop
from jtrace.methods.guided_ig import guided_ig
from jtrace.methods.integrated_gradients import integrated_gradients
from jtrace.methods.lrp import lrp
from jtrace.methods.occlusion import occlusion
from jtrace.methods.random import random
from jtrace.methods.rise import rise
from jtrace.methods.rollout import attention_rollout
from jtrace.methods.shapley import kernel_shap, lime, shapley
from jtrace.methods.spi import spi
from jtrace.methods.trace import trace
from jtrace.results import Attribution, Trajectory

Method = Callable[..., Attribution | Trajectory]

_ALL: tuple[Method, ...] = (
    trace, spi, gradient, input_x_gradient, smoothgrad, integrated_gradients, guided_ig, guided_backprop,
    grad_cam, full_grad, occlusion, rise, shapley, kernel_shap, lime, deep_lift, lrp, attention_rollout, random,
)  # fmt: skip
METHODS = {method.__name__: method for method in _ALL}
"""Every method, by its function's name."""
BY_FEATURES = (trace, shapley, kernel_shap, lime)
"""The methods that rank the features of a run or a command, and remove them in its way."""


def configured(method: Method, **settings: Any) -> Bound:
    """The method with those settings that are not None, that it takes, and that it was not given before."""
    function, args, given = bind(method).parts()
    takes = {one.name for one in inspect.signature(function).parameters.values() if one.kind is one.KEYWORD_ONLY}
    return bind(
        function,
        *args,
        **{name: value for name, value in settings.items() if name in takes and value is not None} | given,
    )
