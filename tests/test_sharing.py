"""A store that other users and other systems have touched."""

import errno
import fcntl
import gc
import json
import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import netCDF4
import psutil
import pytest
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import trace_remote as tr
from trace_remote import writing
from trace_remote.experiments import lead_ins
from trace_remote.experiments.lead_in_rules import LeadIn
from trace_remote.experiments.selection import Selection
from trace_remote.models.checkpoint import choose_device
from trace_remote.store.ledger import Ledger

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


SBATCH = {"SLURM_NTASKS": 4, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
SRUN = {"SLURM_NTASKS": 8, "SLURM_STEP_NUM_TASKS": 4, "SLURM_PROCID": 3, "SLURM_LOCALID": 1}


@pytest.mark.parametrize(
    ("variables", "has_terminal", "shard", "gpu"),
    [
        (SRUN, False, (3, 4), 1),
        (SBATCH, False, (0, 1), 0),
        (SRUN | {"RANK": 6, "WORLD_SIZE": 8, "LOCAL_RANK": 2}, False, (6, 8), 2),
        (SRUN | {"SLURM_PTY_PORT": 1}, True, (0, 1), 0),
        (SRUN | {"SLURM_PTY_PORT": 1}, False, (3, 4), 1),
    ],
    ids=["srun", "a batch script", "torchrun under srun", "a shell from srun --pty", "srun from that shell"],
)
def test_a_launcher_gives_the_share_and_the_gpu(monkeypatch, variables, has_terminal, shard, gpu):
    monkeypatch.setattr(os, "environ", {name: str(value) for name, value in variables.items()})
    monkeypatch.setattr(os, "isatty", lambda descriptor: has_terminal)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert (tr.Shard.parse(None), choose_device(None)) == (tr.Shard(*shard), f"cuda:{gpu}")


def test_shards_that_round_differently_agree_on_their_facts(tiny, tiny_facts, store, monkeypatch):
    """The second shard does all its work while the first, which misses a fact, is still trying them."""
    done, records = {}, Selection.records

    def shard(index):
        done[index] = tr.study(tiny, tiny_facts, 6, store, experiments=[LENS], shard=tr.Shard(index, 2))

    def tipped(*args):
        for batch in records(*args):
            monkeypatch.undo()
            shard(1)
            batch[tiny_facts[0].id]["skipped"] = "the model says ' the'"
            yield batch

    monkeypatch.setattr(Selection, "records", tipped)
    shard(0)
    assert done[0].facts == done[1].facts
    assert tiny_facts[0] in done[0].facts
    assert (done[0].finished, done[0].results["lens"].sizes["prompt"]) == (True, 6)
    assert tr.open_store(store)["selection"].skipped.sel(prompt=tiny_facts[0].id).item() == ""


@pytest.mark.parametrize("second", [" a ", " the "])
def test_shards_agree_on_the_lead_ins_too(tiny, tiny_facts, store, monkeypatch, second):
    fact, found = tiny_facts[0], []

    def choose(text, meanwhile=lambda: None):
        def search(model, facts):
            meanwhile()
            return {lead_ins.key_of(fact): LeadIn(text)}

        monkeypatch.setattr(lead_ins, "_search", search)
        model = tr.load(tiny.hf, tokenizer=tiny.tokenizer, lead_in=True)
        found.append(tr.known(model, fact, keep_unknown=True, store=store).lead_ins)

    choose(second, meanwhile=lambda: choose(" its "))
    choose(second)
    assert found == [{fact: "its"}] * 3


@settings(max_examples=25)
@given(turns=st.lists(st.tuples(st.integers(0, 2), st.booleans()), max_size=12))
def test_all_read_the_same_ledger_in_whatever_order_they_act(tmp_path_factory, turns):
    folder = tmp_path_factory.mktemp("ledger")
    ledgers, read = [Ledger(folder, "entry") for _ in range(3)], [[], [], []]
    for number, (who, proposes) in enumerate([*turns, (0, True), (0, False), (1, False), (2, False)]):
        if proposes:
            ledgers[who].propose({"number": number})
        else:
            read[who] += ledgers[who].unread()
    assert read[0] == read[1] == read[2] != []


def test_the_ledgers_format_1_is_read_and_damage_is_passed_over(tiny, tiny_facts, store):
    fact = tiny_facts[0]
    folder = tr.known(tiny, tr.Fact("{} is", "It", "so"), 1, keep_unknown=True, store=store).stored.runs[0].folder
    record = {"text": fact.prompt, "subject": fact.subject, "object": fact.object, "relation": "", "source": ""}
    record |= {"tokens": ["a"], "n_tokens": 1, "subject_start": 0, "subject_end": 1, "p_clean": 0.5, "skipped": "no"}
    entries = ['{"format_ver', json.dumps({"format_version": 1, "records": {fact.id: record}, "lead_ins": {}})]
    for number, entry in enumerate(entries, 1):
        (folder / f"verdicts-{number}").mkdir()
        (folder / f"verdicts-{number}" / "entry.json").write_text(entry)
    assert tr.known(tiny, tiny_facts, 1, store=store).skipped[fact] == "no"
    (folder / "verdicts-1" / "entry.json").write_text('{"format_version": 2}')
    with pytest.raises(tr.TraceError, match="upgrade"):
        tr.known(tiny, tiny_facts, 1, store=store)


@pytest.fixture
def windows(monkeypatch):
    """Its rules: a file that is open or mapped stays, and nothing is renamed onto a folder. Gives what was refused."""
    refused, process = [], psutil.Process()

    def guarded(function):
        def call(*paths, **options):
            held = {file.path for file in process.open_files()}
            held |= {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
            if any(str(Path(path).absolute()) in held for path in paths) or any(map(os.path.isdir, paths[1:])):
                refused.append(Path(paths[-1]).name)
                error = PermissionError(errno.EACCES, "Access is denied")
                error.winerror = 5
                raise error
            return function(*paths, **options)

        return call

    for name in ("unlink", "replace", "rename"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    monkeypatch.setattr(writing, "WAITS_FOR_READERS", (0,))
    return refused


def test_a_store_grows_on_windows(tiny, tiny_facts, store, windows):
    kept = []
    for count in (1, 2):
        kept.append(tr.study(tiny, tiny_facts, count, store, experiments=[LENS]))
        kept.append(tr.run(tiny, tr.Knockout(top=2), tiny_facts[:count], store=store))
    assert not windows
    assert len(list(store.rglob("*.nc"))) == 3


def test_on_windows_a_dataset_that_is_held_keeps_its_file(tiny, tiny_facts, store, windows):
    expected = tr.run(tiny, LENS, tiny_facts[:2], store=store).sortby("prompt")
    held = tr.open_store(store)["lens"]
    for _ in range(2):
        assert tr.run(tiny, LENS, tiny_facts[:4], store=store).sizes["prompt"] == 4
    assert windows
    xr.testing.assert_equal(held, expected)
    assert tr.open_store(store)["lens"].sizes["prompt"] == 4

    file = tr.open_store(store).export(store / "all.nc")
    held = tr.open_store(file)["lens"]
    with pytest.raises(tr.TraceError, match=r"all\.nc, which is open"):
        tr.open_store(store).only(tiny_facts[0]).export(file, overwrite=True)
    del held
    gc.collect()
    tr.run(tiny, LENS, tiny_facts[:4], store=store)
    assert len(list(store.glob("lens/*/*.nc"))) == 1


def test_an_edit_is_saved_over_its_own_file_on_windows(store, windows):
    file = Path(shutil.copy(Path(__file__).parent / "edits" / "format-1.safetensors", store))
    tr.load_edit(file).save(file)
    (store / "empty").mkdir()
    with writing.replacing(store / "empty") as scratch:
        scratch.mkdir()
    assert not windows
