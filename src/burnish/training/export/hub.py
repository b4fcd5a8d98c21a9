"""Uploads folders to one repository on the hub, through huggingface_hub."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from huggingface_hub import CommitInfo, CommitOperationAdd, HfApi

from burnish.errors import InputError, first_line
from burnish.model.saving import CARD
from burnish.runtime.logs import warn_once
from burnish.training.export.model_card import is_ours

# Left from an earlier push in another form, any of these would be loaded in place of the new weights or with them.
_STALE = (
    "model.safetensors",
    "model-?????-of-?????.safetensors",
    "model.safetensors.index.json",
    "config.json",
    "adapter_config.json",
    "adapter_model.safetensors",
    "burnish_base.json",
    "chat_template.jinja",
)


@dataclass(frozen=True)
class Repository:
    api: HfApi = field(repr=False)  # it holds the token
    repo_id: str
    revision: str | None

    @classmethod
    def open(cls, name: str, *, token: str | None, private: bool | None, revision: str | None) -> Self:
        """Create the repository and the branch where they are missing, and see that this token can write there."""
        api = HfApi(token=token)
        with _explained(name):
            repo_id = api.create_repo(name, private=private, exist_ok=True).repo_id
            if private and not api.model_info(repo_id).private:
                raise InputError(
                    f"A private repository was asked for, but {repo_id} exists and is public. Make it private on "
                    "the hub, or set hub_model_id to another name."
                )
            if revision not in (None, "main") and not str(revision).startswith("refs/"):
                api.create_branch(repo_id, branch=str(revision), exist_ok=True)
            # create_repo is content with a repository that it can read. This asks how a file would be sent.
            api.preupload_lfs_files(repo_id, [CommitOperationAdd(CARD, b"")], revision=revision)
        return cls(api, repo_id, revision)

    def upload_model(self, folder: Path, message: str | None) -> CommitInfo:
        """Replace the model at the top with that in `folder`, which holds nothing else."""
        with _explained(self.repo_id):
            kept = [CARD] if is_ours(folder / CARD) and self._has_own_card() else []
            if kept:
                warn_once(f"The {CARD} of {self.repo_id} was not written by burnish, so it stays as it is.")
            return self._upload(folder, message, ignore_patterns=kept, delete_patterns=list(_STALE))

    def upload_checkpoint(self, folder: Path, path_in_repo: str, message: str) -> CommitInfo:
        with _explained(self.repo_id):
            return self._upload(folder, message, path_in_repo=path_in_repo, delete_patterns="*")

    def _upload(self, folder: Path, message: str | None, **options: Any) -> CommitInfo:
        return self.api.upload_folder(
            repo_id=self.repo_id, revision=self.revision, folder_path=folder, commit_message=message, **options
        )

    def _has_own_card(self) -> bool:
        with tempfile.TemporaryDirectory() as scratch:
            if self.api.file_exists(self.repo_id, CARD, revision=self.revision):
                found = self.api.hf_hub_download(self.repo_id, CARD, revision=self.revision, cache_dir=scratch)
                return not is_ours(Path(str(found)))
        return False


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the client's network errors share no base class across its versions
        reason = getattr(error, "server_message", None) or first_line(error) or type(error).__name__
        reason = re.sub(r"Bearer .*", "Bearer <hidden>", " ".join(reason.split()))  # a malformed token is quoted
        raise InputError(
            f"Cannot push to {name}: {reason.rstrip('.')}. Check hub_model_id and the connection, and give a token "
            "that can write there with `hf auth login`, HF_TOKEN or hub_token."
        ) from None  # a cause can quote the request's headers
