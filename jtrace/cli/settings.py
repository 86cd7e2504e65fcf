"""The methods' settings as plain values, the way a command line gives them."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jtrace
from jtrace.cli import own_code

if TYPE_CHECKING:
    from jtrace.core.binding import Bound

_QUICK_EVALUATIONS = 600  # at 7x7
QUICK_SPI = {"estimator": "marginal", "share_channels": True, "paths": 16, "steps": 3}
"""For a photo, few gradients that come near the insertion and deletion scores of the paper's 30 x 30."""
_QUICK = {
    "spi": {"paths": 10, "estimator": "marginal"},
    "rise": {"samples": 1000},
    "guided_ig": {"steps": 50},
}
_REMOVALS = ("impute", "drop")
_REFERENCES = ("zero", "black", "blur", "mean", "patch_mean", "noise", *_REMOVALS)


def _setting(default: Any, help: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": help})


@dataclasses.dataclass(frozen=True)
class Settings:
    """None leaves a method's own default. This module loads no JAX, so that `--help` is quick."""

    model: str | None = _setting(
        None, "An architecture, a hub id or a folder. Default: resnet18; for text, distilbert."
    )
    dtype: str | None = _setting(None, "What the network computes in. Default: float16 on a GPU, else float32.")
    crop: bool = _setting(True, "The model's own resize and centre crop, or a plain resize.")
    seed: int = _setting(0, "For the random methods.")
    grid: str | None = _setting(None, "Patches for TRACE, Shapley, LIME, LeRF and MoRF: 7 (the default), or 4x6.")
    reference: str | None = _setting(None, f"What replaces removed features: {', '.join(_REFERENCES)}.")
    output: str | None = _setting(None, "probability or logit. Default: probability for TRACE, else logit.")
    objective: str | None = _setting(None, "TRACE: le-mo (the default), le or mo.")
    solver: str | None = _setting(
        None, "TRACE: exact, surrogate, greedy, beam, reinsert, anneal, hill_climb, tabu or genetic."
    )
    budget: int | None = _setting(None, "TRACE: the most evaluations.")
    alpha: float | None = _setting(None, "SPI: the concentration.")
    paths: int | None = _setting(None, "SPI: the number of paths.")
    estimator: str | None = _setting(None, "SPI: paths or marginal.")
    share_channels: bool | None = _setting(None, "SPI: one path for a pixel's three channels, as in a quick look.")
    steps: int | None = _setting(None, "SPI, integrated gradients and guided IG: points on a path.")
    samples: int | None = _setting(None, "SmoothGrad, RISE, Shapley values and LIME: random samples.")
    window: int | None = _setting(None, "Occlusion: the window's side in pixels.")
    layer: str | None = _setting(None, "Grad-CAM: the layer.")
    batch_size: int | None = _setting(None, "The most inputs in one call of the model.")

    def load_model(self, for_text: bool = False) -> Any:
        """A bundled network if there is one of that kind, and otherwise PyTorch's."""
        from jtrace.core import backend
        from jtrace.models.fields import NotBundled
        from jtrace.models.torch_loading import has_torch_extra

        name = self.model or ("distilbert" if for_text else "resnet18")
        dtype = self.dtype or ("float16" if backend.kind() == "gpu" else "float32")
        try:
            return jtrace.models.load(name, dtype)
        except NotBundled:
            if not has_torch_extra():
                raise
            return jtrace.models.load_torch(name, dtype)

    def cells(self) -> tuple[int, int] | None:
        """The grid's rows and columns; None for the default."""
        if not (sides := re.fullmatch(r"(\d+)(?:[x,](\d+))?", "7" if self.grid is None else self.grid.lower())):
            raise ValueError(f"--grid takes a number such as 7, or rows and columns such as 4x6; got {self.grid!r}.")
        cells = int(sides[1]), int(sides[2] or sides[1])
        return None if cells == (7, 7) else cells

    def reference_for(self, model: Any, features: Any) -> Any:
        import jax

        from jtrace.core import checks

        name = checks.choice("--reference", (self.reference or "zero").replace("-", "_"), _REFERENCES)
        if name in ("zero", "black"):
            return model.black if name == "black" else None
        if name in _REMOVALS:
            return getattr(jtrace.references, name)
        own: Any = {"patch_mean": {"features": features or 7}, "noise": {"key": jax.random.key(self.seed)}}
        return getattr(jtrace.references, name)(**own.get(name, {}))

    def methods(self, names: Sequence[str], model: Any, features: Any, quick: bool) -> dict[str, Bound]:
        """The named methods with these settings. `quick` lowers the effort wherever none is set."""
        from jtrace.core import checks
        from jtrace.methods import BY_FEATURES, configured
        from jtrace.models.tokenization import is_text_model

        given = dataclasses.asdict(self) | {"reference": self.reference_for(model, features)}
        if self.solver:
            given["solver"] = jtrace.search.SOLVERS[
                checks.choice("--solver", self.solver.replace("-", "_"), jtrace.search.SOLVERS)
            ]()
        count = features.size if isinstance(features, jtrace.Features) else math.prod(features or (7, 7))
        lighter: dict[str, Any] = _QUICK | {
            "trace": {"budget": None if self.solver == "exact" else _QUICK_EVALUATIONS * max(count, 49) // 49}
        }
        if self.estimator != "paths" and not is_text_model(model):
            lighter["spi"] = QUICK_SPI
        pairs = []
        for name in dict.fromkeys(names):
            if own_code.is_own(name):
                name, function = own_code.imported(name)
                pairs.append((name, jtrace.bind(function)))
                continue
            name = checks.choice("--method", name.replace("-", "_"), jtrace.METHODS)
            own = {"reference": None} if self.reference in _REMOVALS else {}
            own = {"features": features} if jtrace.METHODS[name] in BY_FEATURES else own
            method = configured(jtrace.METHODS[name], **given | own)
            pairs.append((name, configured(method, **lighter.get(name, {})) if quick else method))
        return own_code.without_clashes(pairs)
