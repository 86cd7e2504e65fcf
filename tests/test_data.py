"""Data sets as people have them, and labels that are numbered in other ways than the model's."""

import io
import tarfile

import datasets
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from job import run
from scipy.io import savemat

import jtrace
from jtrace.runs.data import numbering
from jtrace.runs.data.example import Columns
from jtrace.runs.data.sources import open_source
from jtrace.runs.data.targets import Targets
from jtrace.runs.hosts import slurm_gpus
from jtrace.scoring.labels import ClassIndex, imagenet

SYNSETS, _ = imagenet()
TRUTH = [65, 970, 230]
NAMES = [f"ILSVRC2012_val_{number:08d}.JPEG" for number in (1, 2, 3)]


def labels_of(data, split=None):
    return {one.name: one.label for one in open_source(data, split, None, Columns()).examples()}


def write_devkit(folder):
    folder.mkdir(parents=True)
    backwards = [(1000 - index, synset) for index, synset in enumerate(SYNSETS)]
    savemat(folder / "meta.mat", {"synsets": np.array(backwards, [("ILSVRC2012_ID", "O"), ("WNID", "O")])})
    (folder / "ILSVRC2012_validation_ground_truth.txt").write_text("".join(f"{1000 - one}\n" for one in TRUTH))


@pytest.mark.parametrize("layout", ["kaggle", "kaggle's images", "caffe", "caffe above", "devkit", "packed devkit"])
def test_imagenet_as_people_download_it(layout, tmp_path, write_photos):
    images = tmp_path / ("ILSVRC/Data/CLS-LOC/val" if "kaggle" in layout else "val")
    write_photos(images, *NAMES)
    if "kaggle" in layout:
        write_photos(images.parent, "train/n01440764/n01440764_1.JPEG", "test/ILSVRC2012_test_00000001.JPEG")
        rows = [
            f"{name[:-5]},{SYNSETS[one]} 1 2 3 4 {SYNSETS[one]} 5 6 7 8 "
            for name, one in zip(NAMES, TRUTH, strict=True)
        ]
        (tmp_path / "LOC_val_solution.csv").write_text("\n".join(["ImageId,PredictionString", *rows[::-1]]))
    elif "caffe" in layout:
        place = tmp_path if "above" in layout else images
        (place / "val.txt").write_text("".join(f"{name} {one}\r\n" for name, one in zip(NAMES, TRUTH, strict=True)))
    elif layout == "devkit":
        write_devkit(tmp_path / "ILSVRC2012_devkit_t12" / "data")
    else:
        write_devkit(tmp_path / ".unpacked")
        with tarfile.open(tmp_path / "ILSVRC2012_devkit_t12.tar.gz", "w:gz") as archive:
            archive.add(tmp_path / ".unpacked", "ILSVRC2012_devkit_t12/data")
    source = open_source(tmp_path if layout in ("kaggle", "devkit") else images, None, None, Columns())
    targets = Targets(ClassIndex.of(None, None, 1000), None, {one.label for one in source.labelled()}, None)
    assert [targets.of(example) for example in source.examples()] == TRUTH


def test_the_devkits_ids_are_never_taken_for_indices(tmp_path, write_photos):
    write_devkit(tmp_path / "data")
    (tmp_path / "data" / "meta.mat").unlink()
    with pytest.raises(ValueError, match=r"meta\.mat must lie beside it"):
        labels_of(write_photos(tmp_path, *NAMES))


def test_a_folders_splits(tmp_path, write_photos):
    write_photos(tmp_path / "a", "train/ant/1.png", "val/dog/2.png")
    assert labels_of(tmp_path / "a") == labels_of(tmp_path / "a", "validation") == {"val/dog/2.png": "dog"}
    assert labels_of(tmp_path / "a", "train") == {"train/ant/1.png": "ant"}
    assert labels_of(write_photos(tmp_path / "b", "train/1.png", "bus/2.png")) == {
        "train/1.png": "train",
        "bus/2.png": "bus",
    }
    (write_photos(tmp_path / "c", "1.png", "2.png") / "metadata.csv").write_text(
        "file_name,label,split\n1.png,0,train\n2.png,1,val"
    )
    assert labels_of(tmp_path / "c", "val") == {"2.png": "1"}
    for data in (tmp_path / "a", tmp_path / "c", np.ones((2, 3))):
        with pytest.raises(ValueError, match="no split 'test'"):
            labels_of(data, "test")


def test_links_never_repeat_an_image(tmp_path, write_photos):
    folder = write_photos(tmp_path / "data", "ant/1.png")
    write_photos(tmp_path, "elsewhere/2.png", "beside.png")
    for link, target in {
        "ant/back": folder,
        "a": folder / "ant",
        "up": tmp_path,
        "dog": tmp_path / "elsewhere",
    }.items():
        (folder / link).symlink_to(target)
    assert labels_of(folder) == {"ant/1.png": "ant", "dog/2.png": "dog"}


@pytest.fixture
def photos(tmp_path, write_photos):
    return [path.read_bytes() for path in sorted(write_photos(tmp_path / "photos", "a.png", "b.png").iterdir())]


def test_webdataset_shards_beside_a_stray_picture(tmp_path, photos, write_photos):
    write_photos(tmp_path / "data", "cover.png")
    with tarfile.open(tmp_path / "data" / "val-0000.tar", "w") as archive:
        for name, content in {"a.png": photos[0], "a.cls": b"3", "b.png": photos[1], "b.cls": b"1"}.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    assert labels_of(tmp_path / "data") == {"a.png": 3, "b.png": 1}


def test_parquet_shards_beside_a_stray_picture_give_their_labels_alone(tmp_path, photos, write_photos, monkeypatch):
    features = datasets.Features({"image": datasets.Image(), "label": datasets.Value("int64")})
    cells = [{"bytes": content, "path": name} for content, name in zip(photos, "ab", strict=True)]
    datasets.Dataset.from_dict({"image": cells, "label": [3, 1]}, features).to_parquet(tmp_path / "data" / "0.parquet")
    assert labels_of(write_photos(tmp_path / "data", "cover.png")) == {"a": 3, "b": 1}

    calls, load = [], datasets.load_dataset

    def hub(*names, **options):
        calls.append((names, options.get("columns")))
        return load("parquet", data_files=str(tmp_path / "data" / "0.parquet"), **options)

    monkeypatch.setattr(datasets, "load_dataset", hub)
    assert [one.label for one in open_source("someone/photos", None, "small", Columns()).labelled()] == [3, 1]
    assert calls == [(("someone/photos", "small"), None), (("someone/photos", "small"), ["label"])]


def test_a_runs_own_tables_in_a_folder_of_images_are_no_shards(tmp_path, photos):
    run(tmp_path / "photos", tmp_path / "photos" / "run", "random")
    assert list(labels_of(tmp_path / "photos")) == ["a.png", "b.png"]


def test_lists_of_files_and_data_frames(tmp_path, photos):
    paths = sorted((tmp_path / "photos").iterdir())
    assert run((paths, ["dog", "ant"]), tmp_path / "out", "random")["target"].tolist() == [3, 0]
    frame = pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0], "y": [0, 1]}, index=[7, 5])
    assert [
        one.load().tolist() for one in open_source((frame[["a", "b"]], frame["y"]), None, None, Columns()).examples()
    ] == [[1, 3], [2, 4]]
    with pytest.raises(ValueError, match=r"frame\[columns\]"):
        labels_of(frame)


def identity_model(labels=None):
    model = jtrace.bind(jnp.multiply, 9)
    model.labels = labels
    return model


def test_numbers_are_read_one_way_for_a_whole_data_set(tmp_path):
    def targets(name, classes, labels, **settings):
        data = np.eye(5, dtype="f")[classes], labels
        return jtrace.evaluate(identity_model(list("12345")), data, "random", tmp_path / name, **settings)[
            "target"
        ].tolist()

    assert targets("indices", [1, 2, 3, 4, 0], [1, 2, 3, 4, 0], limit=4) == [1, 2, 3, 4]
    assert targets("names", [0, 1, 4], [1, 2, 5]) == [0, 1, 4]
    with pytest.raises(ValueError, match="fit both"):
        targets("either", [0, 1], [1, 2])
    assert targets("either", [0, 1], [1, 2], labels_are="names") == [0, 1]


def test_labels_from_1_stop_a_run_before_it_begins(tmp_path):
    classes = np.arange(200) % 9
    inputs = np.eye(10, dtype="f")[classes]
    with pytest.raises(ValueError, match=r"0 of 48\. They seem to count from 1.*check_labels=False"):
        jtrace.evaluate(identity_model(), (inputs, classes + 1), "random", tmp_path / "out", limit=2)
    assert not (tmp_path / "out").exists()
    with pytest.raises(ValueError, match="seem to count from 1"):
        jtrace.evaluate(identity_model(), (inputs, classes + 2), "random", tmp_path / "out")
    labels = np.where(np.arange(200) == 0, classes, classes + 1)
    jtrace.evaluate(identity_model(), (inputs, labels), "random", tmp_path / "out", limit=4, check_labels=False)
    assert "Top-1 accuracy is 25.0% on 4" in (tmp_path / "out" / "report.md").read_text()


@pytest.mark.parametrize(
    ("classes", "lead", "numbered", "stops"),
    [
        (1000, 4, "from 1", True), (1000, 4, "shuffled", True), (10, 3, "shuffled", True), (2, 3, "shuffled", True),
        (1000, 4, "rightly", False), (1000, 1, "rightly", False), (100, 1, "rightly", False),
        (10, 0.3, "rightly", False), (2, 0.1, "rightly", False),
    ],
)  # fmt: skip
def test_a_wrong_numbering_is_told_from_a_hard_data_set(classes, lead, numbered, stops):
    """The true class's logit leads Gaussian noise by `lead`. Among 1,000 classes, 1 is right 1.5% of the time."""
    random, verdicts = np.random.default_rng(0), []
    for _ in range(40):
        truth = random.integers(classes, size=numbering.SAMPLE)
        logits = random.standard_normal((len(truth), classes)) + lead * np.eye(classes)[truth]
        cycle = random.permutation(classes)
        shuffled = np.roll(cycle, 1)[np.argsort(cycle)]
        labels = {"rightly": truth, "from 1": (truth + 1) % classes, "shuffled": shuffled[truth]}[numbered]
        ranks = (logits >= logits[np.arange(len(truth)), labels][:, None]).sum(1)
        verdicts.append(numbering.likely_fault(labels, logits.argmax(1), ranks, classes) is not None)
    assert np.mean(np.array(verdicts) == stops) >= 0.95


@pytest.mark.parametrize(
    ("tasks", "visible", "local", "gpus"),
    [
        ("1(x4)", "0,1,2,3,4,5,6,7", 0, list(range(8))),
        ("8,2", "0,1,2,3", 1, [2, 3]),
        ("4(x2)", "3", 2, [0]),
        ("1,1", "", 0, None),
    ],
)
def test_a_slurm_task_takes_its_share_of_the_nodes_gpus(tasks, visible, local, gpus):
    environment = {"SLURM_STEP_TASKS_PER_NODE": tasks, "CUDA_VISIBLE_DEVICES": visible, "SLURM_NODEID": "1"}
    assert slurm_gpus(environment | {"SLURM_LOCALID": str(local)}) == gpus
