"""Refuses a web address that was given as a model, and says which name it stands for."""

import re
from urllib.parse import unquote

from paddle_infer.checkpoint.gguf.files import has_gguf_suffix
from paddle_infer.errors import CheckpointError

_HUB_URL = re.compile(r"(?:(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co|hf-mirror\.com)/|hf://)([^?#]*)", re.I)
# The repository, and then perhaps one of its pages, with a revision and a file.
_PAGE = re.compile(
    r"(?P<name>[^/]+(?:/[^/]+)??)"
    r"(?:/(?:tree|blob|resolve|raw|commits?)/(?P<revision>refs/[^/]+/[^/]+|[^/]+)(?:/(?P<file>.+))?|/discussions.*)?"
)
_NOT_MODELS = ("blog", "collections", "datasets", "docs", "models", "papers", "spaces")


def refuse_url(source: str) -> None:
    if url := _HUB_URL.match(source.strip()):
        raise CheckpointError(f"{source} is a web address, not a model's name. {_remedy(url[1].strip('/'))}")
    if re.match(r"\s*\w[\w+.-]+://", source):
        raise CheckpointError(
            f"{source} is a URL, and none is fetched. Download the model and give its folder, or give a Hugging Face "
            "name such as owner/model."
        )


def _remedy(path: str) -> str:
    if not (page := _PAGE.fullmatch(path)) or path.partition("/")[0] in _NOT_MODELS:
        return "Give the name at the top of the model's page, such as owner/model."
    name, revision, file = (unquote(page[part] or "") for part in ("name", "revision", "file"))
    name = name.removesuffix(".git") + (f"/{file}" if has_gguf_suffix(file) else "")
    return f"Give {name}" + ("." if revision in ("", "main") else f", with the revision {revision}.")
