"""How the catalog follows a folder that changes. Compiles are played by the test."""

import shutil

import pytest

from tensorkiln.errors import Conflict, NotFound
from tensorkiln.repository import watcher
from tensorkiln.repository.watcher import Watcher
from tensorkiln.store import schema
from tensorkiln.store.mirror import Mirror
from tests.folders import write
from tests.stores import HERE, NO, at_once, publish, sha, upload

LIMIT = 1 << 20
embedded = pytest.mark.parametrize("site", ["embedded"], indirect=True)


class Clock:
    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        return self.now

    time = monotonic

    def sleep(self, seconds):
        self.now += seconds


class Folder:
    def __init__(self, root, store, clock):
        self.root, self.store, self.clock = root, store, clock
        root.mkdir()
        self.restart()

    def restart(self):
        self.watcher = Watcher(self.store, self.root, LIMIT)
        self.watcher.load()

    def wait(self, seconds=watcher.GRACE_SECONDS + 2, *, compiling=True):
        for _ in range(int(seconds)):
            self.watcher.look()
            self.clock.sleep(1)
            while compiling and (job := self.store.jobs.claim(HERE)):
                if job.version.parts[0].sha256 == sha(b"broken"):
                    self.store.jobs.fail(job, NO)
                else:
                    publish(self.store, job)

    def put(self, files):
        write(self.root, files)
        self.wait()

    def remove(self, path):
        shutil.rmtree(self.root / path)
        self.wait()

    def ready(self, name="m"):
        """Each ready version's bytes."""
        ready = [each for each in self.store.catalog.history(name) if each.state == "ready"]
        blobs = {each.number: each.parts[0].sha256 for each in ready}
        assert all(map(self.store.blobs.is_sound, blobs.values()))
        return {number: self.store.blobs.path(blob).read_text() for number, blob in blobs.items()}

    def notes(self, name="m"):
        return " ".join(self.store.catalog.routing(name).notes)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(watcher, "time", fake := Clock())
    return fake


@pytest.fixture
def folder(tmp_path, store, clock):
    return Folder(tmp_path / "models", store, clock)


@embedded
def test_a_file_is_imported_once_it_stops_growing(folder):
    for size in range(1, 6):
        write(folder.root, {"m.onnx": "x" * size})
        folder.wait(1)
    assert folder.ready() == {}
    folder.wait()
    (folder.root / "m.onnx").touch()
    folder.wait()
    folder.restart()
    assert folder.ready() == {1: "xxxxx"}


def test_a_changed_loose_file_is_a_new_version_and_the_old_may_be_deleted(folder):
    for content in "aba":
        folder.put({"m.onnx": content})
    assert folder.ready() == {1: "a", 2: "b", 3: "a"}
    assert folder.store.catalog.delete("m", 1) == [1]
    with pytest.raises(Conflict):
        folder.store.catalog.delete("m", 3)


def test_a_number_never_serves_other_bytes(folder):
    folder.put({"m/1/model.onnx": "a", "m/2/model.onnx": "b"})
    folder.put({"m/1/model.onnx": "c"})
    assert (folder.ready(), "version 1: its files have changed" in folder.notes()) == (
        {1: "a", 2: "b"},
        True,
    )
    folder.remove("m/1")
    assert (folder.ready(), folder.notes()) == ({2: "b"}, "")
    folder.put({"m/1/model.onnx": "c"})
    assert (folder.ready(), "used before" in folder.notes()) == ({2: "b"}, True)
    folder.put({"m/1/model.onnx": "a"})
    assert (folder.ready(), folder.notes()) == ({1: "a", 2: "b"}, "")


@embedded
def test_the_last_good_version_stays_until_another_is_ready(folder):
    folder.put({"m/1/model.onnx": "a"})
    (folder.root / "m/1").rename(folder.root / "m/2")
    write(folder.root, {"m/2/model.onnx": "broken"})
    folder.wait(compiling=False)
    assert folder.ready() == {1: "a"}
    folder.wait()
    assert (folder.ready(), "stay until" in folder.notes()) == ({1: "a"}, True)
    folder.put({"m/2/model.onnx": "mended"})
    assert (folder.ready(), folder.notes()) == ({2: "mended"}, "")


@embedded
def test_the_version_policy_is_kept_to_but_an_alias_holds_its_target(folder):
    folder.put({"m/config.pbtxt": "version_policy { latest { num_versions: 2 } }"})
    folder.put({f"m/{number}/model.onnx": str(number) for number in (1, 2, 3)})
    assert list(folder.ready()) == [2, 3]
    folder.store.catalog.set_alias("m", "stable", {2: 1})
    folder.put({"m/4/model.onnx": "4", "m/5/model.onnx": "broken", "m/6/model.onnx": "6"})
    assert (list(folder.ready()), "'stable' targets it" in folder.notes()) == ([2, 4, 6], True)
    folder.store.catalog.delete_alias("m", "stable")
    folder.put({"m/config.pbtxt": "version_policy: { specific: { versions: [1, 3] } }"})
    assert list(folder.ready()) == [1, 3]


@embedded
def test_an_absence_or_a_bad_edit_loses_nothing(folder):
    folder.put({"m/1/model.onnx": "a", "other.onnx": "b"})
    folder.store.catalog.set_alias("m", "stable", {1: 1})
    before = folder.store.catalog.history("m")
    away = folder.root.with_name("away")

    folder.root.rename(away)
    folder.wait()
    folder.root.mkdir()
    folder.restart()
    folder.wait()
    away.rename(folder.root)
    folder.wait()
    (folder.root / "m").rename(away)
    folder.wait(watcher.GRACE_SECONDS - 1)
    away.rename(folder.root / "m")
    folder.put({"m/config.pbtxt": "input [ {"})
    assert "config.pbtxt: it cannot be read at its end" in folder.notes()
    assert folder.store.catalog.history("m") == before
    assert folder.store.catalog.routing("m").aliases == {"stable": {1: 1}}


def test_a_model_that_left_while_the_server_was_down_is_removed(folder, site):
    folder.put({"m/1/model.onnx": "a", "other.onnx": "b"})
    folder.store.catalog.set_alias("m", "stable", {1: 1})
    shutil.rmtree(folder.root / "m")
    folder.restart()
    folder.wait()
    with pytest.raises(NotFound):
        folder.store.catalog.version("m", None)
    assert sha(b"a") not in site.stored()
    assert upload(folder.store).number == 2


@embedded
def test_an_edit_of_names_needs_no_compile(folder):
    folder.put({"m/1/model.onnx": "a", "m/config.pbtxt": 'input { name: "x" }'})
    write(folder.root, {"m/config.pbtxt": 'input { name: "z" }'})
    folder.wait(compiling=False)
    version = folder.store.catalog.version("m", 1)
    assert (version.state, version.facade.inputs[0].name) == ("ready", "z")
    folder.put({"m/config.pbtxt": "instance_group { kind: KIND_CPU }"})
    assert (folder.ready(), "earlier config.pbtxt" in folder.notes()) == ({1: "a"}, True)


@embedded
def test_the_folder_takes_no_name_from_uploads_until_they_are_deleted(folder):
    upload(folder.store, content=b"uploaded")
    folder.put({"m.onnx": "a"})
    assert (folder.ready(), "belongs to uploads" in folder.notes()) == ({1: "uploaded"}, True)
    folder.store.catalog.delete("m", None)
    folder.wait()
    assert (folder.ready(), folder.notes()) == ({2: "a"}, "")


@embedded
def test_a_name_from_format_1_goes_to_the_folder_only_if_no_upload_joined_it(folder):
    folder.put({"m.onnx": "a", "mixed.onnx": "b"})
    # Format 1 knew no owners, and took uploads under any name.
    forget = schema.models.update().values(owner=None)
    with folder.store.database.write() as connection:
        connection.execute(forget)
    upload(folder.store, "mixed", b"uploaded")
    with folder.store.database.write() as connection:
        connection.execute(forget)
        connection.execute(schema.versions.update().values(stamp=None))
    folder.restart()
    folder.wait()
    assert (folder.ready(), folder.ready("mixed")) == ({1: "a"}, {1: "b", 2: "uploaded"})
    assert (folder.notes(), "belongs to uploads" in folder.notes("mixed")) == ("", True)
    with pytest.raises(Conflict):
        upload(folder.store, "m")
    assert upload(folder.store, "mixed").number == 3


@embedded
def test_a_model_with_no_version_is_listed_with_the_reason(folder):
    catalog = folder.store.catalog
    folder.put({"m/1/readme.txt": b"soon"})
    [(routing, versions)] = catalog.page("", 10)
    assert (routing.name, versions) == ("m", [])
    assert "holds no ONNX" in catalog.unserved()["m"][0]
    with pytest.raises(NotFound):
        catalog.delete("m", None)
    assert catalog.delete("m", None, in_folder=False) == []
    assert (catalog.page("", 10), catalog.unserved()) == ([], {})


@embedded
def test_a_models_config_is_not_passed_over_in_silence(folder, caplog):
    folder.put({"m/1/model.onnx": b"one", "models.config": b"model_config_list {}"})
    assert caplog.text.count("models.config is not read") == 1


@embedded
def test_the_folder_of_one_model_may_be_given(folder):
    folder.put({"00000007/saved_model.pb": "a", "00000007/variables/variables.index": "b"})
    [version] = folder.store.catalog.history("models")
    files = [part.filename for part in version.parts]
    assert (version.number, files) == (7, ["saved_model.pb", "variables/variables.index"])


@embedded
def test_a_load_that_loses_the_race_to_the_watcher_is_no_refusal(folder, monkeypatch):
    put = Mirror.put

    def put_second(*arguments):
        monkeypatch.setattr(Mirror, "put", put)
        folder.wait()
        return put(*arguments)

    write(folder.root, {"m/1/model.onnx": "a"})
    monkeypatch.setattr(Mirror, "put", put_second)
    assert watcher.take_in(folder.store, folder.root, LIMIT, "m") is None
    assert folder.ready() == {1: "a"}


@embedded
def test_a_file_name_that_is_not_utf8_stops_no_other_model(folder):
    folder.put(
        {"odd/1/model.onnx": "a", "odd/1/caf\udce9": "b", "caf\udce9.onnx": "c", "m.onnx": "d"}
    )
    assert folder.ready() == {1: "d"}
    assert (folder.ready("odd"), "'caf\\udce9' is not UTF-8" in folder.notes("odd")) == ({}, True)


def test_replicas_on_one_folder_import_once(site, tmp_path, clock):
    write(tmp_path / "models", {"m.onnx": "a", "n/4/model.onnx": "b"})
    watchers = [Watcher(site.open(), tmp_path / "models", LIMIT) for _ in range(3)]
    at_once(*(each.load for each in watchers))
    index = site.open().catalog.index()
    assert [(each.name, each.number) for each in index] == [("m", 1), ("n", 4)]


@embedded
def test_replicas_on_different_folders_come_to_rest(folder, tmp_path):
    folder.put({"m.onnx": "old", "n/1/model.onnx": "old"})
    newer = Folder(tmp_path / "newer", folder.store, folder.clock)
    newer.put({"m.onnx": "new", "n/2/model.onnx": "new"})
    revisions = []
    for each in (folder, newer) * 2:
        each.wait()
        revisions.append(folder.store.catalog.changed_since(0))
    assert revisions[1] == revisions[3]
    assert (folder.ready(), folder.ready("n")[2]) == ({1: "old", 2: "new"}, "new")
