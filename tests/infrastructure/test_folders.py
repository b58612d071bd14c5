"""Removing folders from a directory and from buckets with and without versions."""

import asyncio
import secrets

import pytest

from perdure.activities.storage.blobs import Blobs
from perdure.core.errors import StoreError

BUCKETS = [
    pytest.param(kind, marks=pytest.mark.soak) for kind in ("plain", "Enabled", "Suspended", "upgraded")
]


class Place:
    """A store, and a view of all that takes room in it which does not go through Perdure."""

    def __init__(self, kind, folder):
        self.kind, self._folder, self.location = kind, folder, str(folder)
        if kind != "directory":
            import boto3

            self.s3, self.bucket = boto3.Session().client("s3", region_name="us-east-1"), "runs"
            if kind != "plain":
                self.s3.create_bucket(Bucket=(bucket := f"b{secrets.token_hex(4)}"))
                self.bucket = bucket
            self.location = f"s3://{self.bucket}/{folder.parent.name}"
            if kind in ("Enabled", "Suspended"):
                self.set_versioning("Enabled")

    def open(self, namespace="ours"):
        blobs = Blobs.at(self.location)
        blobs.folders.namespace = namespace
        return blobs

    def set_versioning(self, status):
        self.s3.put_bucket_versioning(Bucket=self.bucket, VersioningConfiguration={"Status": status})

    async def fill(self, scope):
        """Write a blob twice, changing the bucket's versioning in between if its kind asks for that."""
        ref = await self.open().put(scope, b"private")
        if self.kind in ("Suspended", "upgraded"):
            self.set_versioning("Suspended" if self.kind == "Suspended" else "Enabled")
        await self.open().put(scope, b"private")
        return ref

    def contents(self):
        if self.kind == "directory":
            return [path.name for path in self._folder.rglob("*") if ".store-id" not in path.parts]
        found = self.s3.list_object_versions(Bucket=self.bucket, Prefix=f"{self._folder.parent.name}/")
        return [item["Key"] for item in (*found.get("Versions", ()), *found.get("DeleteMarkers", ()))]


@pytest.fixture(params=["directory", *BUCKETS])
def place(request, tmp_path):
    if request.param != "directory":
        request.getfixturevalue("aws")
    return Place(request.param, tmp_path / "store")


async def test_deleting_leaves_no_version_and_no_delete_marker(place):
    ref = await place.fill("run")
    if place.kind == "Enabled":  # As an earlier version of Perdure deleted.
        place.s3.delete_object(Bucket=place.bucket, Key=f"{place.location.rpartition('/')[2]}/{ref.key}")

    assert await place.open().delete("run") == 1
    assert place.contents() == []


async def test_a_folder_that_has_not_changed_is_discarded_whole(place):
    await place.fill("run")
    blobs = place.open()
    [folder] = await blobs.scan()

    assert (folder.scope, folder.namespaces) == ("run", {"ours"})
    assert await blobs.discard(folder)
    assert place.contents() == []


@pytest.mark.parametrize("moment", range(5))
async def test_a_blob_that_is_written_again_during_a_discard_survives(place, monkeypatch, moment):
    """A run id is used again before each of the discard's calls to the store in turn."""
    ref = await place.fill("run")
    blobs, calls = place.open(), []
    [folder] = await blobs.scan()
    if place.kind != "directory":
        await asyncio.sleep(1.1)  # A bucket tells times in whole seconds.

    def interrupted(call):
        def calling(*args):
            calls.append(call)
            if len(calls) == moment + 1:
                asyncio.run(place.open().put("run", b"private"))
            return call(*args)

        return calling

    for method in ("scan", "rename", "remove"):
        monkeypatch.setattr(blobs._backend, method, interrupted(getattr(blobs._backend, method)))
    await blobs.discard(folder)
    if len(calls) <= moment:  # With versions, it takes fewer calls.
        await place.open().put("run", b"private")

    assert await place.open().get(ref) == b"private"
    assert await place.open().keys("run") == [ref.key]


async def test_a_discard_that_was_cut_short_loses_nothing_and_is_taken_up_again(tmp_path, monkeypatch):
    place = Place("directory", tmp_path / "store")
    ref, blobs = await place.fill("run"), place.open()
    monkeypatch.setattr(blobs._backend, "remove", lambda _: 1 / 0)
    with pytest.raises(StoreError):
        await blobs.discard(await blobs.folder("run"))

    assert await place.open().get(ref) == b"private"
    assert await place.open().discard(await blobs.folder("run"))
    assert place.contents() == []


async def test_a_folder_that_two_namespaces_use_goes_with_the_second(place, caplog):
    ref = await place.open("ours").put("run", b"private")
    await place.open("theirs").put("run", b"private")

    assert await place.open("ours").delete("run") == 0
    assert "namespace with the id theirs" in caplog.text
    assert await place.open("theirs").get(ref) == b"private"
    assert await place.open("theirs").delete("run") == 1
    assert place.contents() == []


@pytest.mark.soak
@pytest.mark.parametrize("kind", ["plain", "Enabled"])
async def test_without_the_right_to_list_versions_only_a_versioned_bucket_fails(aws, tmp_path, kind):
    place = Place(kind, tmp_path / "store")
    await place.fill("run")
    client = (blobs := place.open())._backend._client

    def deny(**_):
        raise client.exceptions.ClientError({"Error": {"Code": "AccessDenied"}}, "ListObjectVersions")

    client.meta.events.register("before-call.s3.ListObjectVersions", deny)
    if kind == "plain":
        assert (await blobs.delete("run"), place.contents()) == (1, [])
    else:
        with pytest.raises(StoreError, match="s3:ListBucketVersions"):
            await blobs.delete("run")
