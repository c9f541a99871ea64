import csv
import io
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_bar_images

from nbrf_jax import InputError
from nbrf_jax.data.tabular import csv_reader
from nbrf_jax.data.tabular.tables import read_table, read_table_inputs

IMAGES, LABELS = (x[:12] for x in make_bar_images(12))
IMAGES = IMAGES[:, ::2, ::2]
PIXELS = [f"pixel{i}" for i in range(64)]
HEADER = ["label", *PIXELS]
ROWS = [[str(k), *map(str, x.ravel())] for x, k in zip(IMAGES, LABELS, strict=True)]
VALUES = [[1.5, 20], [2.25, -3], [0.5, 1200], [4.75, 7]]
SPECIES = ["emu", "kiwi", "emu", "kiwi"]
CLEAN_CSV = "a,b,species\n1.5,20,emu\n2.25,-3,kiwi\n0.5,1200,emu\n4.75,7,kiwi\n"
CSV_BODY = CLEAN_CSV.partition("\n")[2]


def format_csv(rows, separator=",", newline="\n"):
    return "".join(separator.join(map(str, row)) + newline for row in rows)


def write_table(content, name="set.csv"):
    content = format_csv(content) if isinstance(content, list) else content
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


def read_content(content, **options):
    return read_table(write_table(content), **options)


def add_column(name, values, text=CLEAN_CSV, prepend=True):
    """Add a column at the start of the CSV `text`, or at its end if `prepend` is false."""
    pairs = zip([name, *values], text.splitlines(), strict=True)
    return format_csv([pair if prepend else pair[::-1] for pair in pairs])


ONE_HOT = np.eye(3, dtype=int)[LABELS].tolist()
PIXEL_TABLES = {
    "clean": [HEADER, *ROWS],
    "no header": format_csv(ROWS).encode("utf-8-sig"),
    "no header, label last": [[*row[1:], row[0]] for row in ROWS],
    "spaces": format_csv(ROWS, " "),
    "savetxt": [[f"{int(x):.18e}" for x in row] for row in ROWS],
    "exponents": [HEADER, *([f"{row[0]}E+00", *row[1:]] for row in ROWS)],
    "unicode text": format_csv([HEADER, *ROWS], "\t", "\r\n").upper().encode("utf-16"),
    "title": format_csv(
        [["sep="], ["Chiffres, année 2024"], [], HEADER, [""] * 65, *ROWS, [""] * 65], ";", "\r"
    ).encode("cp1252"),
    "quoted": [["Digits"] + [""] * 65, *([f'"{x}"' for x in r] + [""] for r in [HEADER, *ROWS])],
    "row numbers": format_csv(
        [["", *PIXELS, "Class"], *([i, *row[1:], row[0]] for i, row in enumerate(ROWS))], ", "
    ),
    "decimal comma": format_csv([HEADER, *([f"{x},0" for x in row] for row in ROWS)], ";"),
    "numbered": [range(65), *ROWS],
    "numbered with a letter": [[f"V{i + 1}" for i in range(65)], *ROWS],
    "numbered beside a label": [["label", *range(64)], *ROWS],
    "reversed": [row[::-1] for row in [HEADER, *ROWS]],
    "any name": [["sign", *PIXELS], *ROWS],
    "extra columns": [["file", "writer", *HEADER], *([f"{r[1]}.png", 4, *r] for r in ROWS)],
    "one-hot": [
        ["class_0", "class_1", "class_2", *PIXELS],
        *([*one_hot, *row[1:]] for one_hot, row in zip(ONE_HOT, ROWS, strict=True)),
    ],
    "one cell": [["emotion", "pixels"], *([row[0], " ".join(row[1:])] for row in ROWS)],
    "one list": [["image", "label"], *([f'"[{", ".join(row[1:])}]"', row[0]] for row in ROWS)],
}


@pytest.mark.parametrize("variant", PIXEL_TABLES)
def test_read_table_parses_pixels_in_any_dialect(variant):
    inputs, labels = read_content(PIXEL_TABLES[variant]).train
    assert inputs.dtype == np.uint8
    np.testing.assert_array_equal(inputs, IMAGES)
    assert labels.tolist() == LABELS.tolist()


FEATURE_TABLES = {
    "clean": CLEAN_CSV,
    "identifier": add_column("Specimen ID", [7, 9, 7, 30]),
    "text identifier": add_column("sampleId", ["s1", "s2", "s3", "s4"]),
    "row numbers": add_column("No.", [1, 2, 3, 4]),
    "index of pandas": add_column("", [5, 0, 3, 9]),
    "row names of R": "a,b,species\n" + add_column("1", "234", CSV_BODY),
    "empty column": CLEAN_CSV.replace(",", ",,"),
    "named empty column": add_column("weight", [""] * 4),
    "comments": add_column("notes", ['"two\nlines"', "", '"a, ""b"""', "ok"], prepend=False),
    "label code": add_column("species_code", [0, 1, 0, 1]),
    "units": "a,b,species\nmm,g,\n" + CSV_BODY,
    "no units": "a,b,species\n-,-,-\n" + CSV_BODY,
    "groups": "size,,kind\n" + CLEAN_CSV,
    "preamble": "Survey\nExported,2024-01-05\nRows,4\n\n" + CLEAN_CSV,
    "pipes": CLEAN_CSV.replace(",", " | "),
    "decimal comma": CLEAN_CSV.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "quoted decimal comma": re.sub(r"(\d)\.(\d+)", r'"\1,\2"', CLEAN_CSV),
    "thousands": CLEAN_CSV.replace("1200", '"1,200"'),
    "typography": CLEAN_CSV.replace("1200", "1\u202f200").replace("-", "\u2212"),
    "spacing": CLEAN_CSV.replace("emu", " emu\xa0", 1) + "  \n,,\n\x1a",
}


@pytest.mark.parametrize("variant", FEATURE_TABLES)
def test_read_table_parses_features_in_any_dialect(variant):
    dataset = read_content(FEATURE_TABLES[variant])
    assert (dataset.train.inputs.tolist(), dataset.train.labels.tolist()) == (VALUES, SPECIES)
    assert (dataset.feature_names, dataset.label_column) == (("a", "b"), "species")
    assert dataset.train.inputs.dtype == np.float32


@pytest.mark.parametrize(
    ("content", "features", "label"),
    [
        ("row,col,label\n0,5,a\n1,3,b\n2,3,a\n", ("row", "col"), "label"),
        ("x,y,z,activity\n1,2,3,sit\n4,5,7,run\n2,2,1,sit\n", ("x", "y", "z"), "activity"),
        ("x,y,shape\n1,2,dot\n4,5,bar\n2,2,dot\n", ("x", "y"), "shape"),
        ("x1,x2,y\n0.5,2,0\n0.25,5,1\n", ("x1", "x2"), "y"),
        ("400,410,420,species\n0.1,0.2,0.4,a\n0.3,0.2,0.1,b\n", ("400", "410", "420"), "species"),
        ("400,410,420,wine\n0.1,0.2,0.4,a\n0.3,0.2,0.1,b\n", ("400", "410", "420"), "wine"),
        (
            "450,560,842,crop\n" + "0.1,0.2,0.4,a\n0.3,0.2,0.1,b\n" * 2,
            ("450", "560", "842"),
            "crop",
        ),
        ("5.1,3.5,1.4,a\n4.9,3,1.4,b\n6,2,1,c\n", None, "4"),
        ("species,mass,year,sex\na,1.5,2007,f\nb,2.5,2008,f\n", ("mass", "year"), "species"),
        ('"a\rmm",b,"c\rmm",label\n1,2,3,p\n3,4,5,q\n', ("a mm", "b", "c mm"), "label"),
        ("ID,OD,label\n1.5,2,a\n2.5,3,b\n", ("ID", "OD"), "label"),
        ("a,a,wet,label\n1,2,True,p\n3,4,False,q\n", ("a", "a.1", "wet"), "label"),
    ],
)
def test_read_table_infers_column_roles(content, features, label):
    dataset = read_content(content)
    assert (dataset.feature_names, dataset.label_column) == (features, label)
    assert len(dataset.train.inputs) == content.count("\n") - (features is not None)


def test_column_options_resolve_ambiguous_table():
    content = "species,mass,age,sex\n0,1.5,NA,f\n1,2.5,3,m\n2,3.5,4,f\n"
    with pytest.raises(InputError, match=r"'species', 'sex' could each.*`label_column`"):
        read_content(content)
    with pytest.raises(InputError, match=r"line 2 has 'NA'.*'age'.*`drop_columns`"):
        read_content(content, label_column="species")
    for options in (
        {"label_column": "Species", "drop_columns": ["3"]},
        {"drop_columns": ["age,sex"]},
    ):
        dataset = read_content(content, **options)
        assert dataset.train.inputs.tolist() == [[1.5], [2.5], [3.5]]
        assert dataset.train.labels.tolist() == [0, 1, 2]
        assert all(name in " ".join(dataset.notes) for name in ("'age'", "'sex'"))
    with pytest.raises(InputError, match="no column 'kind'"):
        read_content(content, label_column="kind")


@pytest.mark.parametrize("header", [None, [f"w{i}" for i in range(100)], "words"])
def test_word_counts_are_read_as_features(header):
    counts = np.random.default_rng(0).poisson(1.5, (30, 100))
    header = (
        [a + b + "s" for a in "bcdfghjklm" for b in "aeiouyrlwh"] if header == "words" else header
    )
    rows = [[*row, "ab"[i % 2] * 2] for i, row in enumerate(counts)]
    np.testing.assert_array_equal(
        read_content([[*header, "topic"], *rows] if header else rows).train[0], counts
    )


@pytest.mark.parametrize("max_value", [1, 16])
def test_dark_unnamed_pixels_are_read_as_images(max_value):
    images = (make_bar_images(12)[0] > 128) * max_value
    inputs = read_content(
        [[k, *x.ravel()] for k, x in zip(LABELS, images, strict=True)]
    ).train.inputs
    np.testing.assert_array_equal(inputs, images)


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        *((name, "utf-8") for name in ("CO₂", "猫", "é", "Ж", "µ²", "👍")),
        *(("crème", "cp1252"), ("猫", "utf-16")),
    ],
)
def test_encoding_detection_prefers_valid_utf8(name, encoding):
    assert read_content(CLEAN_CSV.replace("emu", name).encode(encoding)).train.labels[0] == name


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_encoding_detection_covers_entire_file(encoding):
    start = "a,label\n" + f"1,{'x' * 1000}\n" * 1045
    content = start + "1," + "x" * (2**20 - len(start) - 3) + "é\n"
    assert read_content(content.encode(encoding)).train.labels[-1].endswith("xé")


def test_labels_retain_leading_zeros():
    assert read_content("a,label\n1,007\n2,07\n3,7\n").train.labels.tolist() == ["007", "07", "7"]


@pytest.mark.parametrize(
    ("split_names", "test_offset"),
    [
        (["Training", "PublicTest", "PrivateTest"], 2),
        (["train", "val", "train"], 1),
        (["TEST", "Train", "valid"], 0),
    ],
)
def test_split_column_partitions_rows(split_names, test_offset):
    rows = [[row[0], " ".join(row[1:]), split_names[i % 3]] for i, row in enumerate(ROWS)]
    dataset = read_content([["emotion", " pixels", "Usage"], *rows])
    is_test = np.arange(12) % 3 == test_offset
    for split, mask in ((dataset.train, ~is_test), (dataset.test, is_test)):
        np.testing.assert_array_equal(split.inputs, IMAGES[mask])
        np.testing.assert_array_equal(split.labels, LABELS[mask])
    np.testing.assert_array_equal(read_table_inputs(Path("set.csv")), IMAGES)


def test_split_column_drops_unlabelled_test_rows_and_allows_class_named_train():
    dataset = read_content("a,label,split\n1,train,train\n2,bus,train\n3,,test\n")
    assert (dataset.train.labels.tolist(), dataset.test) == (["train", "bus"], None)
    assert dataset.notes == ("Left out 1 test rows that have no labels.",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([HEADER, *ROWS, ROWS[0][:-1]], "line 14 has no value in column 'pixel63'"),
        ([HEADER, *ROWS, [*ROWS[0], 3]], "line 14 has more values"),
        ([HEADER, *ROWS * 10, [*ROWS[0], 3, 4, 5]], "line 122 has more values"),
        ([HEADER, *ROWS, [], [*ROWS[0][:-1], "n/a"]], "line 15 has 'n/a'"),
        ([HEADER, *ROWS, [*ROWS[0][:-1], "inf"]], "line 14 has 'inf'"),
        ([HEADER, *ROWS, [*ROWS[0][:-1], "1e60"]], "over the limit"),
        ([HEADER, *ROWS, ["", *ROWS[0][1:]]], "line 14 has no label"),
        ([HEADER, *ROWS, ["#REF!", *ROWS[0][1:]]], "line 14 has no label"),
        ([HEADER, *ROWS, ["about 1", *ROWS[0][1:]]], "line 14 has the label 'about 1'"),
        ([HEADER, *ROWS, ["Source: us"]], "line 14 holds only 'Source: us'"),
        ([row[:-1] for row in [HEADER, *ROWS]], "no square"),
        ([[*PIXELS, "pixel64"], *ROWS], "65 pixel columns form no square"),
        ([HEADER, *ROWS, ["Total", *ROWS[0][1:]]], "Total, is not an example"),
        ([HEADER, [*ROWS[0][:-1], '"1,024"']], "thousands or decimals"),
        ([["a", "b", *PIXELS], *([1, k % 2, *ROWS[0][1:]] for k in range(4))], "multi-label"),
        ([["y", "pixels"], [0, "1 " * 64], [1, "1 " * 63]], "line 3 has 63 values"),
        ([["id", "label"], *((i, i % 3) for i in range(9))], "no column of pixels or features"),
        (CLEAN_CSV.replace("emu", "Emu", 1), "differ only in case"),
        (CLEAN_CSV.replace("kiwi", "NA", 1), "line 3 has no label, only 'NA'"),
        (CLEAN_CSV.replace("1.5,20", "NA,?"), "line 2 has 'NA'"),
        (CLEAN_CSV.replace("0.5", '"0,5"'), "line 4 has '0,5', though the table's decimal mark"),
        (CLEAN_CSV.replace("emu", '"emu', 1), "check its quotes"),
        (add_column("c", ["5%", "6%", "7%", "9%"]), "line 2 has '5%'"),
        (add_column("label", [""] * 4), "`label_column`"),
        ("grade,a,b,sex\n" + "0,1.5,2,f\n1,2.5,3,f\n1,2.5,3,m\n" * 2, "could each be the label"),
        ("a,b,c\n1.5,2,0\n2.5,3,1\n", "`label_column`"),
        ("a,target\n1,0.25\n2,0.75\n", "measurements, not classes"),
        ("a,b,c\nd,e,f\n1,2,x\n3,4,y\n5,6,x\n", "lines 1 and 2 could each be the header"),
        ([HEADER], "no examples"),
        ([], "no rows"),
        (b"\xef\xbb\xbf", "no rows"),
        (b"a,label\n1,\x81\n", "save it as CSV UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_invalid_table_raises_input_error(content, message):
    with pytest.raises(InputError, match=message):
        read_content(content)


def test_later_chunk_can_change_dtype_and_decimal_mark(monkeypatch):
    monkeypatch.setattr(csv_reader, "CHARACTERS_PER_CHUNK", 1)
    rows = [[*"abcde", "label"], *[[1, 2, 3, 4, 5, "x"]] * 600, [1, 2, "1.500", "2,5", 5, "y"]]
    inputs = read_content(format_csv(rows, ";")).train.inputs
    assert inputs.tolist() == [[1, 2, 3, 4, 5]] * 600 + [[1, 2, 1500, 2.5, 5]]


def test_read_cells_parses_json_lines_and_headerless_files():
    lines = '{"file": "a.png", "label": 7}\n\n{"file": "b.png", "label": null}\n'
    frame = csv_reader.read_cells(write_table(lines, "set.jsonl")).frame
    assert frame.to_dict("index") == {
        1: {"file": "a.png", "label": "7"},
        3: {"file": "b.png", "label": ""},
    }
    frame, has_header = csv_reader.read_cells(write_table("a.png\tcat\nb.png\tdog\n"))
    assert (frame.to_numpy().tolist(), has_header) == ([["a.png", "cat"], ["b.png", "dog"]], False)


@given(
    st.lists(st.text('abé猫 ,;"\n', min_size=1, max_size=5), min_size=2, max_size=3),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.permutations(range(6)),
    st.integers(0, 99),
)
def test_read_table_round_trips_csv_writer_output(names, separator, encoding, order, seed):
    rng = np.random.default_rng(seed)
    values = (rng.normal(size=(9, 4)) * 10.0 ** rng.integers(-9, 9, 4)).astype(np.float32)
    labels = [f"{k}<{names[k]}>" for k in rng.integers(len(names), size=9)]
    rows = [
        [i, label, *map(float, row)]
        for i, (label, row) in enumerate(zip(labels, values, strict=True))
    ]
    writer = csv.writer(text := io.StringIO(), delimiter=separator)
    writer.writerows([row[i] for i in order] for row in [["id", "label", *"pqrs"], *rows])
    dataset = read_content(text.getvalue().encode(encoding))
    np.testing.assert_array_equal(
        dataset.train.inputs[:, np.argsort(dataset.feature_names)], values
    )
    assert dataset.train.labels.tolist() == [" ".join(label.split()) for label in labels]
    np.testing.assert_array_equal(read_table_inputs(Path("set.csv"), list("pqrs")), values)


CELLS = ["1", "0", "2.5", "", "NA", "cat", "label", "id", "y", "test", '"', "1,5", "True", "1 " * 9]


@pytest.mark.filterwarnings("error")
@given(st.lists(st.lists(st.sampled_from(CELLS), max_size=4), max_size=5), st.booleans())
def test_arbitrary_table_is_parsed_or_raises_input_error(rows, needs_labels):
    try:
        dataset = read_content(format_csv(rows, ";"), needs_labels=needs_labels)
    except InputError as error:
        assert "; " in str(error) and "--" not in str(error)
    else:
        inputs, labels = dataset.merge_splits()
        assert inputs.size and np.isfinite(inputs).all()
        assert not needs_labels or len(labels) == len(inputs) <= len(rows)


NUMBER_CELLS = {"1": 1, "0": 0, "2.5": 2.5, "-3e2": -300}
ROW_CELLS = st.tuples(st.sampled_from(list(NUMBER_CELLS)), st.sampled_from(["cat", "id", "test"]))


@pytest.mark.filterwarnings("error")
@given(st.lists(ROW_CELLS, min_size=3, max_size=5), st.sampled_from(["", "NA", "cat", "5%"]))
def test_table_is_rejected_only_if_it_has_an_invalid_cell(rows, invalid_cell):
    rows = [["mass", "length", "label"], *(["0.5", *row] for row in rows)]
    inputs, labels = read_content(format_csv(rows, ";")).train
    assert inputs.tolist() == [[0.5, NUMBER_CELLS[row[1]]] for row in rows[1:]]
    assert labels.tolist() == [row[2] for row in rows[1:]]
    with pytest.raises(InputError, match=f"line {len(rows) + 1} has .* in column 'length'"):
        read_content(format_csv([*rows, ["0.5", invalid_cell, "cat"]], ";"))


def test_separator_detection_ignores_decimal_commas():
    inputs = read_content("1,5;2,5;emu\n2,5;0,5;kiwi\n4,5;3,5;emu\n").train.inputs
    assert inputs.tolist() == [[1.5, 2.5], [2.5, 0.5], [4.5, 3.5]]
