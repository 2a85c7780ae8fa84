"""Downloads a model from the Hugging Face Hub into its cache. Only JSON, jinja and safetensors files are fetched."""

import contextlib
import glob
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from moe.checkpointing.huggingface.files import (
    CONFIG_FILE,
    INDEX_FILE,
    WEIGHTS_FILE,
    list_tokenizer_files,
    list_weight_files,
    select_weights_entry,
)
from moe.errors import InputError
from moe.tokenization.huggingface_files import ESSENTIAL_FILES, FILE_PATTERNS

_NAME_PATTERN = r"\w(?:[\w.-]{0,94}\w)?"
_HUB_ID_PATTERN = re.compile(rf"(?!.*(?:--|\.\.)){_NAME_PATTERN}/{_NAME_PATTERN}(?:@\w[\w./-]*)?", re.ASCII)
_LISTING_TIMEOUT_SECONDS = 10
_MAX_ETAG_TIMEOUT_SECONDS = 2_000_000  # proxy users set a timeout of years; httpcore2 2.19 overflows above 24 days
_MAX_REASON_LENGTH = 160
_RETRYABLE_STATUS_CODES = (408, 429, 500, 502, 503, 504)
_MAX_RETRIES = 4
_MAX_RETRY_DELAY_SECONDS = 300  # the length of the Hub's rate limit window

_logger = logging.getLogger(__name__)


class _HttpRequest(Protocol):
    """A request of the HTTP client in `huggingface_hub`, which is httpx or httpx2 depending on its version."""

    extensions: dict[str, dict[str, float | None]]


class _HttpResponse(Protocol):
    """A response of the same client."""

    url: object
    status_code: int
    headers: Mapping[str, str]


def is_hub_id(source: str | os.PathLike[str]) -> bool:
    """Returns whether `source` is a string `owner/name` or `owner/name@revision` whose `owner` is not a local path.

    A mistyped local path is private, so it must not be sent to the Hub.
    """
    if not isinstance(source, str) or not _HUB_ID_PATTERN.fullmatch(source):
        return False
    return not os.path.lexists(source.partition("/")[0])


def parse_hub_id(hub_id: str) -> tuple[str, str | None]:
    """Splits `hub_id` at "@" into the repository id and the revision, which is None for the default branch."""
    repo_id, _, revision = hub_id.partition("@")
    return repo_id, revision or None


@contextlib.contextmanager
def _translate_hub_errors(hub_id: str, problem: str, advice: str) -> Iterator[None]:
    """Converts every `huggingface_hub` error to one `InputError`, and suppresses the library's warning at each retry.

    The message names `hub_id` if it is gated or missing, and otherwise gives `problem`, the cause and `advice`.
    """
    from huggingface_hub import errors

    logger = logging.getLogger("huggingface_hub")
    original_level = logger.level
    if not logger.isEnabledFor(logging.INFO):
        logger.setLevel(logging.ERROR)
    try:
        yield
    except errors.GatedRepoError:
        raise InputError(f"{hub_id} is gated; accept its terms on the Hugging Face Hub and run hf auth login") from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise InputError(
            f"{hub_id} does not exist as a local directory or as a model on the Hugging Face Hub; "
            "if it is a private model, run hf auth login"
        ) from None
    except Exception as error:  # errors come from the file system, from Xet, and from whichever HTTP client is in use
        reason = str(error).strip().partition("\n")[0][:_MAX_REASON_LENGTH] or type(error).__name__
        raise InputError(f"{problem} ({reason}); {advice}") from error
    finally:
        logger.setLevel(original_level)


@contextlib.contextmanager
def _add_event_hook[Event](event_name: str, hook: Callable[[Event], None]) -> Iterator[None]:
    """Calls `hook` with each "request" or "response", as `event_name` specifies, of the Hub's HTTP client."""
    from huggingface_hub import get_session

    hooks = get_session().event_hooks[event_name]
    hooks.append(hook)
    try:
        yield
    finally:
        hooks.remove(hook)


def _set_default_timeout(request: _HttpRequest) -> None:
    """Sets a timeout on `request` if it has none, as when `snapshot_download` lists files."""
    from huggingface_hub import constants

    timeouts = request.extensions["timeout"]
    request.extensions["timeout"] = {
        phase: seconds or constants.HF_HUB_ETAG_TIMEOUT for phase, seconds in timeouts.items()
    }


def _get_retry_delay(response: _HttpResponse, retry_index: int) -> int:
    """Returns the seconds to wait: from the `Retry-After` or `RateLimit` header, or else by exponential backoff."""
    match = re.fullmatch(r"(\d+)", response.headers.get("Retry-After", ""))
    match = match or re.search(r"\br=0; *t=(\d+)", response.headers.get("RateLimit", ""))
    return min(int(match[1]), _MAX_RETRY_DELAY_SECONDS) if match else 2**retry_index


def _call_with_retries[Result](call_hub: Callable[[], Result]) -> Result:
    """Returns `call_hub()`, and repeats it if it fails after a rate limit or a server error of the Hub's API.

    The library retries only file transfers. It may also replace the API's error with another, so responses are read.
    """
    retryable_responses: list[_HttpResponse] = []

    def record_response(response: _HttpResponse) -> None:
        if response.status_code in _RETRYABLE_STATUS_CODES and "/api/models/" in str(response.url):
            retryable_responses.append(response)

    for retry_index in range(_MAX_RETRIES):
        try:
            with _add_event_hook("response", record_response):
                return call_hub()
        except Exception:
            if not retryable_responses:
                raise
        response = retryable_responses[-1]
        retryable_responses.clear()
        delay_seconds = _get_retry_delay(response, retry_index)
        _logger.warning("The Hugging Face Hub returned HTTP %d; retrying in %d s", response.status_code, delay_seconds)
        time.sleep(delay_seconds)
    return call_hub()


def _list_repository_files(hub_id: str, revision: str | None) -> list[str]:
    """Returns the file names in `revision` of `hub_id`. This first request has a short timeout, to fail fast."""
    from huggingface_hub import HfApi

    repo_id, _ = parse_hub_id(hub_id)
    problem = f"{hub_id} is not a local directory and is not fully cached, and the Hugging Face Hub request failed"
    with _translate_hub_errors(hub_id, problem, "check the name and the network"):
        model_info = _call_with_retries(
            lambda: HfApi().model_info(repo_id, revision=revision, timeout=_LISTING_TIMEOUT_SECONDS)
        )
        return [file.rfilename for file in model_info.siblings or ()]


def _download_files(
    hub_id: str, file_names: Sequence[str], revision: str | None, *, show_progress: bool = False
) -> Path:
    """Downloads the uncached files among `file_names`, and returns the snapshot directory, named after its commit."""
    from huggingface_hub import constants, snapshot_download
    from huggingface_hub.utils import tqdm

    class ProgressBar(tqdm):
        """A progress bar shown only if `show_progress` and stderr is a terminal. The default also prints to files."""

        def __init__(self, *args: object, **kwargs: object) -> None:
            kwargs["disable"] = None if show_progress else True
            super().__init__(*args, **kwargs)

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_ETAG_TIMEOUT_SECONDS)
    repo_id, _ = parse_hub_id(hub_id)
    description = file_names[0] if len(file_names) == 1 else f"{len(file_names)} files"
    problem = f"the download of {description} from {hub_id} failed"

    def download_snapshot() -> Path:
        with _add_event_hook("request", _set_default_timeout):
            snapshot = snapshot_download(
                repo_id,
                revision=revision,
                allow_patterns=[glob.escape(name) for name in file_names],
                max_workers=1,  # huggingface_hub 2 then downloads on the calling thread, so Ctrl-C interrupts it
                tqdm_class=ProgressBar,
            )
        # The library skips a file that the repository lacks, and may return a partial snapshot if it is offline.
        for name in file_names:
            if not Path(snapshot, name).exists():
                raise FileNotFoundError(f"the Hub is unreachable or has no {name}")
        return Path(snapshot)

    with _translate_hub_errors(hub_id, problem, "run the same command to retry"):
        return _call_with_retries(download_snapshot)


def _has_all_weights(snapshot: Path) -> bool:
    """Returns whether every weight file is in `snapshot`. The cache links a file only after its download completes."""
    if not (snapshot / WEIGHTS_FILE).exists() and not (snapshot / INDEX_FILE).exists():
        return False
    return all(path.exists() for path in list_weight_files(snapshot))


def _find_cached_snapshot(hub_id: str) -> Path | None:
    """Returns the cached snapshot of `hub_id` if it has config.json and all the weights."""
    from huggingface_hub import try_to_load_from_cache

    repo_id, revision = parse_hub_id(hub_id)
    config_path = try_to_load_from_cache(repo_id, CONFIG_FILE, revision=revision)
    if not isinstance(config_path, str):
        return None
    snapshot = Path(config_path).parent
    return snapshot if _has_all_weights(snapshot) else None


def _get_cached_listing(hub_id: str, snapshot: Path) -> list[str] | None:
    """Returns the file names in the commit of `snapshot` if the cache has them, as it does after `_download_files`."""
    from huggingface_hub import errors, get_cached_repo_tree

    repo_id, _ = parse_hub_id(hub_id)
    try:
        return [file.path for file in get_cached_repo_tree(repo_id, revision=snapshot.name)]
    except errors.CachedRepoTreeNotFoundError:
        return None


def _list_unverified_files(hub_id: str, snapshot: Path) -> list[str]:
    """Returns the tokenizer files for which the cache has neither a copy nor a record that the commit lacks them."""
    from huggingface_hub import try_to_load_from_cache

    repo_id, _ = parse_hub_id(hub_id)
    names = list_tokenizer_files(snapshot, [name for name in FILE_PATTERNS if "*" not in name])
    return [name for name in names if try_to_load_from_cache(repo_id, name, revision=snapshot.name) is None]


def _complete_snapshot(hub_id: str, snapshot: Path) -> None:
    """Downloads the config and tokenizer files that `snapshot` lacks, such as after an interrupted download.

    If the Hub is unreachable, this raises `InputError` for an essential file that the commit is known to have. Other
    files are only reported, because most models lack some of them or repeat their contents in `tokenizer.json`.
    """
    cached_listing = _get_cached_listing(hub_id, snapshot)
    if cached_listing is None:
        missing_files = _list_unverified_files(hub_id, snapshot)
    else:
        required_files = list_tokenizer_files(snapshot, cached_listing)
        missing_files = [name for name in required_files if not (snapshot / name).exists()]
    if not missing_files:
        return
    try:
        if cached_listing is None:
            repository_files = _list_repository_files(hub_id, revision=snapshot.name)
            _download_files(hub_id, list_tokenizer_files(snapshot, repository_files), revision=snapshot.name)
        else:
            _download_files(hub_id, missing_files, revision=snapshot.name)
    except InputError:
        if cached_listing is not None and set(missing_files) & set(ESSENTIAL_FILES):
            raise
        _logger.warning(
            "The Hugging Face Hub is unreachable, so %s is loaded without these uncached files, if it has them: %s",
            hub_id,
            ", ".join(missing_files),
        )


def download_metadata(hub_id: str, check_config: Callable[[Path], object]) -> Path:
    """Returns the snapshot directory of one commit, with the config, the tokenizer and the shard index.

    A snapshot with cached weights is completed from its own commit, and needs no request if it is known to be complete.
    Otherwise `check_config` is called with the directory as soon as config.json is in it, so that it can reject the
    model before any other download.
    """
    cached_snapshot = _find_cached_snapshot(hub_id)
    if cached_snapshot:
        _complete_snapshot(hub_id, cached_snapshot)
        return cached_snapshot
    _, revision = parse_hub_id(hub_id)
    repository_files = _list_repository_files(hub_id, revision)
    if CONFIG_FILE not in repository_files:
        raise InputError(f"{hub_id} has no {CONFIG_FILE}, so it is not a model in transformers' format")
    snapshot = _download_files(hub_id, [CONFIG_FILE], revision)
    check_config(snapshot)
    metadata_files = list_tokenizer_files(snapshot, repository_files)
    if select_weights_entry(repository_files, hub_id) == INDEX_FILE:
        metadata_files.append(INDEX_FILE)
    return _download_files(hub_id, metadata_files, revision=snapshot.name)


def download_weights(hub_id: str, snapshot: Path) -> None:
    """Downloads the missing weight files into `snapshot`, which `download_metadata` returned, from the same commit."""
    if _has_all_weights(snapshot):
        return
    file_names = [WEIGHTS_FILE]
    if (snapshot / INDEX_FILE).exists():
        file_names = [path.name for path in list_weight_files(snapshot)]
    _download_files(hub_id, file_names, revision=snapshot.name, show_progress=True)
