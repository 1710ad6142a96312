"""Finds a checkpoint's files on the disks of all ranks, checks them, and fetches them.

The hosts may have disks of their own, and may have returned in any order. So each rank reports what
it sees, and all reach the same verdict. Each file is checked by one of the ranks that see it, which
also serves it to those that do not. Some hosts may not have returned at all. Their replicas then
count as lost.
"""

import contextlib
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from bluefog_lite.backends.host.gathering import allgather_bytes
from bluefog_lite.checkpoint import files
from bluefog_lite.checkpoint.damage import examine
from bluefog_lite.checkpoint.finite import listing
from bluefog_lite.checkpoint.manifest import (
    MANIFEST,
    DamageError,
    parse,
    saved_ranks,
    serial_of,
    text_in,
)
from bluefog_lite.group.group import Call, Group

_SUBJECT = "a part of a checkpoint"
_BLOCK_BYTES = 16 << 20


class UnfinishedError(FileNotFoundError):
    """A checkpoint's save never began or never ended, so it holds no work that could be lost."""


class NonfiniteError(ValueError):
    """A checkpoint is from a run that had diverged."""


UNUSABLE = (FileNotFoundError, DamageError, NonfiniteError)


def gather(world: Group | None, look: Callable[[], Any]) -> dict[int, Any]:
    """Return the result of a function on each live rank. Without a job, there is only this one."""
    if world is None:
        return {0: look()}
    try:
        own = json.dumps(look()).encode()
    except BaseException:
        with Call(world, scope=_SUBJECT):  # This tells the peers, without waiting for them.
            raise
    texts = allgather_bytes(world, own, _SUBJECT)
    values = {text: json.loads(text) for text in set(texts)}
    return {rank: values[text] for rank, text in zip(world.view.ranks, texts, strict=True)}


def rank_file(rank: int) -> str:
    return f"rank{rank}.pt"


class Stored:
    """The checkpoint in a folder. All ranks must make this object, and call `check`, together.

    Both raise one of `UNUSABLE`, on all ranks, if the checkpoint is not whole.

    Attributes:
        absent: The saved ranks that `check` has left out, since no disk has their whole replica.
        missing: The files that are to blame for that.
    """

    def __init__(self, folder: Path, world: Group | None) -> None:
        self.folder, self._world = folder, world
        self._rank = 0 if world is None else world.rank
        texts = dict.fromkeys(gather(world, lambda: text_in(folder)).values())
        if (text := max(texts, key=serial_of)) is None:
            raise self._error_without_manifest()
        self.manifest = parse(text, folder)
        self.absent: list[int] = []
        self.missing: set[str] = set()
        self._subfolder: Path = folder / self.manifest["folder"]

    def _error_without_manifest(self) -> FileNotFoundError:
        def look() -> list[bool]:
            patterns = "ranks-*/rank*.pt", "ranks-*/*.draft", "step-*/"
            return [any(self.folder.glob(pattern)) for pattern in patterns]

        views = gather(self._world, look).values()
        has_files, has_drafts, has_steps = map(any, zip(*views, strict=True))
        if has_files and not has_drafts:
            return FileNotFoundError(f"{self.folder / MANIFEST} is missing")
        advice = ". Give one of its step folders." if has_steps else ""
        return UnfinishedError(f"there is no checkpoint in {self.folder}{advice}")

    def check(self, ranks: list[int] | None = None, may_lack_replicas: bool = False) -> Self:
        """Check all files, or only those of some ranks."""
        expected = list(map(rank_file, ranks or saved_ranks(self.manifest)))
        if ranks is None:
            expected = list(dict.fromkeys([*expected, *self.manifest.get("checksums", ())]))
        self._stamps = gather(self._world, lambda: self._look_for(expected))
        self._sources: dict[str, int] = {}
        seen: set[str] = set().union(*self._stamps.values())
        if missing := set(expected) - seen:
            if self.manifest.get("unconfirmed"):
                raise UnfinishedError(f"the save to {self.folder} is unfinished")
            if may_lack_replicas and self._leave_out(missing):
                return self.check(ranks, may_lack_replicas)
            raise FileNotFoundError(
                f"{self._subfolder} lacks its files {listing(missing)}. If they are on another "
                "host, start a rank there, or copy them here."
            )
        for index, name in enumerate([*expected, *sorted(seen.difference(expected))]):
            holders = [rank for rank, stamps in self._stamps.items() if name in stamps]
            self._sources[name] = holders[index % len(holders)]
        own = [name for name, source in self._sources.items() if source == self._rank]
        if self._world is not None:
            self._world.engine.requests.serve(_SUBJECT, self._answer)
        by_rank = gather(self._world, lambda: self._examine(own))
        if not by_rank.keys() >= set(self._sources.values()):  # A rank was lost with its share.
            return self.check(ranks, may_lack_replicas)
        reports = by_rank.values()
        if problems := {each["problem"] for each in reports if "problem" in each}:
            raise DamageError(listing(problems))
        self._diverged = {name for each in reports for name in each["diverged"]}
        return self

    def _leave_out(self, missing: set[str]) -> bool:
        """Take the replicas that lack a file as lost, unless that would leave none."""
        saved, checksums = saved_ranks(self.manifest), self.manifest.get("checksums", {})
        present = dict.fromkeys((rank for rank in saved if rank_file(rank) not in missing), "")
        if "sharding" in self.manifest:
            present = self._in_whole_replicas(list(present), missing, len(saved))
        if not present:
            return False
        self.missing |= missing
        self.absent += [rank for rank in saved if rank not in present]
        self.manifest["lost"] = sorted({*self.manifest["lost"], *self.absent})
        kept = {*map(rank_file, present), *present.values()}
        for name in [each for each in checksums if each.partition("/")[0] not in kept]:
            del checksums[name]
        return True

    def _in_whole_replicas(self, ranks: list[int], missing: set[str], saved: int) -> dict[int, str]:
        """Return the folder of each rank's replica, where all files of that replica are present."""

        def look() -> list[tuple[int, str]]:
            own = [rank for rank in ranks if rank_file(rank) in self._stamps[self._rank]]
            return [(x, files.replica_of(self._subfolder / rank_file(x))) for x in own]

        found = {rank: name for each in gather(self._world, look).values() for rank, name in each}
        folders = {x.partition("/")[0] for x in self.manifest.get("checksums", ()) if "/" in x}
        whole, sizes = folders - {x.partition("/")[0] for x in missing}, Counter(found.values())
        return {r: x for r, x in found.items() if x in whole and sizes[x] * len(folders) == saved}

    @property
    def is_on_one_disk(self) -> bool:
        """After `check`, whether some rank sees all the files that were saved."""
        sees_all = any(each.keys() >= self._sources.keys() for each in self._stamps.values())
        return sees_all and not self.absent

    def require_finite(self) -> Self:
        """After `check`, raise if an older version has saved a run that had diverged."""
        if self._diverged:
            raise NonfiniteError(f"{self.folder} has NaN or infinity in {listing(self._diverged)}")
        return self

    def _look_for(self, expected: list[str]) -> dict[str, Any]:
        shards = [] if "checksums" in self.manifest else self._subfolder.glob("replica*/*")
        listed = [name for name in self.manifest.get("checksums", ()) if "/" in name]
        stamps = {}
        for name in {*expected, *listed, *(f"{x.parent.name}/{x.name}" for x in shards)}:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                stamps[name] = files.stamp(self._subfolder / name)
        return dict(sorted(stamps.items()))

    def _examine(self, names: list[str]) -> dict[str, Any]:
        try:
            diverged = [x for name in names for x in examine(self._subfolder, name, self.manifest)]
        except PermissionError:  # Nothing is wrong with the file, so it must not be passed over.
            raise
        except (DamageError, OSError) as error:
            return {"problem": str(error)}
        return {"diverged": diverged}

    @contextlib.contextmanager
    def opened(self) -> Iterator[Callable[[str], Path]]:
        """Give a function that returns the local path of a file or of a replica's folder.

        A rank must stay within the library until its peers have left this block too.
        """
        with contextlib.ExitStack() as stack:

            def path_of(wanted: str) -> Path:
                names = [name for name in self._sources if name.partition("/")[0] == wanted]
                if all(map(self._holds, names)):
                    return self._subfolder / wanted
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bluefog-")))
                for name in names:
                    self._fetch(name, scratch / name)
                return scratch / wanted

            yield path_of

    def _holds(self, name: str) -> bool:
        """Return whether this rank sees the very file that was checked."""
        return bool(self._stamps[self._rank].get(name) == self._stamps[self._sources[name]][name])

    def _fetch(self, name: str, copy: Path) -> None:
        assert self._world is not None
        source = self._sources[name]
        copy.parent.mkdir(exist_ok=True)
        if self._holds(name):
            return copy.symlink_to((self._subfolder / name).absolute())
        with copy.open("wb") as stream:
            while stream.tell() < self._stamps[source][name][0]:
                request = memoryview(json.dumps([name, stream.tell()]).encode())
                if not (block := self._world.engine.requests.ask(source, _SUBJECT, request)):
                    raise OSError(f"rank {source} could not send {self._subfolder / name}")
                stream.write(block)

    def _answer(self, request: bytes) -> memoryview:
        name, offset = json.loads(request)
        if name in self._sources:
            with contextlib.suppress(OSError), (self._subfolder / name).open("rb") as stream:
                stream.seek(offset)
                return memoryview(stream.read(_BLOCK_BYTES))
        return memoryview(b"")
