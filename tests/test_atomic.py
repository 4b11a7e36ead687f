import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.faults import describe_tree, failing_at_each_step, full_disk, states_after_a_kill, visible_files

from hf_quant_plugin import atomic

OLD = {"config.json": b"old", "a.bin": b"old a", "gone.bin": b"gone", "notes.txt": b"mine", "sub/gone.bin": b"gone"}
WRITTEN = {"config.json": b"new", "a.bin": b"new a", "b.bin": b"new b", "deep/er/c.bin": b"new c"}
NEW = {**WRITTEN, "notes.txt": b"mine"}


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture(params=["links", "no links"])
def has_links(request, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "This file system has no hard links")

    if request.param == "no links":
        monkeypatch.setattr(os, "link", refuse)
    return request.param == "links"


def fill(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def update(folder, files=WRITTEN):
    with atomic.drafting(folder) as draft:
        atomic.publish(fill(draft, files), folder, lambda: ["gone.bin", "sub/gone.bin"])


def create(folder):
    with atomic.creating_folder(folder) as draft:
        fill(draft, WRITTEN)


def is_tidy(root):
    return not any(path.name.startswith(".") or path.is_symlink() for path in root.rglob("*"))


def test_a_kill_leaves_the_old_files_or_the_new_and_a_retry_works(tmp_path, has_links):
    folder = fill(tmp_path / "model", OLD)
    states = states_after_a_kill(lambda: update(folder), folder, tmp_path / "killed")
    found = [visible_files(state) for state in states]
    assert OLD in found and NEW in found
    for state, files in zip(states, found, strict=True):
        assert files in (OLD, NEW) or (not has_links and "config.json" not in files)
        update(state)
        assert visible_files(state) == NEW and is_tidy(state)


def test_a_swap_without_links_is_completed_by_the_recovery(tmp_path, monkeypatch):
    monkeypatch.setattr(atomic, "_link_old_files", lambda *_: False)
    folder = fill(tmp_path / "model", OLD)
    states = states_after_a_kill(lambda: update(folder), folder, tmp_path / "killed")
    midway = [state for state in states if not (state / "config.json").exists()]
    assert midway
    for state in midway:
        atomic.recover(state)
        assert visible_files(state) == NEW and is_tidy(state)


def test_a_kill_during_the_recovery_changes_nothing(tmp_path):
    folder = fill(tmp_path / "model", OLD)
    states = states_after_a_kill(lambda: update(folder), folder, tmp_path / "killed")
    all_linked_to_old = [state for state in states if visible_files(state) == OLD][-1]
    assert (all_linked_to_old / "config.json").is_symlink()
    again = states_after_a_kill(lambda: atomic.recover(all_linked_to_old), all_linked_to_old, tmp_path / "again")
    for state in again:
        assert visible_files(state) == OLD
        atomic.recover(state)
        assert visible_files(state) == OLD and is_tidy(state)


@pytest.mark.parametrize("make_error", [full_disk, pytest.param(KeyboardInterrupt, marks=pytest.mark.slow)])
def test_an_error_at_any_step_leaves_the_old_files_or_the_new(tmp_path, has_links, make_error):
    folder, outcomes = fill(tmp_path / "model", OLD), []
    for _ in failing_at_each_step(lambda: update(folder), make_error):
        outcomes.append(visible_files(folder))
        assert outcomes[-1] in (OLD, NEW)
        shutil.rmtree(folder)
        fill(folder, OLD)
    assert OLD in outcomes and NEW in outcomes


@pytest.mark.parametrize("exists", [False, True])
def test_a_new_folder_is_whole_or_vacant_after_a_kill(tmp_path, exists):
    root = tmp_path / "root"
    (root / "out" if exists else root).mkdir(parents=True)
    for state in states_after_a_kill(lambda: create(root / "out"), root, tmp_path / "killed"):
        if atomic.is_vacant(state / "out"):
            assert (state / "out").exists() == exists
            create(state / "out")
            assert is_tidy(state)
        assert visible_files(state / "out") == WRITTEN


def test_a_new_folder_that_another_writer_fills_first_is_left_alone(tmp_path):
    with pytest.raises(FileExistsError, match="gained files"), atomic.creating_folder(tmp_path / "out") as draft:
        fill(draft, OLD)
        create(tmp_path / "out")
    assert visible_files(tmp_path / "out") == WRITTEN and is_tidy(tmp_path)


def test_a_file_is_old_or_new_after_a_kill(tmp_path):
    root = fill(tmp_path / "root", {"file": b"old"})
    for state in states_after_a_kill(lambda: atomic.write_bytes(root / "file", b"new"), root, tmp_path / "killed"):
        assert (state / "file").read_bytes() in (b"old", b"new")
        atomic.write_bytes(state / "file", b"newer")
        assert describe_tree(state) == {"file": b"newer"}


def test_writers_at_the_same_time_do_not_mix(tmp_path):
    def write(number):
        update(tmp_path / "model", dict.fromkeys(WRITTEN, bytes([number])))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(12)))
    assert len(set(visible_files(tmp_path / "model").values())) == 1 and is_tidy(tmp_path)


def test_a_link_is_replaced_and_the_file_that_it_names_is_not(tmp_path):
    blobs, folder = fill(tmp_path / "blobs", {"1": b"old a"}), fill(tmp_path / "model", {"config.json": b"old"})
    (folder / "a.bin").symlink_to("../blobs/1")
    for state in states_after_a_kill(lambda: update(folder), folder, tmp_path):
        atomic.recover(state)
        assert visible_files(state) in ({"config.json": b"old", "a.bin": b"old a"}, WRITTEN)
    assert visible_files(folder) == WRITTEN and visible_files(blobs) == {"1": b"old a"}


@pytest.mark.parametrize("obstacle", ["a.bin/file", "deep"])
def test_a_name_that_cannot_be_replaced_is_refused_before_any_change(tmp_path, obstacle):
    before = describe_tree(fill(tmp_path, {"config.json": b"old", obstacle: b"mine"}))
    with pytest.raises(OSError, match="Move it away"):
        update(tmp_path)
    assert describe_tree(tmp_path) == before


KILLED_WRITER = """
import os, pathlib, runpy, sys
atomic = runpy.run_path(sys.argv[1])
with atomic["drafting"](pathlib.Path(sys.argv[2])) as draft:
    (draft / "half.bin").write_text("half")
    os._exit(9)
"""


def test_the_draft_of_a_dead_process_is_removed_and_that_of_a_live_one_is_not(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, atomic.__file__, tmp_path]).returncode == 9
    assert list(tmp_path.rglob("half.bin"))
    with atomic.drafting(tmp_path) as live:
        fill(live, {"live.bin": b""})
        update(tmp_path)
        assert not list(tmp_path.rglob("half.bin")) and (live / "live.bin").exists()
    assert is_tidy(tmp_path)
