"""A repository on the Hub. Each result is uploaded as one commit, so that a branch holds all of it or none."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import validate_repo_id

from ..integration.instructions import for_repository
from ..reports import card
from ..reports.record import NAME, Record
from .companions import TOKENIZER, select_names
from .hub_errors import LOG_IN, T, call_hub
from .reuse import OVERRIDING_FILES, Place

MAIN = "main"
# Left beside a new result, these would be loaded in its place or with it.
_MODEL_FILES = (
    *("*.safetensors", "*.bin", "*.index.json", "*.onnx", "*.onnx?data"),
    *("*quant*_config.json", "genai_config.json", "generation_config.json", *OVERRIDING_FILES),
)

# Returns the record of the wanted result if a branch holds it, returns None if the branch may be written, or raises.
FindReusable = Callable[[Place], Record | None]


class Repository:
    def __init__(self, name: str, private: bool) -> None:
        """Checks the token, and changes nothing."""
        validate_repo_id(name)
        if get_token() is None:
            raise PermissionError(f"--push-to-hub needs a token. Run {LOG_IN}")
        self.api = HfApi()
        self.name = name
        self.private = private
        user = self._call(self.api.whoami)
        if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise PermissionError(f"Your Hub token can only read. Run {LOG_IN}")
        if "/" not in name:
            self.name = f"{user['name']}/{name}"

    def url(self, branch: str) -> str:
        return f"{self.api.endpoint}/{self.name}" + ("" if branch == MAIN else f"/tree/{branch}")

    def create(self) -> None:
        """Makes the repository if it is new, and checks that the token may write to it."""
        self._call(lambda: self.api.create_repo(self.name, private=self.private or None, exist_ok=True))
        # Asking how a file would be uploaded takes the right to write, and uploads nothing.
        self._call(lambda: self.api.preupload_lfs_files(self.name, [CommitOperationAdd(NAME, b"{}")]))
        if self.private and not self._call(lambda: self.api.model_info(self.name)).private:
            raise ValueError(f"{self.name} exists and is public. Make it private on the Hub, or leave out --private.")

    def find_result(self, branch: str, find_reusable: FindReusable) -> Record | None:
        """Shows `find_reusable` what a branch holds, and returns its answer."""

        def look(downloads: str) -> Record | None:
            head = self._find_head(branch)
            return find_reusable(self._open_commit(branch, head, downloads)) if head else None

        with TemporaryDirectory() as downloads:
            return self._call(lambda: look(downloads))

    def upload(self, folder: Path, branch: str, record: Record, find_reusable: FindReusable) -> None:
        """Commits the files of a result, and none that have been put in its folder since."""
        additions = [CommitOperationAdd(name, folder / name) for name in (*record.files, NAME)]
        text = for_repository(folder / card.NAME, record.loader, self.name, None if branch == MAIN else branch)
        additions.append(CommitOperationAdd(card.NAME, text.encode()))

        def commit(downloads: str) -> None:
            head = self._find_head(branch) or self._create_empty_branch(branch)
            place = self._open_commit(branch, head, downloads)
            # Another run may have written the branch by now, or the answer to our own last try may have been lost.
            if find_reusable(place):
                return
            deletions = [CommitOperationDelete(name) for name in _find_obsolete(place, record)]
            self.api.create_commit(
                self.name,
                [*additions, *deletions],
                commit_message="Upload quantized model",
                revision=branch,
                parent_commit=head,
            )

        with TemporaryDirectory() as downloads:
            self._call(lambda: commit(downloads))

    def _call(self, request: Callable[[], T]) -> T:
        return call_hub(request, self.name)

    def _find_head(self, branch: str) -> str | None:
        """Returns the latest commit of a branch, or None if there is no such branch."""
        try:
            return self.api.model_info(self.name, revision=branch).sha
        except (RepositoryNotFoundError, RevisionNotFoundError):
            return None

    def _create_empty_branch(self, branch: str) -> str:
        """Starts a branch from the repository's first commit, which holds no model, and returns that commit."""
        first = self.api.list_repo_commits(self.name)[-1].commit_id
        self.api.create_branch(self.name, branch=branch, revision=first, exist_ok=True)
        return first

    def _open_commit(self, branch: str, commit: str, downloads: str) -> Place:
        """Lists a commit's files. Small ones are downloaded into the folder `downloads` if they are needed."""

        def fetch(name: str) -> Path:
            return Path(self.api.hf_hub_download(self.name, name, revision=commit, local_dir=Path(downloads, commit)))

        entries = self.api.list_repo_tree(self.name, revision=commit, recursive=True)
        files = [entry for entry in entries if isinstance(entry, RepoFile) and entry.path != ".gitattributes"]
        sizes = {file.path: file.size for file in files}
        return Place(self.url(branch), sizes, fetch, {file.path: file.lfs.sha256 for file in files if file.lfs})


def _find_obsolete(place: Place, record: Record) -> list[str]:
    """Returns the files of an earlier model that must go when a result is uploaded over it."""
    obsolete = set(select_names(place.sizes, _MODEL_FILES))
    if select_names(record.files, TOKENIZER):
        obsolete.update(select_names(place.sizes, TOKENIZER))
    with suppress(ValueError):  # a damaged record is replaced too
        if earlier := place.read_record():
            obsolete.update(place.sizes.keys() & earlier.files)
    return sorted(obsolete - {*record.files, NAME, card.NAME})
