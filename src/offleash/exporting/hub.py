"""Pushing an export to the Hugging Face Hub, by default into a private repository."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.errors import HTTPError  # type: ignore[attr-defined]

from offleash.errors import OffleashError


def prepare_repository(name: str, public: bool) -> str:
    """Create the repository if need be and return its full name, so that a refusal comes before the export."""
    with _explaining(name, "Check --push-to-hub, and log in with `hf auth login`."):
        repository = HfApi().create_repo(name, private=not public, exist_ok=True).repo_id
        if not public and not HfApi().model_info(repository).private:
            raise OffleashError(
                f"{repository} exists, and anyone can read it. Add --public, or give another name."
            )
    return str(repository)


def push(repository: str, files: Mapping[str, Path], out: Path) -> str:
    """Upload the files, by their names in the repository, in one commit. Return the repository's address."""
    with _explaining(repository, f"The export is whole, so `hf upload {repository} {out}` can try again."):
        operations = [CommitOperationAdd(name, file) for name, file in files.items()]
        return str(
            HfApi().create_commit(repository, operations, commit_message="Upload with Offleash").repo_url
        )


@contextmanager
def _explaining(name: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (HTTPError, OSError, ValueError) as error:
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise OffleashError(f"Cannot push to {name}: {reason}. {remedy}") from None
