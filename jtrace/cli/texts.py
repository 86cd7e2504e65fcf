"""Explaining single texts."""

from typing import Any

from jtrace import plot
from jtrace.cli.explaining import Explainer, title_of
from jtrace.models.tokenization import is_text_model
from jtrace.plot import canvas, texts
from jtrace.results import Trajectory


class TextExplainer(Explainer):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if not is_text_model(self.model):
            raise ValueError("--text needs a text model, such as --model distilbert.")
        if self.settings.grid is not None or self.settings.reference is not None:
            raise ValueError("A text's features are its words, and its reference is the mask token. Drop that option.")
        self.describe(self.model.preprocess("a"))

    def explain(self, text: str, colour_limit: float | None) -> dict[str, Any]:
        x = self.model.preprocess(text)
        words, facts = self.model.words(x), self.predict(x)
        measured = self.measure(x, facts["target"], self.methods, None, ("word", "word"))
        width, height = texts.inches_for(words)
        whole = canvas.one_panel(None, (width, height * len(self.methods)))
        cells = canvas.panels(whole, len(self.methods), 1)[:, 0]
        for cell, (name, result) in zip(cells, measured.explanations.items(), strict=True):
            limit = None if isinstance(result, Trajectory) else colour_limit
            figure = plot.words(result, self.model, x, limit=limit, title=f"{name}: {title_of(facts)}", ax=cell)
            measured.scores[name]["word_values"] = texts.word_values(result, x).tolist()
        facts |= {"text": text, "words": words}
        arrays = facts | {"ids": x.ids, "token_words": x.words} | measured.arrays
        return facts | {"methods": measured.scores} | self.save("text", text, arrays, figure, colour_limit)
