"""Methods on DistilBERT against Captum."""

import argparse
import functools
from collections.abc import Iterator

import numpy as np
import peer_captum
from speed_page import Row

import jtrace
from suites.timing import KEY, TARGET, timed

SENTENCE = "The plot is dull and the jokes fall flat, but the two leads are so good together that I enjoyed it."


def text(options: argparse.Namespace) -> Iterator[Row]:
    model = jtrace.models.load("distilbert", options.dtype)
    x, peer = model.preprocess(SENTENCE), peer_captum.TextPeer(SENTENCE, options.dtype)
    cases = {
        "gradient": {},
        "integrated_gradients": {"steps": options.samples},
        "smoothgrad": {"samples": options.samples},
        "occlusion": {},
    }
    for name, settings in cases.items():
        if options.only and name not in options.only:
            continue
        method = functools.partial(jtrace.METHODS[name], target=TARGET, key=KEY, **settings)
        # Under jit the number of words is unknown, unless the features say it.
        method = functools.partial(method, features=np.asarray(x.words)) if name == "occlusion" else method
        theirs = functools.partial(peer.explain, name, TARGET, np.asarray(x.words), **settings)
        for interface in options.interfaces:
            row = {"work": name, "model": "distilbert", "pixels": int(x.attention_mask.sum()), "peer": "Captum"}
            row["settings"] = ", ".join(f"{key} {value}" for key, value in settings.items())
            yield row | timed(method, model, x, interface, options, theirs)
