"""Uploads a result to the Hub as one commit, so that a branch holds all of it or none."""

import time
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import OfflineModeIsEnabled, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import validate_repo_id

from ..integration.instructions import for_repository
from ..reports import record
from ..reports.record import Record
from .console import say

T = TypeVar("T")

MAIN = "main"
_WAITS = (1, 4, 15, 60)  # seconds before each further try
_LONGEST_WAIT = 600
_LOG_IN = "Run `hf auth login` with a token that can write, or set HF_TOKEN."
# Left beside a new result, these would be loaded in its place or with it.
_STALE = ("*.safetensors", "*.bin", "*.index.json", "*.onnx", "*.onnx?data", "quant*_config.json", "genai_config.json")


class Repository:
    def __init__(self, name: str, private: bool) -> None:
        """Checks the token, and changes nothing."""
        validate_repo_id(name)
        if get_token() is None:
            raise PermissionError(f"--push-to-hub needs a token. {_LOG_IN}")
        self.api, self.name, self.private = HfApi(), name, private
        user = self._retry(self.api.whoami)
        if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise PermissionError(f"Your Hub token can only read. {_LOG_IN}")
        self.name = name if "/" in name else f"{user['name']}/{name}"

    def url(self, branch: str) -> str:
        return f"{self.api.endpoint}/{self.name}" + ("" if branch == MAIN else f"/tree/{branch}")

    def create(self) -> None:
        """Makes the repository, and asks how a file would be uploaded, which takes the right to write."""
        self._retry(lambda: self.api.create_repo(self.name, private=self.private or None, exist_ok=True))
        self._retry(lambda: self.api.preupload_lfs_files(self.name, [CommitOperationAdd(record.NAME, b"{}")]))
        if self.private and not self._retry(lambda: self.api.model_info(self.name)).private:
            raise ValueError(f"{self.name} exists and is public. Make it private on the Hub, or leave out --private.")

    def holds_files(self, branch: str) -> bool:
        return bool(set(self._retry(lambda: self._files(branch)) or ()) - {".gitattributes"})

    def read_record(self, branch: str) -> Record | None:
        if record.NAME not in (self._retry(lambda: self._files(branch)) or ()):
            return None
        with TemporaryDirectory() as folder:
            self._retry(lambda: self.api.hf_hub_download(self.name, record.NAME, revision=branch, local_dir=folder))
            return record.read_record(Path(folder))

    def upload(self, folder: Path, branch: str, made: Record) -> None:
        # Only what was made goes up, not what has been put in the folder since.
        sources: dict[str, Path | bytes] = {name: folder / name for name in (*made.files, record.NAME)}
        revision = None if branch == MAIN else branch
        sources["README.md"] = for_repository(folder / "README.md", made.loader, self.name, revision).encode()
        additions = [CommitOperationAdd(name, source) for name, source in sources.items()]

        def commit() -> None:
            if (present := self._files(branch)) is None:  # from the first commit, so that it starts empty
                first = self.api.list_repo_commits(self.name)[-1].commit_id
                self.api.create_branch(self.name, branch=branch, revision=first, exist_ok=True)
            stale = {name for name in present or () if "/" not in name and any(fnmatch(name, p) for p in _STALE)}
            operations = [*additions, *map(CommitOperationDelete, sorted(stale - sources.keys()))]
            self.api.create_commit(self.name, operations, commit_message="Upload quantized model", revision=branch)

        self._retry(commit)

    def _files(self, branch: str) -> list[str] | None:
        try:
            return self.api.list_repo_files(self.name, revision=branch)
        except (RepositoryNotFoundError, RevisionNotFoundError):
            return None

    def _retry(self, call: Callable[[], T]) -> T:
        """Tries again after a rate limit, a fault of the server's, or a lost connection."""
        waits = iter(_WAITS)
        while True:
            try:
                return call()
            except (ValueError, FileNotFoundError, OfflineModeIsEnabled):
                raise
            except Exception as error:  # the HTTP library, and so each error's class, depends on the release
                response = getattr(error, "response", getattr(error.__cause__, "response", None))
                status, headers = (None, {}) if response is None else (response.status_code, response.headers)
                if status in (401, 403):
                    raise PermissionError(
                        f"The Hub refused your token for {self.name} ({status}). {_LOG_IN}"
                    ) from error
                if status and status < 500 and status not in (408, 429):
                    raise
                fault = {None: f"the connection failed: {error}", 429: "its rate limit"}.get(status, f"error {status}")
                wait, asked = next(waits, None), headers.get("Retry-After", "")
                if wait is None or (wait := int(asked) if asked.isdecimal() else wait) > _LONGEST_WAIT:
                    raise ConnectionError(f"Gave up on the Hub ({fault}). Run the same command later.") from error
                say(f"The Hub did not take the request ({fault}). Trying again in {wait} s.")
                time.sleep(wait)
