"""Takes a live PaddleNLP tokenizer or processor, by way of the files that it saves."""

import json
from pathlib import Path
from typing import Any

from paddle_infer.checkpoint.paddlenlp import is_paddlenlp_object
from paddle_infer.errors import CheckpointError, RequestError
from paddle_infer.files import read_json

_TOKENIZERS = ("GPTTokenizer", "LlamaTokenizer", "Llama3Tokenizer")
_SWITCHES = ("add_bos_token", "add_eos_token", "add_prefix_space")


def save_preprocessing(source: Any, folder: Path) -> None:
    # Part by part, as a processor that saves itself writes its name into its parts.
    parts = [source.tokenizer, source.image_processor] if is_paddlenlp_object(source, "Blip2Processor") else [source]
    for part in parts:
        is_tokenizer = any(is_paddlenlp_object(part, name) for name in _TOKENIZERS)
        if not is_tokenizer and not is_paddlenlp_object(part, "BlipImageProcessor"):
            raise RequestError(
                f"The tokenizer must be PaddleNLP's {', '.join(_TOKENIZERS)}, Blip2Processor or BlipImageProcessor, "
                f"not {type(part).__name__}. Leave it out to give prompts as token ids."
            )
        try:
            part.save_pretrained(str(folder))
            if is_tokenizer:
                _record_state(part, folder / "tokenizer_config.json")
        except OSError as error:
            raise CheckpointError(
                f"The {type(part).__name__} cannot save its files ({error}). Keep the files that it was made from."
            ) from None


def _record_state(tokenizer: Any, path: Path) -> None:
    """A tokenizer saves what its constructor was given, but not what was set since."""
    switches = {name: getattr(tokenizer, name) for name in _SWITCHES if hasattr(tokenizer, name)}
    kind = next(name for name in _TOKENIZERS if is_paddlenlp_object(tokenizer, name))
    path.write_text(json.dumps(read_json(path) | switches | {"tokenizer_class": kind}))
