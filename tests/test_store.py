"""The store's promises, each tried on SQLite with a folder and on PostgreSQL with S3."""

import math
import os
import select
from functools import partial
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tensorkiln.errors import InvalidRequest, KilnError, NotFound, Unavailable
from tensorkiln.store import jobs, schema
from tensorkiln.store.blobs import Damaged, cached
from tensorkiln.store.blobs.bucket import Bucket
from tensorkiln.store.jobs import Claimant
from tensorkiln.store.migrate import FORMAT, migrate
from tests.stores import HERE, NO, at_once, let_pass, publish, sha, upload

shared_only = pytest.mark.parametrize("site", ["shared"], indirect=True)


def read(store, content):
    with store.blobs.checkout({"file": sha(content)}) as folder:
        return (folder / "file").read_bytes()


def test_concurrent_starts_make_the_schema_that_the_code_uses(site):
    at_once(*(partial(migrate, site.settings()) for _ in range(4)))
    with site.open().database.read() as connection:
        context = MigrationContext.configure(connection)
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == FORMAT
        assert len(connection.execute(schema.clock.select()).all()) == 1


def test_a_catalog_of_a_newer_release_is_left_alone(site, store):
    with store.database.write() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '99'")
    with pytest.raises(KilnError, match="newer tensorkiln"):
        site.open()


def test_concurrent_uploads_get_numbers_of_their_own_and_each_job_one_worker(site):
    stores = [site.open() for _ in range(4)]
    uploads = (lambda n=n: upload(stores[n % 4], content=bytes([n])).number for n in range(12))
    assert sorted(at_once(*uploads)) == [*range(1, 13)]

    def drain(store):
        return [job.version.number for job in iter(lambda: store.jobs.claim(HERE), None)]

    claimed = at_once(*(partial(drain, each) for each in stores))
    assert sorted(number for numbers in claimed for number in numbers) == [*range(1, 13)]


@shared_only
def test_a_claim_passes_over_a_job_that_another_is_claiming(store):
    for name in ("first", "second"):
        upload(store, name)
    with store.database.transaction() as other:
        other.execute(schema.jobs.select().filter_by(name="first").with_for_update())
        assert store.jobs.claim(HERE).version.name == "second"


def test_a_lapsed_lease_cannot_publish_or_fail(site, store):
    upload(store)
    lapsed = store.jobs.claim(HERE)
    assert store.jobs.claim(HERE) is None
    let_pass(store, jobs.LEASE_SECONDS)
    assert not publish(store, lapsed)
    holder = store.jobs.claim(HERE)
    assert (lapsed.attempts, holder.attempts) == (1, 2)
    assert (store.jobs.renew(lapsed), store.jobs.renew(holder)) == (False, True)
    store.jobs.fail(lapsed, NO)
    assert not publish(store, lapsed, b"late")
    assert store.catalog.version("m", 1, "here").state == "compiling"
    assert [publish(store, holder), publish(store, holder, b"again")] == [True, False]
    assert store.catalog.version("m", 1, "here").build.files == {"model.onnx": sha(b"engine")}


def test_a_worker_with_a_wrong_clock_takes_no_lease_from_another(store, monkeypatch):
    upload(store)
    assert store.jobs.claim(HERE)
    monkeypatch.setattr("time.time", lambda: 1e11)
    assert store.jobs.claim(HERE) is None


def test_a_replica_builds_only_for_itself_and_only_what_workers_leave(store):
    replica = Claimant("there", replica=True)
    upload(store)
    assert store.jobs.claim(replica) is None
    publish(store, store.jobs.claim(HERE))
    for _ in range(2):
        store.jobs.rebuild(store.catalog.version("m", 1, "there"), "there")
    let_pass(store, -60)
    assert store.jobs.claim(replica) is None
    let_pass(store, 60 + jobs.REPLICA_WAIT_SECONDS)
    assert store.jobs.claim(HERE) is None
    store.jobs.fail(store.jobs.claim(replica), NO)
    assert store.jobs.claim(Claimant("there")) is None
    assert store.catalog.version("m", 1, "here").state == "ready"


def test_a_stale_call_for_a_rebuild_spares_the_engine_that_has_come_since(store):
    stale = upload(store)
    publish(store, store.jobs.claim(HERE))
    store.jobs.rebuild(stale, "here")
    assert store.catalog.version("m", 1, "here").build
    assert store.jobs.claim(HERE) is None


def test_an_upload_that_needs_a_gpu_waits_for_a_worker_with_one_if_there_is_any(store):
    upload(store, "alone", device="cuda")
    assert store.jobs.claim(HERE).version.name == "alone"
    store.jobs.offer_gpu("gpu")
    upload(store, "needy", device="cuda:1")
    upload(store, "modest")
    assert store.jobs.claim(HERE).version.name == "modest"
    assert store.jobs.claim(HERE) is None
    assert store.jobs.claim(Claimant("gpu", gpu=True)).version.name == "needy"


def test_a_provisional_build_is_tried_again_after_uploads_and_ever_later(store):
    upload(store)
    publish(store, store.jobs.claim(HERE), provisional=True)
    let_pass(store, jobs.THOROUGH_DELAYS[0])
    upload(store, "urgent", b"other")
    assert store.jobs.urgent_waits(HERE)
    store.jobs.fail(store.jobs.claim(HERE), NO)
    assert not store.jobs.urgent_waits(HERE)
    for delay in (*jobs.THOROUGH_DELAYS[1:], jobs.THOROUGH_DELAYS[-1]):
        job = store.jobs.claim(HERE)
        assert (job.thorough, job.attempts) == (True, 1)
        store.jobs.postpone(job)
        let_pass(store, delay / 2)
        assert store.jobs.claim(HERE) is None
        let_pass(store, delay / 2)


@pytest.mark.parametrize("loss", ["failed", "deleted"])
def test_a_provisional_build_whose_job_was_lost_is_tried_again(store, loss):
    upload(store, "twin")
    upload(store, "firm", b"other")
    upload(store)
    for _ in range(3):
        publish(store, job := store.jobs.claim(HERE), provisional=job.version.name == "m")
    let_pass(store, jobs.THOROUGH_DELAYS[0])
    if loss == "failed":
        store.jobs.fail(store.jobs.claim(HERE), NO)
        store.catalog.delete("twin", None)
    else:
        store.catalog.delete("m", None)
    for target in ("there", "here", "here"):
        store.jobs.resume_tuning(target)
    assert store.jobs.claim(HERE) is None
    let_pass(store, jobs.THOROUGH_DELAYS[-1])
    job = store.jobs.claim(HERE)
    assert (job.thorough, job.version.build.provisional) == (True, True)
    assert (store.jobs.claim(HERE), store.jobs.claim(Claimant("there"))) == (None, None)


def test_a_replaced_engine_is_freed_and_those_of_other_targets_stay(site, store):
    version = upload(store)
    publish(store, store.jobs.claim(HERE), b"hasty", provisional=True)
    store.jobs.rebuild(version, "there")
    publish(store, store.jobs.claim(Claimant("there")), b"theirs")
    let_pass(store, jobs.THOROUGH_DELAYS[0])
    publish(store, store.jobs.claim(HERE), b"firm")
    assert site.stored() == sorted(map(sha, (b"bytes", b"theirs", b"firm")))


def test_a_rebuild_for_a_machine_that_has_gone_is_dropped_but_no_upload_is(store):
    version = upload(store)
    publish(store, store.jobs.claim(HERE))
    store.jobs.rebuild(version, "gone")
    upload(store, "waiting", b"other")
    let_pass(store, jobs.FORSAKEN_SECONDS + 1)
    store.jobs.rebuild(version, "new")
    store.sweep()
    assert store.jobs.claim(HERE).version.name == "waiting"
    assert store.jobs.claim(Claimant("gone")) is None
    assert store.jobs.claim(Claimant("new"))


def test_a_change_rings_for_other_processes(site, store):
    listener = site.open()
    ear = listener.bell.listen()
    for name in ("first", "second"):
        listener.bell.hush(ear)
        upload(store, name)
        assert select.select([ear], [], [], 30)[0]
    assert listener.catalog.changed_since(0).keys() == {"first", "second"}


def test_what_json_or_text_cannot_hold_in_postgresql_breaks_nothing(store):
    names = ["a\0b", "a\\u0000b", "\\\0", "ü"]
    upload(store, output=names)
    publish(store, store.jobs.claim(HERE), error=math.inf)
    version = store.catalog.version("m", None, "here")
    assert version.options.output == names
    assert store.catalog.routing("m").ready == [1]
    with pytest.raises((NotFound, InvalidRequest)):
        store.catalog.version("m\0", None, "here")


def test_names_page_in_the_order_of_their_bytes(store):
    for name in ("b", "a.z", "B", "aa"):
        upload(store, name)
    assert [routing.name for routing, _ in store.catalog.page("B", 9)] == ["a.z", "aa", "b"]


def test_deleting_frees_what_no_other_version_needs(site, store):
    for name in ("first", "second"):
        upload(store, name)
    publish(store, store.jobs.claim(HERE))
    store.catalog.delete("first", None)
    assert read(site.open(), b"bytes") == b"bytes"
    store.catalog.delete("second", None)
    assert site.stored() == []


def test_a_delete_between_the_staging_and_the_commit_of_the_same_bytes_loses_nothing(
    site, store, monkeypatch
):
    other, add = site.open(), store.catalog.add
    upload(other, "old")

    def add_after_a_delete(*arguments, **more):
        other.catalog.delete("old", None)
        other.sweep()
        return add(*arguments, **more)

    monkeypatch.setattr(store.catalog, "add", add_after_a_delete)
    upload(store, "new")
    assert read(site.open(), b"bytes") == b"bytes"


@shared_only
def test_a_delete_that_reaches_the_bucket_late_spares_a_new_upload(site, store, monkeypatch):
    upload(store, "old")
    with monkeypatch.context() as patch:
        patch.setattr(Bucket, "purge", lambda _: None)
        store.catalog.delete("old", None)
    upload(site.open(), "new")
    assert site.stored() == [sha(b"bytes")] * 2
    store.blobs.purge()
    assert site.stored() == [sha(b"bytes")]
    assert read(site.open(), b"bytes") == b"bytes"


@shared_only
def test_no_transfer_holds_the_write_lock(site, store, monkeypatch):
    other, reaching, transfers = site.open(), Bucket._reaching, []

    def reach_after_a_write(bucket, key):
        with other.database.transaction() as connection:
            connection.execute(schema.clock.select().with_for_update(nowait=True))
        transfers.append(key)
        return reaching(bucket, key)

    monkeypatch.setattr(Bucket, "_reaching", reach_after_a_write)
    upload(store)
    publish(store, store.jobs.claim(HERE))
    store.catalog.delete("m", None)
    assert (len(transfers), site.stored()) == (3, [])


def test_a_sweep_frees_what_a_crash_left_and_nothing_else(site, store):
    upload(store)
    with store.blobs.scratch() as folder, store.database.write() as connection:
        (path := Path(folder, "file")).write_bytes(b"orphan")
        store.blobs.keep(connection, [store.blobs.stage(path)])
    store.sweep()
    assert site.stored() == [sha(b"bytes")]


@shared_only
def test_a_sweep_frees_abandoned_transfers_once_they_expire_and_no_strangers(site, store, tmp_path):
    site.bucket.put("stranger", b"not ours")
    (tmp_path / "file").write_bytes(b"abandoned")
    store.blobs.stage(tmp_path / "file")
    store.sweep()
    assert site.stored() == sorted([sha(b"abandoned"), "stranger"])
    with store.database.write() as connection:
        connection.execute(schema.objects.update().values(expires=store.database.now - 1))
    store.sweep()
    assert site.stored() == ["stranger"]


def test_damage_is_noticed_and_the_same_upload_mends_it(site, store):
    upload(store)
    site.overwrite(b"bytes", b"bites")
    with pytest.raises(Damaged, match="damaged"):
        read(site.open(), b"bytes")
    with pytest.raises(Damaged, match="missing"):
        read(store, b"never stored")
    upload(store)
    assert read(site.open(), b"bytes") == b"bytes"


@shared_only
def test_the_cache_is_bounded_and_keeps_what_is_in_use(site, store, monkeypatch):
    monkeypatch.setattr(cached, "GRACE_SECONDS", 0)
    contents = [bytes([n]) * 1000 for n in range(5)]
    for content in contents:
        upload(store, content=content)
    replica = site.open(cache_size=3000)
    with replica.blobs.checkout({"file": sha(contents[0])}):
        assert [read(replica, content) for content in contents[1:]] == contents[1:]
    held = [replica.blobs.path(sha(content)).exists() for content in contents]
    assert held == [True, False, False, True, True]

    (copy := replica.blobs.path(sha(contents[4]))).unlink()
    copy.write_bytes(b"rot")
    assert read(replica, contents[4]) == copy.read_bytes() == contents[4]


@shared_only
def test_the_cache_is_not_measured_anew_for_each_small_file(store, monkeypatch):
    monkeypatch.setattr(cached.CachedBlobs, "_trim", lambda *_: pytest.fail("it was measured"))
    upload(store)
    assert store.blobs.path(sha(b"bytes")).exists()


@shared_only
def test_readers_of_one_blob_share_one_copy(site, store):
    upload(store)
    replica = site.open()

    def inode():
        with replica.blobs.checkout({"file": sha(b"bytes")}) as folder:
            return (folder / "file").stat().st_ino

    assert len(set(at_once(*[inode] * 4))) == 1


@shared_only
def test_missing_keys_are_an_error_where_the_instance_may_not_be_asked(site, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        if name not in ("AWS_EC2_METADATA_DISABLED", "AWS_ENDPOINT_URL"):
            monkeypatch.delenv(name)
    with pytest.raises(KilnError, match="needs AWS_ACCESS_KEY_ID"):
        site.open()


@shared_only
def test_a_wrong_key_refuses_the_upload_and_the_log_says_why(site, monkeypatch, caplog):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    with pytest.raises(Unavailable):
        upload(site.open())
    assert "SignatureDoesNotMatch" in caplog.text
    assert "not-the-secret" not in caplog.text


@shared_only
def test_a_process_that_would_keep_files_elsewhere_is_refused(site, store):
    upload(store)
    with pytest.raises(KilnError, match="name it with --blob-url"):
        site.open(blob_url=None)
    with pytest.raises(KilnError, match="does not hold this catalog's files"):
        site.open(blob_url="s3://kiln/mistyped")


@shared_only
def test_postgresql_works_with_a_folder_too(site):
    store = site.open(blob_url=None)
    upload(store)
    assert (read(store, b"bytes"), site.stored()) == (b"bytes", [])
    with store.database.read() as connection:
        assert connection.scalar(sa.select(sa.func.version())).startswith("PostgreSQL")
    with pytest.raises(KilnError, match="leave out --blob-url"):
        site.open()
