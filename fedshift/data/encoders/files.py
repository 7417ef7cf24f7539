"""An encoder's files: a folder, or a copy of a hub's. Only settings and safetensors are taken."""

import hashlib
import json
from pathlib import Path
from typing import Any, Literal

from fedshift.data.encoders.cache import Cache, stamp
from fedshift.errors import InputError
from fedshift.settings import user_path
from fedshift.support.spelling import is_hidden

Takes = Literal["text", "images"]

# A module of sentence-transformers, such as 2_Dense, has its weights in a folder of its own.
FETCHED = ("*.json", "*.txt", "*.model", "model*.safetensors", "*[0-9]_*/model*.safetensors")
# What the libraries read. Notes and training logs beside these make no other encoder.
IDENTIFYING = (
    "config*.json", "modules.json", "*processor_config.json", "sentence_*_config.json",
    "*token*.json", "vocab*", "merges.txt", "*.model", "model*.safetensors*",
)  # fmt: skip
MODULE_FOLDERS = "[0-9]*_*/"  # of sentence-transformers, such as 1_Pooling
INSTALL = "Encoders need more packages: pip install 'fedshift[encoders]'."


def is_folder(name: str) -> bool:
    return user_path(name).is_dir()


def fetch(name: str, revision: str | None = None) -> Path:
    """The folder of `name`. A copy that is already here is used without asking the hub."""
    if is_folder(name):
        return _checked(user_path(name), name)
    try:
        from huggingface_hub import errors, get_cached_repo_tree, snapshot_download
    except ImportError:
        raise InputError(INSTALL) from None

    def copy(offline: bool) -> Path:
        wanted: dict[str, Any] = {"allow_patterns": list(FETCHED), "local_files_only": offline}
        unwanted = ["onnx/*", "openvino/*"]
        return Path(snapshot_download(name, revision=revision, ignore_patterns=unwanted, **wanted))

    try:
        try:
            # Without a listing, the copy may be another program's, and lack the model's pooling.
            get_cached_repo_tree(name, revision=revision)
            folder = copy(offline=True)
        except (errors.CachedRepoTreeNotFoundError, errors.LocalEntryNotFoundError):
            folder = copy(offline=False)
    except (errors.HFValidationError, errors.RepositoryNotFoundError):
        raise InputError(
            f"There is no folder called {name}, and no model of that name that the Hugging Face "
            "hub lets you have. Names there are like timm/resnet18.a1_in1k."
        ) from None
    except Exception as error:  # of whichever HTTP library the hub's client uses
        pinned = f" --revision {revision}" if revision else ""
        raise InputError(
            f"The encoder {name} is not on this machine and cannot be fetched: run `hf download "
            f"{name}{pinned}` where the Hugging Face hub answers, and copy ~/.cache/huggingface "
            "here."
        ) from error
    return _checked(folder, name)


def content_digest(folder: Path) -> str:
    """The same for every copy of an encoder, wherever it lies."""
    paths = sorted(
        {
            path
            for within in ("", MODULE_FOLDERS)
            for pattern in IDENTIFYING
            for path in folder.glob(within + pattern)
            if not is_hidden(path.name)
        }
    )
    cache, stamps = Cache("weights"), [stamp(path) for path in paths]
    known, whole = cache.get(stamps), hashlib.sha256()
    for path, key in zip(paths, stamps, strict=True):
        if key not in known:
            with path.open("rb") as file:
                known[key] = hashlib.file_digest(file, "sha256").digest()
            cache.put({key: known[key]})
        whole.update(path.relative_to(folder).as_posix().encode() + known[key])
    return whole.hexdigest()[:32]


def settings_in(path: Path) -> Any:
    """A JSON file's content; nothing if there is no such file."""
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError:
        raise InputError(f"{path} is damaged. Copy or download the encoder again.") from None


def is_timms(folder: Path) -> bool:
    return "pretrained_cfg" in settings_in(folder / "config.json")


def _checked(folder: Path, name: str) -> Path:
    pickled = [
        path
        for path in folder.glob(f"{MODULE_FOLDERS}*.bin")
        if not path.with_name("model.safetensors").exists()
    ]
    # timm knows no shards, and would fall back on a pickle beside them.
    sharded = (folder / "model.safetensors.index.json").is_file() and not is_timms(folder)
    if pickled or not (sharded or (folder / "model.safetensors").is_file()):
        raise InputError(
            f"The encoder {name} lacks a model.safetensors. Other formats can run code, so save "
            "it again as safetensors."
        )
    modules = settings_in(folder / "modules.json")
    if not all(str(module.get("type")).startswith("sentence_transformers.") for module in modules):
        raise InputError(f"The encoder {name} needs code of its own, which fedshift does not run.")
    return folder
