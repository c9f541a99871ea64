"""`audit`, as a command and in the library."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from page_support import ParsedPage, parse_csv
from PIL import Image
from support import STORED_DIRECTORY, make_bar_images, save_image_directory

import nbrf_jax
from nbrf_jax.cli.main import main
from nbrf_jax.data import duplicates as duplicates_module
from nbrf_jax.evaluation import data_issues

NAMES = np.array(["<script>x", "=1+1", "c"])


def run_audit(capsys, *arguments):
    capsys.readouterr()
    assert main(["audit", *arguments]) == 0
    output = capsys.readouterr().out
    assert output.startswith("kind,path,label,suggested,other,score\n")
    return [
        row | {x: str(Path(row[x]).resolve()) for x in ("path", "other") if row[x]}
        for row in parse_csv(output)
    ]


def make_clustered_features(count=120):
    labels = np.arange(count) % 3
    return np.random.default_rng(0).normal(5 * np.eye(3, 32)[labels].repeat(8, 1)), labels


def test_audit_command_finds_each_issue_type_without_modifying_files(capsys):
    images, labels = make_bar_images(100)
    labels[0], images[1] = 1, np.random.default_rng(0).integers(0, 2, (16, 16)) * 255
    images[5], images[96], images[10] = images[2], images[3], images[9]
    paths = save_image_directory("data/train", images[:90], NAMES[labels[:90]])
    paths += save_image_directory("data/test", images[90:], NAMES[labels[90:]])
    paths = [str(x.resolve()) for x in paths]
    Path(paths[4]).write_bytes(Path(paths[4]).read_bytes()[:100])
    Path(paths[7]).write_bytes(b"")
    before = {x: x.read_bytes() for x in Path("data").rglob("*.*")}

    rows = run_audit(capsys, "data", "--report=audit.html")
    assert before == {x: x.read_bytes() for x in Path("data").rglob("*.*")}
    scores = [float(x["score"]) for x in rows]
    assert scores == sorted(scores, reverse=True) and scores[0] == 1 and scores[-1] > 0

    def select_columns(issue_type, *columns):
        return [tuple(x[name] for name in columns) for x in rows if x["kind"] == issue_type]

    assert select_columns("unreadable", "path") == [(paths[4],), (paths[7],)]
    assert select_columns("label", "path", "label", "suggested", "other")[:2] == [
        (paths[10], "'=1+1", NAMES[0], paths[9]),
        (paths[0], "'=1+1", NAMES[0], ""),
    ]
    assert select_columns("leak", "path", "other") == [(paths[96], paths[3])]
    duplicates = sorted(map(sorted, select_columns("duplicate", "path", "other")))
    assert duplicates == [sorted(paths[9:11]), sorted([paths[2], paths[5]])]
    assert select_columns("outlier", "path") == [(paths[1],)] and len(rows) <= 9

    page = ParsedPage("audit.html")
    (((_, leak), (_, original)),) = page.cards["Leaks between the splits"]
    assert (leak == original).all() and np.abs(leak - images[3].astype(int)).mean() < 10
    assert {"labelled =1+1", "predicted <script>x"} <= set(page.texts)
    assert any("4.png cannot be read" in text for text in page.texts)


def test_audit_reports_only_flipped_labels_in_clustered_features(capsys):
    features, labels = make_clustered_features()
    np.savez("clean.npz", images=features, labels=labels)
    assert run_audit(capsys, "clean.npz", "--report=audit.html") == []
    noisy_labels = labels.copy()
    noisy_labels[::20] = (noisy_labels[::20] + 1) % 3
    issues = nbrf_jax.audit(features, noisy_labels)
    assert sorted((x.kind, x.row, x.path, x.suggested) for x in issues) == [
        ("label", row, f"images[{row}]", str(labels[row])) for row in range(0, 120, 20)
    ]


def test_audit_does_not_flag_dense_cluster_boundary_as_outlier():
    labels = np.arange(120) % 3
    features = np.random.default_rng(0).normal(8 * np.eye(3, 2)[labels])
    features[7] = 40
    issues = [x.row for x in nbrf_jax.audit(features, labels) if x.kind == "outlier"]
    assert issues[0] == 7 and len(issues) <= 2


def test_audit_finds_duplicates_in_unlabelled_directory(capsys):
    paths = save_image_directory("data", make_bar_images(30)[0], ["flat"] * 30)
    shutil.copy(paths[0], "data/flat/again.png")
    (row,) = run_audit(capsys, "data/flat")
    assert (row["kind"], row["label"], Path(row["path"]).name) == ("duplicate", "", "again.png")


def test_audit_lists_all_files_when_none_is_readable(capsys):
    for path in save_image_directory("data", *make_bar_images(6)):
        path.write_text("not an image")
    assert [x["kind"] for x in run_audit(capsys, "data", "--report=a.html")] == ["unreadable"] * 6


def test_audit_encodes_pillow_images_with_pretrained_backbone():
    images, labels = make_bar_images(30)
    pillow_images = [Image.fromarray(x) for x in (*images, images[4])]
    settings = {"weights": str(STORED_DIRECTORY / "tiny-dinov2"), "image_size": 70, "epochs": 3}
    issues = nbrf_jax.audit(pillow_images, [*labels, 1], **settings)
    assert [(x.row, x.other) for x in issues if x.kind == "duplicate"] == [(30, "images[4]")]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--report=data.npz", "data.npz exists"),
        ("--backbone=convnet", "fixed features"),
        ("--label-column=x", "--label-column"),
    ],
)
def test_audit_command_rejects_invalid_arguments(flag, message, capsys):
    np.savez("data.npz", images=make_bar_images()[0], labels=make_bar_images()[1])
    before = Path("data.npz").read_bytes()
    assert main(["audit", "data.npz", flag]) == 2
    assert message in capsys.readouterr().err and Path("data.npz").read_bytes() == before


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9))), st.integers(1, 10))
def test_duplicate_issues_report_each_leaked_test_row_once(edges, test_start_index):
    groups, forest = np.arange(10), []
    for a, b in edges:
        if groups[a] != groups[b]:
            groups[np.isin(groups, groups[[a, b]])] = groups[[a, b]].min()
            forest.append((max(a, b), min(a, b)))
    pairs = duplicates_module.DuplicatePairs(
        *np.array(forest, int).reshape(-1, 2).T, np.ones(len(forest))
    )
    np.testing.assert_array_equal(data_issues.group_duplicate_pairs(pairs, 10), groups)
    issues = list(
        data_issues.find_duplicate_issues(pairs, groups, np.zeros(10, int), test_start_index)
    )
    leaked_rows = [row for row in range(test_start_index, 10) if groups[row] < test_start_index]
    assert sorted(x.row for x in issues if x.issue_type == "leak") == leaked_rows
    for issue_type, row, _, _, duplicate_row in issues:
        assert groups[row] == groups[duplicate_row]
        assert (issue_type == "leak") == (duplicate_row < test_start_index <= row)
