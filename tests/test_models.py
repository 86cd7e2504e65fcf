import functools
import json
import selectors
import shutil
import socket
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file
from toys import normal, relative_error

import jtrace

TIMM = Path(__file__).parent / "data" / "timm_outputs.npz"
X = normal(0, 32, 32, 3)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize("name", ["resnet18", *map(slow, ["resnet50.a1_in1k", "timm/vgg16.tv_in1k", "inception_v3"])])
def test_pretrained_models_match_timm(name):
    stem = name.removeprefix("timm/") + ("" if "." in name else ".tv_in1k")
    truth = {
        part: np.load(TIMM)[f"{stem}/{part}"].astype(np.float32) for part in ("input_sample", "logits", "gradient")
    }
    model = jtrace.models.load(name)
    x = model.preprocess(jtrace.read_image(jtrace.sample_photo()))
    assert_allclose(x[::16, ::16], truth["input_sample"], atol=1e-5)
    assert_allclose(model(x[None])[0], truth["logits"], atol=1e-3)
    result = jtrace.gradient(model, x)
    assert relative_error(result.values, truth["gradient"]) < 0.01
    assert "cat" in model.labels[result.target]


@pytest.mark.parametrize(
    ("architecture", "parameters"),
    [
        ("resnet34", 21_797_672),
        ("resnet101", 44_549_160),
        ("resnet152", 60_192_808),
        ("resnext50_32x4d", 25_028_904),
        ("resnext101_32x8d", 88_791_336),
        ("wide_resnet50_2", 68_883_240),
        ("vgg16_bn", 138_365_992),
        ("convnext_tiny", 28_589_128),
        ("vgg11", 132_863_336),
        ("vgg13", 133_047_848),
        ("vgg19", 143_667_240),
    ],
)
@pytest.mark.slow
def test_other_depths_have_torchvisions_parameter_counts(architecture, parameters):
    from flax import nnx

    model = nnx.eval_shape(lambda: jtrace.models.create(architecture))
    assert sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param))) == parameters
    assert jax.eval_shape(lambda model, x: model(x), model, normal(0, 2, 40, 70, 3)).shape == (2, 1000)


@pytest.mark.parametrize(
    ("architecture", "size", "last"),
    [("resnet18", 64, "layer4"), slow("vgg11", 32, "features.18"), slow("inception_v3", 107, "Mixed_7c")],
)
def test_insides_of_each_family(architecture, size, last):
    from flax import nnx

    random = np.random.default_rng(0)

    def fill(leaf):
        fan_in = np.prod(leaf.shape[:-1])
        return jnp.asarray(
            (random.random(leaf.shape, np.float32) - 0.5) * np.float32(3 / fan_in**0.5)
            if leaf.ndim > 1
            else random.uniform(0.2, 0.6, leaf.shape).astype("f")
        )

    model, x = (
        jax.tree.map(fill, nnx.eval_shape(lambda: jtrace.models.create(architecture, 5))),
        normal(0, size, size, 3),
    )
    assert abs(jtrace.full_grad(model, x, 0).gap) < 1e-3
    default, named = (
        jax.eval_shape(lambda layer=layer: jtrace.grad_cam(model, x, 0, layer=layer, upsample=False))
        for layer in (None, last)
    )
    assert default.values.shape == named.values.shape == (2, 2)
    assert jax.eval_shape(lambda: jtrace.guided_backprop(model, x, 0)).values.shape == x.shape


@pytest.mark.slow
def test_training_through_spi_and_changed_weights(small_resnet, key):
    from flax import nnx

    model = jtrace.models.load(small_resnet)

    def penalty(model):
        return (jtrace.spi(model, X, 0, key=key, paths=2, steps=3, batch_size=2).values ** 2).sum()

    # The penalty is quadratic in the head's weights, so Euler's theorem gives the product with its gradient.
    before, gradient = nnx.jit(nnx.value_and_grad(penalty))(model)
    assert_allclose((gradient["fc"]["kernel"][...] * model.fc.kernel[...]).sum(), 2 * before, rtol=1e-3)
    assert np.abs(gradient["conv1"]["kernel"][...]).max() > 0

    logits = model(X[None])
    model.fc.bias[...] += 1
    assert_allclose(model(X[None]), logits + 1, atol=1e-5)


def test_own_labels_and_preprocessing(small_resnet):
    model = jtrace.models.load(small_resnet)
    assert model.labels == ("ant", "bee, honeybee", "$cat$")
    image = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    assert (model.to_image(model.preprocess(image)) == image).all()
    assert model.to_image(model.black).tolist() == [0, 0, 0]
    for shape in [(1, 1, 3), (1, 60_000, 3), (3, 9, 3)]:
        assert_allclose(model.preprocess(np.full(shape, 255, np.uint8)), np.full((32, 32, 3), 2))
    for x, message in [
        (image, "model.preprocess"),
        (X.transpose(2, 0, 1), "channels-first"),
        (X[None], "add the batch axis"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(x[None])
    with pytest.raises(ValueError, match="uint8"):
        model.preprocess(X)


def test_a_new_head_does_not_inherit_names(small_resnet):
    from flax import nnx

    model = jtrace.models.load(small_resnet)
    model.fc = nnx.Linear(512, 2, rngs=nnx.Rngs(0))
    assert (model.labels, model.synsets) == (("0", "1"), ())


@pytest.mark.slow
def test_an_edited_network_computes_what_its_layers_do(small_resnet):
    from flax import nnx

    model, rngs = jtrace.models.load(small_resnet), nnx.Rngs(0)

    def adapt():
        model.fc = nnx.LoRALinear(512, 3, lora_rank=2, rngs=rngs)
        model.fc.lora.lora_b[...] = normal(1, 2, 3)

    def dilate():
        model.layer1[0].conv2 = nnx.Conv(64, 64, (3, 3), kernel_dilation=2, use_bias=False, rngs=rngs)

    def deepen():
        model.fc = nnx.Sequential(nnx.Linear(512, 7, rngs=rngs), jax.nn.relu, nnx.Linear(7, 2, rngs=rngs))
        model.layer2[1] = nnx.Conv(128, 128, (1, 1), rngs=rngs)

    def plain_logits(x):
        x = nnx.max_pool(jax.nn.relu(model.bn1(model.conv1(x[None]))), (3, 3), (2, 2), [(1, 1)] * 2)
        for block in (*model.layer1, *model.layer2, *model.layer3, *model.layer4):
            x = block(x)
        return model.fc(x.mean((1, 2)))[0]

    before = jtrace.gradient(model, X, 1).values
    for edit in (adapt, dilate, deepen):
        edit()
        truth = jax.jit(jax.grad(lambda x: plain_logits(x)[1]))(X)
        assert relative_error(jtrace.gradient(model, X, 1).values, truth) < 0.01
        assert relative_error(before, truth) > 0.1
        before = truth
    assert model.labels == ("0", "1")


def test_a_prepared_network_and_a_tap_of_ones_own(small_resnet):
    model, names = jtrace.models.load(small_resnet), []

    def spy(name, *args, **kwargs):
        names.append(name)
        return jtrace.no_tap(name, *args, **kwargs)

    prepared = model.prepared()
    jax.eval_shape(lambda: prepared(X[None], tap=spy))
    assert names[:4] == ["conv1", "layer1.0.conv1", "layer1.0.conv2", "layer1.0"] and names[-1] == "fc"
    explain = functools.partial(jtrace.grad_cam, x=X, target=0, layer="layer2", relu=False)
    truth = explain(model).values
    for form in (prepared, jtrace.bind(lambda batch: model(batch))):
        assert_allclose(explain(form).values, truth, atol=1e-5)
    # Batch norm's square root belongs to the work on weights, which was done ahead.
    assert "rsqrt" not in jax.jit(explain).lower(prepared).as_text()
    assert "rsqrt" in jax.jit(explain).lower(model).as_text()
    assert jax.eval_shape(lambda: jtrace.gradient(prepared, X[:20], 0)).values.shape == (20, 32, 3)


def test_a_subclass_is_explained_with_its_own_call(small_resnet):
    model = jtrace.models.load(small_resnet)
    plain = jtrace.gradient(model, X, 0).values

    class Negated(type(model)):
        def __call__(self, x):
            return -super().__call__(x)

    model.__class__ = Negated
    assert_allclose(jtrace.gradient(model, X, 0).values, -plain, atol=1e-5)


def test_loading_is_strict(small_resnet, tmp_path):
    folder = shutil.copytree(small_resnet, tmp_path / "copy")
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps({name: value for name, value in config.items() if name != "label_names"})
    )
    assert jtrace.models.load(folder).labels == ("0", "1", "2")

    lacking = {name: tensor for name, tensor in tensors.items() if name != "bn1.bias"}
    extra, resized = tensors | {"se.weight": np.ones(1)}, tensors | {"fc.bias": np.ones(4)}
    for changed, message in [
        (lacking, "lacks bn1.bias"),
        (extra, "unexpected se.weight"),
        (resized, r"fc.bias has shape \(4,\)"),
    ]:
        save_file(changed, folder / "model.safetensors")
        with pytest.raises(ValueError, match=message):
            jtrace.models.load(folder)
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ValueError, match="damaged"):
        jtrace.models.load(folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="never read"):
        jtrace.models.load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"crop_pct": 0}, "crop_pct must be"),
        ({"std": [0.2, 0, 0.2]}, "std must be"),
        ({"mean": [float("nan")] * 3}, "mean must be"),
        ({"input_size": [3, 100_000, 32]}, "input_size must be"),
        ({"num_classes": 10**9}, "num_classes can be at most"),
        ({"model_args": {"global_pool": "max"}}, "change the architecture: global_pool"),
        ({"model_args": {"global_pool": "avg", "drop_rate": 0.1}}, None),
    ],
)
def test_each_field_of_a_configuration_is_checked(small_resnet, tmp_path, change, message):
    config = json.loads((small_resnet / "config.json").read_text())
    (config["pretrained_cfg"] if change.keys() <= config["pretrained_cfg"].keys() else config).update(change)
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").symlink_to(small_resnet / "model.safetensors")
    if message is None:
        assert jtrace.models.load(tmp_path).labels[0] == "ant"
    else:
        with pytest.raises(ValueError, match=message):
            jtrace.models.load(tmp_path)


def test_names_as_timm_takes_them(small_resnet, monkeypatch):
    asked = set()

    def download(repository, file, revision):
        asked.add((repository, revision))
        return small_resnet / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    for name in ("hf-hub:someone/net@v2", "hf_hub:someone/net", f"local-dir:{small_resnet}"):
        jtrace.models.load(name)
    assert asked == {("someone/net", "v2"), ("someone/net", None)}
    with pytest.raises(ValueError, match="Pass a folder"):
        jtrace.models.load("a.safetensors")


def test_a_failed_download_says_what_to_do(monkeypatch):
    def offline(*args, **kwargs):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(OSError, match=r"timm/vgg19.tv_in1k.*pass that folder"):
        jtrace.models.load("vgg19")
    with pytest.raises(ValueError, match="resnet18, resnet34"):
        jtrace.models.load("resnet19")


def test_class_names():
    from jtrace.scoring.labels import ClassIndex, imagenet

    classes = ClassIndex(*imagenet()[::-1])
    assert [classes.find(name) for name in ("Egyptian_cat", "tabby cat", "n01440764", "065", "maillot")] == [
        285,
        281,
        0,
        65,
        638,
    ]
    stars = ClassIndex(["1", "2", "3"])
    assert [stars.find(name) for name in ("0", "3", "index:1", "name:1")] == [0, 2, 1, 0]
    with pytest.raises(ValueError, match="fits several"):
        stars.find("1")
    for name, message in [("crane", "134.*517"), ("tigr cat", "'tiger cat'"), ("1000", "0 to 999")]:
        with pytest.raises(ValueError, match=message):
            classes.find(name)


def test_a_mirrors_endless_timeout_does_not_overflow(small_resnet, monkeypatch):
    from huggingface_hub import constants

    def download(repository, name, revision):
        ours, theirs = socket.socketpair()
        with ours, theirs, selectors.DefaultSelector() as selector:  # as the hub's client waits for a connection
            selector.register(ours, selectors.EVENT_WRITE)
            selector.select(constants.HF_HUB_ETAG_TIMEOUT)
        return small_resnet / name

    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert jtrace.models.load("resnet18").labels[0] == "ant"
