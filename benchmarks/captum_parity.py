"""Captum on timm's network beside jtrace, at equal settings. Fails if any map differs by 1% in norm."""

import sys

import common
import jax
import numpy as np
import peer_captum
import peers
import torch

import jtrace

SETTINGS = {
    "gradient": {},
    "input_x_gradient": {},
    "integrated_gradients": {"steps": 50},
    "guided_backprop": {},
    "grad_cam": {},
    "occlusion": {"window": 64, "stride": 32},
}


def main() -> None:
    options = common.parser(__doc__, data=False).parse_args()
    # Parity is about the mathematics, so neither side may use a GPU's shorter floats.
    torch.backends.cudnn.allow_tf32 = False
    jax.config.update("jax_default_matmul_precision", "highest")
    model, network = jtrace.models.load(options.model), peers.network(options.model)
    x = model.preprocess(jtrace.read_image(jtrace.sample_photo()))
    errors = {}
    for name, settings in SETTINGS.items():
        ours = jtrace.METHODS[name](model, x, **settings)
        theirs = peers.array(peer_captum.captum(name, network, peers.tensor(x), int(ours.target), 8, **settings))
        errors[name] = float(np.linalg.norm(np.atleast_3d(ours.values) - theirs) / np.linalg.norm(theirs))
        print(f"{name}: {errors[name]:.1e}", flush=True)
    common.save(options, "captum_parity", errors)
    sys.exit(not max(errors.values()) < 0.01)


if __name__ == "__main__":
    main()
