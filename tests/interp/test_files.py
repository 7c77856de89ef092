import csv
import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import interp
from interp import InputError
from interp.files import from_csv, write_csv, write_file, write_files


def test_a_failed_write_leaves_every_old_file(tmp_path, monkeypatch):
    paths, syncs = [write_file(tmp_path / name, "old") for name in "ab"], []

    def fill_the_disk(descriptor):
        syncs.append(descriptor)
        if len(syncs) == 2:
            raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(InputError, match="No space left"):
        write_files(dict.fromkeys(paths, "new"))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old", "old"]


def test_writers_at_once_leave_one_whole_file(tmp_path):
    texts = [letter * 200_000 for letter in "abcdefgh"]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda text: write_file(tmp_path / "file", text), texts * 4))
    (path,) = tmp_path.iterdir()
    assert path.read_text() in texts


def test_a_link_and_a_mode_survive(tmp_path):
    target, link = write_file(tmp_path / "elsewhere/file", "old"), tmp_path / "link"
    target.chmod(0o600)
    link.symlink_to(target)
    write_file(link, "new")
    assert link.is_symlink()
    assert (target.read_text(), stat.S_IMODE(target.stat().st_mode)) == ("new", 0o600)


def test_a_csv_file_holds_numbers_and_text_exactly(tmp_path):
    texts = ["=1+1", "'=quoted", "it's", "two\rlines", "a\nb", "-5 apples", ' é," ']
    numbers = [1 / 3, 1e-12, 123456789.123456789, -0.1, 0.9999996, 2.0**-40, 1e22]
    path = write_csv(tmp_path / "table.csv", pd.DataFrame({"text": texts, "number": numbers}))
    with path.open(newline="", encoding="utf-8") as file:
        lines = list(csv.DictReader(file))
    assert [float(line["number"]) for line in lines] == numbers
    assert [from_csv(line["text"]) for line in lines] == texts
    assert not any(line["text"].startswith(("=", "-")) for line in lines)


def test_a_save_that_was_killed_can_be_made_again_but_no_other(make_model, tmp_path):
    (interp.save(make_model(), tmp_path) / "run.json").unlink()
    with pytest.raises(InputError, match="already holds"):
        interp.save(make_model(seed=1), tmp_path)
    assert interp.load(interp.save(make_model(), tmp_path)).W_U.equal(make_model().W_U)
