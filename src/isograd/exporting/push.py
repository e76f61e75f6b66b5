"""Upload an export to the Hub, where it is private unless the user has asked otherwise."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import RepositoryNotFoundError

from isograd.core.errors import InputError, require
from isograd.runtime.redaction import redact

# Left beside the new files, these would be loaded in their place. The repository's history keeps them.
_EARLIER_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json", "adapter_config.json", "adapter_model.*"]


def check_destination(repository: str, public: bool) -> None:
    """Check that the user is logged in, and that a repository which exists is as visible as they have asked."""
    with _hub_errors(repository):
        HfApi().whoami()
        with suppress(RepositoryNotFoundError):
            is_private = HfApi().repo_info(repository).private
            require(is_private or public, f"{repository} is public. To publish the model there, add --public")
            require(not (is_private and public), f"{repository} is private. Remove --public, or change that on the Hub")


def push(export: Path, repository: str, public: bool) -> str:
    """Upload a folder or a single file, and return the repository's address."""
    check_destination(repository, public)
    api, message = HfApi(), "Upload a model trained with isograd"
    with _hub_errors(repository):
        address = api.create_repo(repository, private=not public, exist_ok=True)
        if export.is_file():
            api.upload_file(
                repo_id=repository, path_or_fileobj=export, path_in_repo=export.name, commit_message=message
            )
        else:
            api.upload_folder(
                repo_id=repository, folder_path=export, commit_message=message, delete_patterns=_EARLIER_WEIGHTS
            )
    return str(address)


@contextmanager
def _hub_errors(repository: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the Hub's client raises many kinds of error
        cause = redact(" ".join(str(error).split())[:400]).rstrip(".")
        raise InputError(
            f"cannot push to {repository}: {cause}. It needs a token that can write: hf auth login"
        ) from None
