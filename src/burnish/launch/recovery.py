"""Tells the checkpoints that a job has saved from those that were in its folder before it."""

from dataclasses import dataclass
from pathlib import Path

from burnish.errors import InputError

Stamp = tuple[str, int]  # a checkpoint, and when it was sealed: a later run may save under the same name


@dataclass(frozen=True)
class OwnCheckpoints:
    """A run moves other runs' checkpoints aside before it saves, so once it has saved, the newest is its own."""

    output_dir: Path

    def before(self) -> set[Stamp]:
        from burnish.training.checkpoint.marker import MARKER

        markers = self.output_dir.glob(f"checkpoint-*/{MARKER}")
        return {(marker.parent.name, marker.stat().st_mtime_ns) for marker in markers}

    def words(self, before: set[Stamp]) -> list[str]:
        from burnish.training.checkpoint.checkpoints import find_checkpoint

        try:
            newest = find_checkpoint(self.output_dir, True)
        except InputError:
            return []
        is_own = newest.folder.name in {name for name, _ in self.before() - before}
        return ["--resume_from_checkpoint", str(newest.folder)] if is_own and newest.resumable else []
