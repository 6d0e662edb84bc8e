"""`--push_to_hub`: the result's own files, and nothing else."""

import json
import os
import re
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, OfflineModeIsEnabled

from hf_attn.errors import as_input_error
from hf_attn.runs import card
from hf_attn.runs.adapters import ADAPTER_CONFIG
from hf_attn.runs.config import RunConfig
from hf_attn.runs.folder import ADAPTER, EITHER, MERGED, MODEL, OLDER_TOKENIZER
from hf_attn.runs.result import Result

# The Hub's errors derive from that of its HTTP library, as those of a connection do.
REFUSALS: tuple[Any, ...] = (*HfHubHTTPError.__bases__, ValueError)
SUPERSEDED = re.compile("|".join([ADAPTER, MODEL, EITHER, OLDER_TOKENIZER, r"pytorch_model.*"]))


def create_repository(config: RunConfig) -> str:
    """Before training, so that a wrong name or token shows then. Returns its full name."""
    name = config.hub_model_id or Path(config.output_dir).absolute().name
    with as_input_error(f"cannot push to {name}", *REFUSALS):
        api = HfApi(token=config.hub_token)
        return api.create_repo(name, private=config.hub_private_repo, exist_ok=True).repo_id


def push(config: RunConfig, repository: str) -> None:
    """In one commit. A card that someone has written or edited on the Hub stays."""
    api, folder = HfApi(token=config.hub_token), Path(config.output_dir)
    uploads: dict[str, Path | bytes] = {
        name: folder / name
        for name in Result.read(folder).files
        if config.merge or not name.startswith(f"{MERGED}/")
    }
    if ADAPTER_CONFIG in uploads:
        settings = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        if os.path.isabs(base := settings["base_model_name_or_path"]):
            settings["base_model_name_or_path"] = Path(base).name
        uploads[ADAPTER_CONFIG] = json.dumps(settings, indent=2).encode()
    with as_input_error(f"the result is in {folder}, but pushing it failed", *REFUSALS):
        if _has_own_card(api, repository, config.hub_revision):
            uploads.pop(card.NAME, None)
        operations: list[Any] = [CommitOperationAdd(*upload) for upload in uploads.items()]
        earlier = _earlier_result(api, repository, config)
        operations += [CommitOperationDelete(name) for name in earlier if name not in uploads]
        api.create_commit(
            repo_id=repository,
            operations=operations,
            commit_message="Upload the result of hf-attn train",
            revision=config.hub_revision,
        )


def _earlier_result(api: HfApi, repository: str, config: RunConfig) -> list[str]:
    """The repository's files that could be loaded in place of the new ones."""
    try:
        names = api.list_repo_files(repository, revision=config.hub_revision)
    except OfflineModeIsEnabled:  # The commit will say so.
        return []
    inner = f"{MERGED}/" if config.merge else ""
    return [name for name in names if SUPERSEDED.fullmatch(name.removeprefix(inner))]


def _has_own_card(api: HfApi, repository: str, revision: str | None) -> bool:
    try:
        file = api.hf_hub_download(repository, card.NAME, revision=revision)
    except EntryNotFoundError:
        return False
    return not card.is_unedited(Path(file).read_bytes())
