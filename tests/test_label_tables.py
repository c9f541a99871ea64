"""Image labels and splits from tables and lists."""

import random
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from image_directory_support import (
    CLASSES,
    assert_dataset,
    encode_labels,
    write_file,
    write_images,
    write_table,
)

from nbrf_jax import InputError
from nbrf_jax.data.sources import read_dataset

# The image path pattern, and the table's name, header and row pattern.
TABLE_FORMATS = [
    ("images/{i}.png", "data.csv", "filename,label", "{name},{c}"),
    ("{i}.png", "labels.tsv", "label\tid", "{c}\t{stem}"),
    ("images/00{i}.png", "labels.csv", ",id,class", "{i},{stem},{c}"),
    ("images/p{i}.png", "labels.csv", "", "{name};{c}"),
    ("images/p{i}.png", "labels.txt", "", "{path} {c}"),
    ("images/{i}.png", "labels.csv", "path,breed", "C:\\Users\\me\\images\\{name},{c}"),
    ("images/{i}.png", "labels.csv", "Image,Label", "/kaggle/input/old/{stem}.JPG,{c}"),
    ("images/{i}.png", "meta/labels.csv", "image,species", "../{path},{c}"),
    ("images/p{i}.png", "meta/labels.csv", "image_id,diagnosis", "{stem},{c}"),
    ("{i}.png", "metadata.jsonl", "", '{{"file_name": "{name}", "label": "{c}", "n": {i}}}'),
    ("a/{i}.png", "metadata.csv", "file_name,class_id,class_name", "{path},{k},{c}"),
    (
        "HAM_images_part_{k}/I_{i}.png",
        "x.csv",
        "lesion_id,image_id,dx,age",
        "H{i},{stem},{c},{i}.5",
    ),
    ("img/T_{i}.png", "truth.csv", "image_id,{classes}", "{stem},{one_hot}"),
]


@pytest.mark.parametrize(("pattern", "name", "header", "row"), TABLE_FORMATS)
def test_label_table_is_read_from_its_path_or_directory(pattern, name, header, row):
    files = write_images(pattern, count=12)
    write_table(name, header.format(classes=",".join(CLASSES)), row, files)
    for source in ("set", f"set/{name}"):
        assert name in assert_dataset(files, source=source).layout


@given(
    st.sampled_from(TABLE_FORMATS),
    st.lists(st.sampled_from(["Émeu", "猫", "train", "mask", "x1"]), min_size=2, unique=True),
    st.integers(10, 30),
    st.booleans(),
)
def test_label_table_round_trips_random_datasets(table_format, classes, count, pass_directory):
    pattern, name, header, row = table_format
    root = Path(tempfile.mkdtemp(dir=".")).name
    files = write_images(pattern, classes, count, root)
    shuffled = dict(random.Random(count).sample(sorted(files.items()), count))
    write_table(name, header.format(classes=",".join(sorted(classes))), row, shuffled, root)
    assert_dataset(files, source=root if pass_directory else Path(root, name))


def test_roboflow_export_is_read():
    splits = [write_images(split + "/{i}_jpg.rf.0a.jpg") for split in ("train", "valid", "test")]
    for split, files in zip(("train", "valid", "test"), splits, strict=True):
        write_table(f"{split}/_classes.csv", "filename, ant, bee, fly", "{name}, {one_hot}", files)
    write_file("set/README.roboflow.txt", "Exported with 18 images.")
    assert_dataset(splits[0] | splits[1], splits[2])


@pytest.mark.parametrize("name", ["labels.csv", "train.csv"])
def test_competition_test_split_without_labels_is_excluded(name):
    train, test = write_images("train/{i}.png"), write_images("test/{i}.png")
    write_table(name, "id,label", "{stem},{k}", train)
    write_table("test.csv", "id,site", "{stem},arm", test)
    write_table("sample_submission.csv", "id,label", "{stem},0", test)
    assert_dataset(encode_labels(train), notes=["6 test images with no label"])
    assert_dataset(encode_labels(train), source=f"set/{name}")


def test_table_names_determine_splits():
    train, val, test = (write_images(f"images/{prefix}{{i}}.png") for prefix in "abc")
    for name, files in (("train_labels", train), ("val", val), ("Testing_set", test)):
        write_table(f"{name}.csv", "file,label", "{name},{c}", files)
    assert_dataset(train | val, test)
    assert_dataset(test, source="set/Testing_set.csv")


@pytest.mark.parametrize(("column", "values"), [("split", ("train", "test")), ("is_valid", (0, 1))])
def test_split_column_determines_splits(column, values):
    train, test = write_images("images/a{i}.png"), write_images("images/b{i}.png")
    split_values = zip((train, test), values, strict=True)
    rows = [
        f"{Path(path).name},{label},{value}"
        for files, value in split_values
        for path, label in files.items()
    ]
    write_file("set/labels.csv", "\n".join([f"name,label,{column}", *rows]))
    assert_dataset(train, test)


def test_tiny_imagenet_validation_annotations_are_read():
    train, val = (
        write_images("train/{c}/images/{c}_{i}.JPEG"),
        write_images("val/images/val_{i}.JPEG"),
    )
    write_images("test/images/test_{i}.JPEG")
    write_table("val/val_annotations.txt", "", "{name}\t{c}\t0\t{i}\t15\t15", val)
    write_table("train/ant/ant_boxes.txt", "", "{name}\t0\t{i}\t15\t15", train)
    write_file("set/wnids.txt", "\n".join(CLASSES))
    assert_dataset(train, val)


def test_gtsrb_test_labels_match_directory_names():
    classes = ("00000", "00001", "00002")
    train = write_images("Final_Training/Images/{c}/0_{i}.ppm", classes)
    test = write_images("Final_Test/Images/0000{i}.ppm", classes)
    header, row = "Filename;Width;Roi.X1;ClassId", "{name};3{i};5;{k}"
    write_table("Final_Test/Images/GT-final_test.csv", header, row, test)
    assert_dataset(train, test)


def test_integer_test_labels_are_mapped_through_training_table():
    train, test = write_images("Train/{c}/{i}.png"), write_images("Test/{i}.png")
    write_table("Train.csv", "Width,ClassId,Path", "3{i},{k},{path}", train)
    write_table("Test.csv", "Width,ClassId,Path", "3{i},{k},{path}", test)
    write_table("Meta.csv", "Path,ClassId", "{path},{k}", write_images("Meta/{k}.png"))
    assert_dataset(train, test, notes=["3 images outside"])


def test_food_101_lists_determine_splits():
    train, test = write_images("food/images/{c}/1{i}.jpg"), write_images("food/images/{c}/2{i}.jpg")
    write_table("food/meta/train.txt", "", "{c}/{stem}", train)
    write_table("food/meta/test.txt", "", "{c}/{stem}", test)
    write_file("set/food/meta/classes.txt", "\n".join(CLASSES))
    assert_dataset(train, test)
    write_table("food/meta/test2.txt", "", "{c}/{stem}", train)
    assert_dataset(train | test, notes=["conflicting splits"])


def test_oxford_pets_combines_file_name_labels_with_split_lists():
    train, test = write_images("images/{c}_1{i}.jpg"), write_images("images/{c}_2{i}.jpg")
    write_table("annotations/trainval.txt", "", "{stem} {k} 1 {k}", train)
    write_table("annotations/test.txt", "", "{stem} {k} 1 {k}", test)
    assert_dataset(train, test)


def test_cub_splits_are_joined_by_image_id():
    train, test = write_images("images/{c}/a{i}.jpg"), write_images("images/{c}/b{i}.jpg")
    write_table("images.txt", "", "{i} {c}/{name}", train | test)
    write_file("set/train_test_split.txt", "".join(f"{i} {int(i < 6)}\n" for i in range(12)))
    assert_dataset(train, test)


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("metadata.csv", "file_name,text", "{path},a photo of number {i}"),
        ("metadata.csv", "file_name,photographer", "{path},me"),
        ("noisy.csv", "path,noisy_labels_0,noisy_labels_50", "{path},{c},ant"),
        ("answers.csv", "path,label,best_class,score", "{path},unknown,ant,0.5"),
        ("broken.csv", "a,b", '"{path}'),
    ],
)
def test_unrelated_table_does_not_change_directory_labels(name, header, row):
    files = write_images("{c}/p{i}.png", count=12)
    write_table(name, header, row, files)
    assert_dataset(files)


def test_label_column_overrides_unrelated_directory_names():
    files = write_images("north/p{i}.png") | write_images("south/q{i}.png")
    write_table("metadata.csv", "file_name,label", "{path},{c}", files)
    assert_dataset(files, notes=["not the directory names (north, south)"])


def test_metadata_column_with_comma_does_not_override_directory_labels():
    files = write_images("north/p{i}.png", ["north"]) | write_images("south/q{i}.png", ["south"])
    write_table("metadata.csv", 'file_name,"city, country"', "{path},Paris", files)
    assert_dataset(files)


def test_conflicting_table_requires_column_option():
    files = write_images("{c}/p{i}.png")
    corrected = files | {"set/ant/p0.png": "bee"}
    write_table("labels.csv", "file,label", "{name},{c}", corrected)
    with pytest.raises(InputError, match="label the images differently"):
        read_dataset("set")
    assert_dataset(corrected, label_column="label")
    assert_dataset(files, drop_columns=("label",))


def test_unmatched_rows_and_images_are_reported():
    files = write_images("images/{i}.png", count=12)
    write_table("labels.csv", "file,label", "{name},{c}", files | {"set/images/0.png": "NA"})
    Path("set/images/1.png").unlink()
    write_images("images/new{i}.png", count=2)
    notes = ["1 row with no matching image, such as 1.png", "3 images with no label"]
    assert_dataset(dict(list(files.items())[2:]), notes=notes)


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("file,colour,shape", "{name},{c},s{i}", "could each be the label"),
        ("file,ant,bee,fly,wet", "{name},{one_hot},1", "multi-label"),
        ("file,labels", "{name},{c}\n{name},wasp", "more than one label"),
        ("file_name,text", "{name},a photo of number {i}", "is not a class label"),
        ("filename,class,xmin,ymin,xmax,ymax", "{name},{c},1,2,3,{i}", "object detection"),
    ],
)
def test_ambiguous_table_is_rejected(header, row, message):
    write_table("x.csv", header, row, write_images("images/p{i}.png"))
    for source in ("set", "set/x.csv"):
        with pytest.raises(InputError, match=message):
            read_dataset(source)


def test_compound_labels_are_rejected_as_multi_label():
    write_table(
        "x.csv", "file,label", "{name},{c}", write_images("{i}.png", ["rust", "scab", "rust|scab"])
    )
    with pytest.raises(InputError, match="multi-label"):
        read_dataset("set")


def test_ambiguous_file_name_is_rejected():
    files = write_images("batch1/{i}.png")
    write_images("batch2/{i}.png")
    write_table("x.csv", "file,label", "{name},{c}", files)
    with pytest.raises(InputError, match=r"could be batch1/0\.png or batch2/0\.png"):
        read_dataset("set")


def test_table_with_missing_images_is_rejected():
    write_file("x.csv", "file,label\na.png,cat\nb.png,dog\n")
    write_file("ids.csv", "id,label\n0,1\n1,0\n2,1\n")
    for source in ("x.csv", "ids.csv"):
        with pytest.raises(InputError, match="image"):
            read_dataset(source)


def test_feature_table_ignores_numbered_images():
    write_table(
        "x.csv", "id,length,width,label", "{stem},{i}.5,1{i}.5,{c}", write_images("{i}.png")
    )
    assert read_dataset("set/x.csv").feature_names == ("length", "width")
