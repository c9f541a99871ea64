"""Directory layouts: detection of splits and classes, excluded files and rejected layouts."""

import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from image_directory_support import CLASSES, PNG, assert_dataset, write_file, write_images
from PIL import Image

from nbrf_jax import InputError
from nbrf_jax.data.image_directory import listing
from nbrf_jax.data.sources import read_dataset, read_ood_inputs


def write_layout(patterns, classes=CLASSES, root="set"):
    """Write 2 images per class for each of the `|`-separated patterns."""
    groups = (
        write_images(f"{pattern}.png", classes, 2 * len(classes), root)
        for pattern in patterns.split("|")
        if pattern
    )
    return {path: label for labels in groups for path, label in labels.items()}


# Path patterns of the training, test and excluded images.
LAYOUTS = [
    ("{c}/{i}", "", ""),
    ("archive/Insects/{c}/{i}", "", "archive/banner"),
    ("{c}/{i}|{c}/more/{i}", "", ""),
    ("{c}/2023/{i}|{c}/2024/{i}", "", ""),
    ("{c}/{c}/{i}", "", ""),
    ("{c}/1/{i}|{c}/2/{i}", "", ""),
    ("patient{i}/{c}/scan", "", ""),
    ("train/{c}/{i}", "train/val/{c}/{i}", "test/{i}"),
    ("{c}/{i}_image", "", "{c}/{i}_mask|{c}/thumbnails/{i}_image"),
    ("{c}/images/a{i}", "", "{c}/masks/b{i}"),
    ("fold1/{c}/{i}|fold2/{c}/{i}", "", ""),
    ("images/{c}/{i}", "", "plots/{i}"),
    ("Insects/{c}/{i}", "", "docs/{i}"),
    ("{c}/{i}", "", "unsorted/{i}"),
    ("train/{c}/{i}", "", ""),
    ("Train/{c}/{i}", "TEST/{c}/{i}", "overview"),
    ("train/{c}/{i}", "val/{c}/{i}", ""),
    ("train/{c}/{i}|valid/{c}/{i}", "test/{c}/{i}", ""),
    ("training_set/{c}/{i}", "test_set/{c}/{i}", "single_prediction/{i}"),
    ("TrainingData/{c}/{i}", "testdata/{c}/{i}", ""),
    ("train2017/{c}/{i}", "val2017/{c}/{i}", "test2017/{i}"),
    ("treino/{c}/{i}", "teste/{c}/{i}", ""),
    ("seg_train/seg_train/{c}/{i}", "seg_test/seg_test/{c}/{i}", "seg_pred/seg_pred/{i}"),
    ("asl_alphabet_train/asl_alphabet_train/{c}/{i}", "", "asl_alphabet_test/{c}_test"),
    ("GTSRB/Final_Training/Images/{c}/{i}", "", "GTSRB/Final_Test/Images/{i}"),
    ("Training/{c}/{i}", "Test/{c}/{i}", "test-multiple_fruits/{i}|papers/{i}"),
    ("train/{c}/{i}", "test/{c}/{i}", "train_augmented/{c}/{i}"),
    ("train/{c}/{i}", "test_new_camera/{c}/{i}", ""),
    ("train/train/{c}/{i}", "test/test/{c}/{i}", ""),
    ("train/insects/{c}/{i}", "test/insects/{c}/{i}", ""),
    ("images/train/{c}/{i}", "images/validation/{c}/{i}", ""),
    (
        "Plants (new)/Plants (new)/train/{c}/{i}",
        "Plants (new)/Plants (new)/valid/{c}/{i}",
        "test/test/{i}",
    ),
    ("train/{c}/{i}", "", "test/unknown/{i}"),
    ("train/{c}/{i}", "", "test1/{i}"),
    ("train/{c}/{i}", "val/{c}/{i}", "test/test/{i}"),
    ("train/{c}/images/{i}", "", "test/images/{i}"),
    ("{c}/train/{i}", "{c}/test/{i}", ""),
    ("{c}/Training/images/{i}|{c}/val/{i}", "{c}/{c}_test/{i}", ""),
    ("{c}/{i}", "test/{c}/{i}", ""),
    ("train_{c}/{i}", "test_{c}/{i}", ""),
    ("train/{c}.{i}", "", "test1/{i}"),
    ("images/{c}_{i}", "", "annotations/trimaps/{c}_{i}"),
    ("{c}/{i}", "", "{c}/{i}_mask|{c}/{i}_mask_1"),
    ("{c}/{i}", "", "{c}/masks/{i}"),
    ("{c}/{i}", "", "masks/{c}/{i}"),
    ("{c}/images/{i}", "", "{c}/masks/{i}"),
    ("train/{c}/images/{i}", "test/{c}/images/{i}", "train/{c}/lung masks/{i}"),
    ("images/{c}/{i}", "", "segmentations/{c}/{i}"),
    ("{c}/{c}/{i}", "", "{c}/{c} GT/{i}"),
    ("{c}/{i}", "", "{c}_mask/{i}"),
    ("{c}/{i}", "", "{c}/.ipynb_checkpoints/{i}|.trash/{i}"),
]


@pytest.mark.parametrize(("train", "test", "excluded"), LAYOUTS)
def test_read_dataset_parses_layout_and_counts_excluded_images(train, test, excluded):
    excluded_images = write_layout(excluded)
    dataset = assert_dataset(write_layout(train), write_layout(test))
    counts = [int(note.split()[2]) for note in dataset.notes if note.startswith("Left out")]
    assert sum(counts) == len(excluded_images)


RESERVED_NAMES = [
    "train",
    "test",
    "test tube",
    "mask",
    "train station",
    "valid",
    "no mask",
    "runs",
    "0",
    "7",
]
ORDINARY_NAMES = ["Émeu", "猫", "great tit", "a.b", "B-52", "007"]


@given(
    st.sampled_from([row for row in LAYOUTS if "/{c}/" in f"/{row[0]}" and "_mask/" not in row[2]]),
    st.lists(st.sampled_from(ORDINARY_NAMES), min_size=2, max_size=5, unique=True),
    st.sampled_from(["", "archive (2)", "my set/v2"]),
    st.sampled_from([".DS_Store", "Thumbs.db", "README.txt", "._0.png", "desktop.ini"]),
)
def test_read_dataset_round_trips_random_layouts(layout, classes, wrapper, stray_file):
    root = Path(tempfile.mkdtemp(dir=".")).name
    train, test, _ = (write_layout(pattern, classes, Path(root, wrapper)) for pattern in layout)
    for path in train:
        write_file(Path(path).with_name(stray_file), "stray")
    # Numbered subdirectories are ambiguous if a class name also contains a digit.
    if "{c}/1/" in layout[0] and any(map(str.isdigit, "".join(classes))):
        with pytest.raises(InputError, match="either level could be the classes"):
            read_dataset(root)
    else:
        assert_dataset(train, test, root)


@given(
    st.sampled_from([("{c}/{i}", ""), ("train/{c}/{i}", "test/{c}/{i}"), ("{c}/images/{i}", "")]),
    st.lists(st.sampled_from(RESERVED_NAMES), min_size=1, max_size=2, unique=True),
    st.lists(st.sampled_from(ORDINARY_NAMES), min_size=1, max_size=2, unique=True),
)
def test_classes_named_like_splits_or_masks_are_read_as_classes(
    layout, reserved_names, ordinary_names
):
    root = Path(tempfile.mkdtemp(dir=".")).name
    assert_dataset(
        *(write_layout(pattern, reserved_names + ordinary_names, root) for pattern in layout), root
    )


@pytest.mark.parametrize(
    "classes",
    [("face", "face_mask"), ("mask", "no_mask"), ("train station", "test tube"), ("valid", "void")],
)
def test_classes_with_equal_file_names_are_read_as_classes(classes):
    assert_dataset({path: label for label in classes for path in write_images(label + "/{i}.png")})


def test_class_named_masks_is_kept_beside_class_named_photos():
    assert_dataset(write_images("{c}/{i}.png", ["masks", "photos", "real"]))


def test_class_named_train_is_not_parsed_as_split():
    vehicles = ("train", "car", "bus")
    assert_dataset(write_layout("{c}/train/{i}", vehicles), write_layout("{c}/test/{i}", vehicles))
    assert_dataset(write_layout("{c}/{i}/front", vehicles, "other"), source="other")


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ("IMG_{i}|DSC_{i}", "no labels; put each class"),
        ("train/{i}|valid/{i}|test/{i}", "no class directories, only test, train, valid"),
        ("images/{i}|masks/{i}", "masks, which are for segmentation"),
        ("train/{i}|train_masks/{i}_mask|test/{i}", "masks, which are for segmentation"),
        ("images_part_1/{i}|images_part_2/{i}", "no labels"),
        ("{c}/{i}|more/{c}/{i}", "more appears to contain classes"),
        ("p{i}/{c}/scan", "either level could be the classes"),
        ("{c}/{i}|loose", r"loose\.png is in no class"),
        ("train/{c}/{i}|test/{c}/{i}|test/loose", r"loose\.png is in no class"),
        ("color/{c}/{i}|grayscale/{c}/{i}", "color, grayscale each contain ant, bee, fly"),
        ("nut/train/{c}/{i}|nut/test/{c}/{i}|cable/train/{c}/{i}|cable/test/{c}/{i}", "several"),
        ("train/{c}/{i}|train/{c}/a{i}|final/{c}/{i}", "whether train is a split"),
        ("train/{c}/{i}|test/{k}/{i}", "none of the training classes"),
        (
            "Insects/{c}/{i}|Insects/{c}/a{i}|Insects/{c}/b{i}|misc/one",
            "pass only the directory Insects",
        ),
    ],
)
def test_ambiguous_layout_is_rejected_but_readable_as_ood_set(patterns, message):
    write_layout(patterns)
    with pytest.raises(InputError, match=message):
        read_dataset("set")
    assert len(read_ood_inputs(["set"])["set"]) >= 6


@pytest.mark.parametrize(
    ("image_patterns", "annotations"),
    [
        ("train/images/{i}|valid/images/{i}", "train/labels/{i}.txt|data.yaml"),
        ("images/train/a{i}|images/val/b{i}", "labels/train/a{i}.txt|labels/val/b{i}.txt"),
        ("train/{i}|test/{i}", "train/_annotations.coco.json"),
        ("train2017/{i}|val2017/{i}", "annotations/instances_train2017.json"),
        ("JPEGImages/{i}|SegmentationClass/0", "Annotations/{i}.xml"),
        ("images/{i}|drawn/{i}", "labels/{i}.txt"),
        ("images/{c}_{i}", "labels/{c}_{i}.txt"),
    ],
)
def test_detection_dataset_is_rejected(image_patterns, annotations):
    write_layout(image_patterns)
    for pattern in annotations.split("|"):
        for index in range(6):
            write_file(
                "set/" + pattern.format(i=index, c=CLASSES[index % 3]), "0 0.5 0.5 0.2 0.2\n"
            )
    with pytest.raises(InputError, match="object detection"):
        read_dataset("set")


def test_missing_labels_error_mentions_masks_only_if_detected():
    write_layout("IMG_{i}|.masks/{i}")
    with pytest.raises(InputError, match="no labels; put each class"):
        read_dataset("set")


def test_mvtec_layout_keeps_single_training_class():
    train, test = (
        write_images("train/{c}/{i}.png", ["good"]),
        write_images("test/{c}/{i}.png", ["good", "cut"]),
    )
    write_images("ground_truth/cut/{i}_mask.png")
    assert_dataset(train, test, notes=["masks"])


@pytest.mark.parametrize(
    "copy_path", ["set/insects/insects", "set/insects/backup", "set/insects - Copy"]
)
@pytest.mark.parametrize("layout", [("{c}/{i}", ""), ("train/{c}/{i}", "test/{c}/{i}")])
def test_duplicate_directory_is_excluded(copy_path, layout):
    train, test = (write_layout(pattern, root="set/insects") for pattern in layout)
    shutil.move(shutil.copytree("set/insects", "copy"), copy_path)
    assert_dataset(train, test, notes=[f"{len(train | test)} images in a duplicate directory"])


def test_test_class_names_are_aligned_with_training_classes():
    train = write_images("train/{c}/{i}.png", ["Cat", "dog", "émeu"])
    test = write_images("test/{c}/{i}.png", ["cat", "dog ", "e\u0301meu"])
    assert_dataset(train, dict(zip(test, train.values(), strict=True)), notes=["cat is read as"])


def test_output_directories_are_excluded():
    train = write_images("{c}/{i}.png")
    for file in ("runs/a/config.toml", "runs/a/model.safetensors", "runs/a/curves.png"):
        write_file(f"set/{file}", PNG)
    write_images("runs/report/{i}.png")
    write_images("explanations/0000{i}-photo.png")
    write_images("sorted/{c}/{i}.png")
    write_file(f"set/sorted/{listing.OUTPUT_MARKER}", "")
    assert_dataset(train, notes=["19 images written by nbrf"])
    assert list(listing.find_images(Path("set"))) == sorted(map(str, map(Path, train)))
    assert len(read_dataset("set/sorted").train.inputs) == 6


def test_listing_follows_symlinks_and_detects_images_by_content():
    train = write_images("{c}/{i}.png")
    write_images("{i}.png", root="elsewhere")
    Path("set/ant/loop").symlink_to(Path("set").resolve())
    Path("set/ant/linked.png").symlink_to(Path("elsewhere/0.png").resolve())
    Path("set/gone").symlink_to("nowhere")
    write_file("set/bee/no suffix", PNG)
    Image.new("L", (2, 2)).save("set/fly/x.jp2")
    extra_images = {"set/ant/linked.png": "ant", "set/bee/no suffix": "bee", "set/fly/x.jp2": "fly"}
    assert_dataset(train | extra_images, notes=["1 symbolic link with no target"])


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("x.tar.gz", "extract"),
        ("x.parquet", "one directory per class"),
        ("x.mat", "savez"),
        ("x.xlsx", "CSV"),
    ],
)
def test_unsupported_format_error_includes_hint(name, hint):
    write_file(f"set/{name}", b"\0")
    for source in ("set", f"set/{name}"):
        with pytest.raises(InputError, match=hint):
            read_dataset(source)


def test_listing_rejects_file_count_over_limit(monkeypatch):
    write_images("{c}/{i}.png")
    monkeypatch.setattr(listing, "MAX_FILE_COUNT", 5)
    with pytest.raises(InputError, match="over the limit of 5 files"):
        read_dataset("set")


@pytest.mark.parametrize("pattern", ["train/{c}/{i}.png", "{c}/masks/{i}.png|{c}/images/{i}.png"])
def test_listing_call_count_grows_linearly(pattern):
    def count_calls(count):
        for image_pattern in pattern.split("|"):
            write_images(image_pattern, [f"c{k}" for k in range(count // 2)], count, str(count))
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            read_dataset(str(count))
        finally:
            sys.setprofile(None)
        return len(events)

    count_calls(4)
    assert count_calls(400) < 4.4 * count_calls(100)
