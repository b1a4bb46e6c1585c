"""A store that other users and other systems have touched."""

import errno
import fcntl
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import netCDF4
import pytest

import trace_remote as tr

LENS = tr.Lens(top=2)
needs_two_users = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as a second user")


@contextmanager
def second_user():
    os.setresuid(65534, 65534, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)


@pytest.fixture
def store():
    """Outside pytest's folders, which only their owner may enter."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@needs_two_users
@pytest.mark.parametrize("mode", [0o777, 0o1777])
def test_a_second_user_adds_to_a_shared_store(tiny, tiny_facts, store, mode):
    store.chmod(mode)
    tr.run(tiny, LENS, tiny_facts[:2], store=store)
    tr.report.write(tr.open_store(store), store / "report")
    with second_user():
        assert tr.run(tiny, LENS, tiny_facts[:4], store=store).sizes["prompt"] == 4
        if mode == 0o777:
            assert tr.report.write(tr.open_store(store), store / "report").stat().st_uid == os.geteuid()


@needs_two_users
def test_a_second_user_reads_a_store_that_is_closed_to_writing(tiny, tiny_facts, store, caplog):
    store.chmod(0o755)
    tr.run(tiny, LENS, tiny_facts[:2], store=store)
    (store / "private").mkdir(0o700)
    with second_user():
        assert tr.run(tiny, LENS, tiny_facts[:2], store=store).sizes["prompt"] == 2
        with pytest.raises(tr.TraceError, match="Permission denied"):
            tr.run(tiny, LENS, tiny_facts[:3], store=store)
        assert list(tr.open_store(store)) == ["lens"]
    assert "private is left out" in caplog.text
    next(store.rglob("run.json")).chmod(0o600)
    with second_user(), pytest.raises(tr.TraceError, match="ask its owner"):
        tr.open_store(store)


def test_the_files_that_macos_adds_are_ignored(tiny, tiny_facts, store):
    tr.run(tiny, LENS, tiny_facts[:2], store=store)
    added = [path.with_name(f"._{path.name}") for path in store.rglob("*")]
    for path in added:
        path.write_bytes(b"\0\5\26\7")
    assert tr.open_store(store)["lens"].sizes["prompt"] == 2
    assert tr.run(tiny, LENS, tiny_facts[:3], store=store).sizes["prompt"] == 3
    assert all(path.exists() for path in added)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks(tiny, tiny_facts, store, monkeypatch, code):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    monkeypatch.delenv("HDF5_USE_FILE_LOCKING", raising=False)
    monkeypatch.setattr(fcntl, "flock", refuse)
    for count in (1, 2):
        tr.run(tiny, LENS, tiny_facts[:count], store=store)
    (path,) = store.rglob("*.nc")
    assert tr.report.write(tr.open_store(store), store / "report").exists()
    path.touch()
    monkeypatch.setattr(netCDF4, "Dataset", refuse)  # as HDF5 does, if it insists on its own lock
    with pytest.raises(tr.TraceError, match="HDF5_USE_FILE_LOCKING=FALSE"):
        tr.open_store(store)["lens"]
