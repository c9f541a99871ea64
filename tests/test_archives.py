"""Validation of zip archives, and their extraction into the cache directory."""

import stat
import zipfile
from pathlib import Path

import pytest
from image_directory_support import PNG

from nbrf_jax import InputError
from nbrf_jax.data import storage
from nbrf_jax.data.image_directory import listing
from nbrf_jax.data.sources import read_dataset
from nbrf_jax.files import get_cache_directory

FILES = {
    f"set/{label}/{index}.png": PNG + bytes([index])
    for index, label in enumerate(["ant", "émeu"] * 2)
}


def write_archive(files, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile("set.zip", "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return Path("set.zip")


def list_written_files():
    return {path.resolve() for path in Path().rglob("*") if path.is_file()}


def assert_dataset_matches_files():
    paths, labels = read_dataset("set.zip").train
    assert labels.tolist() == ["ant", "ant", "émeu", "émeu"]
    assert [Path(path).read_bytes() for path in paths] == [FILES[name] for name in sorted(FILES)]
    return [Path(path) for path in paths]


def test_archive_is_extracted_once_and_corrupt_cache_is_repaired():
    archive = write_archive(FILES).resolve()
    paths = assert_dataset_matches_files()
    assert list_written_files() == {archive, *paths} and paths[0].is_relative_to(
        get_cache_directory()
    )
    modification_time = paths[0].stat().st_mtime_ns
    assert assert_dataset_matches_files()[0].stat().st_mtime_ns == modification_time
    paths[0].write_bytes(b"")
    paths[1].unlink()
    assert_dataset_matches_files()


def test_archive_accepts_windows_separators():
    write_archive(
        {name.replace("/", "\\"): content for name, content in FILES.items()} | {"set\\ant\\": b""}
    )
    assert_dataset_matches_files()


def test_archive_accepts_macos_utf8_names_and_resource_forks():
    files = {name.replace("é", "??"): content for name, content in FILES.items()}
    archive = write_archive(files | {"__MACOSX/set/ant/._0.png": b"fork", "set/.DS_Store": b""})
    archive.write_bytes(archive.read_bytes().replace(b"??meu", "émeu".encode()))
    assert_dataset_matches_files()


def make_symlink_member():
    info = zipfile.ZipInfo("set/ant/link.png")
    info.external_attr = stat.S_IFLNK << 16
    return info


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("../x.png", "outside"),
        ("set\\..\\..\\x.png", "outside"),
        (make_symlink_member(), "symbolic link"),
    ],
)
def test_archive_with_unsafe_member_writes_nothing(name, message):
    archive = write_archive(FILES | {name: PNG}).resolve()
    with pytest.raises(InputError, match=message):
        read_dataset("set.zip")
    assert list_written_files() == {archive}


def test_encrypted_archive_is_rejected():
    with zipfile.ZipFile("set.zip", "w") as archive:
        archive.writestr("set/ant/0.png", PNG)
        archive.infolist()[0].flag_bits |= 0x1
    with pytest.raises(InputError, match="requires a password"):
        read_dataset("set.zip")


def test_absolute_member_path_is_extracted_into_cache(tmp_path):
    write_archive({f"{tmp_path}/{name}": content for name, content in FILES.items()})
    assert_dataset_matches_files()
    assert not Path("set").exists()


@pytest.mark.parametrize(
    ("module", "limit", "message"),
    [
        (storage, "MAX_ARRAY_BYTES", "over the limit"),
        (listing, "MAX_FILE_COUNT", "over the limit"),
        (storage, "MAX_DEFLATE_RATIO", "declares"),
    ],
)
def test_declared_size_is_checked_before_extraction(monkeypatch, module, limit, message):
    write_archive(FILES | {"set/zeros": bytes(10**5)})
    monkeypatch.setattr(module, limit, 3)
    monkeypatch.delattr(zipfile.ZipFile, "open")
    with pytest.raises(InputError, match=message):
        read_dataset("set.zip")


@pytest.mark.parametrize(
    "corrupt", [lambda content: content[:-30], lambda content: content.replace(b"IEND", b"IENd", 1)]
)
def test_corrupt_archive_leaves_no_files(corrupt):
    archive = write_archive(FILES, zipfile.ZIP_STORED).resolve()
    archive.write_bytes(corrupt(archive.read_bytes()))
    with pytest.raises(InputError, match="corrupt or truncated"):
        read_dataset("set.zip")
    assert list_written_files() == {archive}
