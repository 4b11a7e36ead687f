"""Uploads a saved model so that the repository does not go on loading the weights that it held before."""

import math
from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import RevisionNotFoundError
from transformers.utils import PushToHubMixin

from .atomic_save import find_superseded


def upload_modified_files(
    folder: str,
    repo_id: str,
    files_timestamps: Mapping[str, float],
    commit_message: str | None = None,
    token: bool | str | None = None,
    create_pr: bool = False,
    revision: str | None = None,
    commit_description: str | None = None,
) -> CommitInfo:
    """Does what transformers' method of this name does, and removes superseded weights in the same commit.

    transformers only adds files, so shards pushed over a `model.safetensors` would never be read.
    """
    message = commit_message or "Upload quantized model"
    files = (path for path in Path(folder).iterdir() if path.is_file())
    modified = {path.name: path for path in files if path.stat().st_mtime > files_timestamps.get(path.name, -math.inf)}
    api = HfApi(token=token)
    try:
        present, is_new_branch = api.list_repo_files(repo_id, revision=revision), False
    except RevisionNotFoundError:  # it will start from the main branch
        present, is_new_branch = api.list_repo_files(repo_id), True
    obsolete = find_superseded(modified, present)
    if not obsolete:
        return PushToHubMixin()._upload_modified_files(
            folder,
            repo_id,
            files_timestamps,
            commit_message=message,
            token=token,
            create_pr=create_pr,
            revision=revision,
            commit_description=commit_description,
        )
    if revision and is_new_branch:
        api.create_branch(repo_id, branch=revision, exist_ok=True)
    additions = [CommitOperationAdd(name, path) for name, path in modified.items()]
    return api.create_commit(
        repo_id,
        [*additions, *map(CommitOperationDelete, obsolete)],
        commit_message=message,
        commit_description=commit_description,
        create_pr=create_pr,
        revision=revision,
    )
