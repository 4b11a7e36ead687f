"""Tells someone who is sent a model how to get this package."""

import json
import re
from functools import cache
from importlib import metadata

PACKAGE = "hf_quant_plugin"
# A public web address: a host with a name of several parts, and no port, credentials, query or markup.
_ADDRESS = re.compile(
    r"https://(?:[a-z0-9-]+\.)+(?!(?:local|localhost|internal|lan)\b)[a-z]{2,}(?:/[\w.~/-]*)?", re.ASCII
)
_SOURCE_LABELS = ("repository", "source", "source code")


@cache
def how_to_install() -> str:
    """Returns a sentence. It names no index, since the package's metadata cannot say that one has it."""
    try:
        distribution = metadata.distribution(PACKAGE)
    except metadata.PackageNotFoundError:  # imported from a clone
        return describe_install([], None)
    return describe_install(
        distribution.metadata.get_all("Project-URL") or [], distribution.read_text("direct_url.json")
    )


def describe_install(project_urls: list[str], direct_url: str | None) -> str:
    """Takes the `Project-URL` lines of a distribution's metadata, and its `direct_url.json`."""
    addresses = {label.strip().lower(): url.strip() for label, _, url in (each.partition(",") for each in project_urls)}
    installed_from = json.loads(direct_url or "{}")
    repositories = [addresses.get(label, "") for label in _SOURCE_LABELS]
    if installed_from.get("vcs_info", {}).get("vcs") == "git":
        repositories.append(installed_from.get("url", ""))
    if repository := next(filter(_ADDRESS.fullmatch, repositories), None):
        return f"Install it with `pip install git+{repository}`."
    if page := next(filter(_ADDRESS.fullmatch, addresses.values()), None):
        return f"{page} says how to install it."
    return (
        "Ask whoever made this model for the package's wheel or source folder, and `pip install` that file or folder."
    )
