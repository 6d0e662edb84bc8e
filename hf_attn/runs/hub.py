"""`--push_to_hub`: the result's own files, and nothing else."""

import json
import os
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, OfflineModeIsEnabled

from hf_attn.errors import as_input_error
from hf_attn.runs import card
from hf_attn.runs.adapters import ADAPTER_CONFIG
from hf_attn.runs.config import RunConfig
from hf_attn.runs.folder import MERGED
from hf_attn.runs.result import Result

REFUSALS = (HfHubHTTPError, OfflineModeIsEnabled, ValueError)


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
        api.create_commit(
            repo_id=repository,
            operations=[CommitOperationAdd(name, content) for name, content in uploads.items()],
            commit_message="Upload the result of hf-attn train",
            revision=config.hub_revision,
        )


def _has_own_card(api: HfApi, repository: str, revision: str | None) -> bool:
    try:
        file = api.hf_hub_download(repository, card.NAME, revision=revision)
    except EntryNotFoundError:
        return False
    return not card.is_unedited(Path(file).read_bytes())
