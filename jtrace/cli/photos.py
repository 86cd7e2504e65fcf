"""Explaining single photos."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jtrace import plot, results
from jtrace.cli.explaining import Explainer, title_of
from jtrace.inputs.features import superpixels as slic
from jtrace.metrics.sanity import sanity_check
from jtrace.models.tokenization import is_text_model


class PhotoExplainer(Explainer):
    def __init__(self, *args: Any, superpixels: int | None) -> None:
        super().__init__(*args)
        if is_text_model(self.model):
            raise ValueError("This model classifies text. Use jtrace explain --text.")
        if superpixels is not None and self.settings.grid is not None:
            raise ValueError("Give either --grid or --superpixels, not both.")
        self.superpixels = superpixels
        self.describe(self.model.preprocess(np.zeros((1, 1, 3), np.uint8), False), superpixels)

    def _look(self, pixels: np.ndarray) -> tuple[jax.Array, Any, dict[str, Any], dict[str, Any]]:
        """The input, its features, the methods for them, and what the model makes of it."""
        x = self.model.preprocess(pixels, self.settings.crop)
        if self.superpixels is None:
            return x, self.settings.cells(), self.methods, self.predict(x)
        features = slic(self.model.to_image(x), self.superpixels)
        return x, features, self.methods_for(features), self.predict(x)

    def explain(self, stem: str, pixels: np.ndarray, colour_limit: float | None) -> dict[str, Any]:
        x, features, methods, facts = self._look(pixels)
        picture, measured = (
            self.model.to_image(x),
            self.measure(x, facts["target"], methods, features, ("patch", "pixel")),
        )
        style: dict[str, Any] = {"title": title_of(facts), "output": self.output, "limit": colour_limit}
        style["unit"] = "patches" if self.settings.reference == "drop" else "pixels"
        figure = plot.overview(picture, measured.explanations, measured.curves, **style)
        arrays = facts | {"image": picture} | measured.arrays
        return facts | {"methods": measured.scores} | self.save(stem, pixels, arrays, figure, colour_limit)

    def check_sanity(
        self, stem: str, pixels: np.ndarray, mode: str, layers: Sequence[str] | None, shared_scale: bool
    ) -> dict[str, Any]:
        x, _, methods, facts = self._look(pixels)
        checks = {
            name: sanity_check(
                method, self.model, x, facts["target"], mode=mode, layers=layers, key=self.key, progress=True
            )
            for name, method in methods.items()
        }
        facts |= {"mode": mode, "layers": next(iter(checks.values())).layers}
        arrays: dict[str, Any] = {
            f"{name}_{field}": value for name, check in checks.items() for field, value in results.arrays(check).items()
        }
        scores = {
            name: {"spearman": check.spearman.tolist(), "ssim": check.ssim.tolist()} for name, check in checks.items()
        }
        figure = plot.sanity(checks, shared_scale=shared_scale)
        return (
            facts
            | {"methods": scores}
            | self.save(f"{stem}-{mode}", pixels, facts | arrays, figure, layers, shared_scale)
        )
