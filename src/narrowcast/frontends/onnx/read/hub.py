"""Files on the Hugging Face Hub: their addresses, and where its client keeps them.

Invariant: a model and its external data come from one commit.
"""

from __future__ import annotations

import posixpath
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from narrowcast.errors import ArgumentError, FileError

_ADDRESS = re.compile(
    r"hf://(?:models/)?(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+))?/+(?P<path>[^/].*)"
)
"""The hub client's own grammar. Any other slash in a revision is written as %2F."""


class HubFile(NamedTuple):
    repository: str
    revision: str | None
    path: str

    @staticmethod
    def at(address: str) -> HubFile:
        if not (parts := _ADDRESS.fullmatch(address)):
            raise ArgumentError(
                "expected hf://owner/repository/path or hf://owner/repository@revision/path; "
                f"got {address}"
            )
        repository, revision, path = parts.groups()
        revision = revision and unquote(revision)
        return HubFile(repository, revision, posixpath.normpath(path))

    def beside(self, downloaded: Path, location: str) -> HubFile:
        """A file at `location` from this one's folder, in the commit that `downloaded` is from."""
        snapshot = downloaded.parents[self.path.count("/")]
        path = posixpath.normpath(posixpath.join(posixpath.dirname(self.path), location))
        return self._replace(revision=snapshot.name, path=path)

    def download(self) -> Path:
        from huggingface_hub import hf_hub_download  # Slow to import, and only needed here.

        repository, revision, path = self
        try:
            return Path(hf_hub_download(repository, path, revision=revision))
        except Exception as error:  # The hub's errors and its HTTP client's share no base class.
            reason = " ".join(str(error).split())  # The server's own words come last.
            raise FileError(f"cannot download {path} from {repository}: {reason}") from None


def blob_stores(folder: Path) -> list[Path]:
    """Where the files of a folder really are, if it is in one of the cache's snapshots.

    Each is a link into its repository's blobs, which may be links into a store that all share.
    """
    stores = []
    for snapshots in (each for each in folder.parents if each.name == "snapshots"):
        repository = snapshots.parent
        if repository.name.startswith("models--"):
            stores.append(repository / "blobs")
            if (repository.parent / "blobs/.huggingface-shared-blobs").is_file():
                stores.append(repository.parent / "blobs")
    return stores
