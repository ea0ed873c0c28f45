"""What both scripts make of the flags that choose the model, its weights and its device."""

import sys
from collections.abc import Collection, Mapping
from typing import Any

from paddle_infer.cli.paddlenlp.flags import ALWAYS_ON
from paddle_infer.engine.startup import import_paddle_quietly
from paddle_infer.errors import PaddleInferError, RequestError

MODEL_FLAGS = ("--model_name_or_path", "--mode", "--device", "--dtype", "--quant_type", "--lora_path")


def note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)


def refuse_overlaps(theirs: Collection[str], ours: Collection[str], overlaps: Mapping[str, str]) -> None:
    for their_flag, our_flag in overlaps.items():
        if their_flag in theirs and our_flag in ours:
            raise RequestError(f"{their_flag} and {our_flag} set the same thing. Give only one of them.")


def model_settings(theirs: Mapping[str, Any], ours: Collection[str]) -> dict[str, Any]:
    """The values of our `model`, `weights` and `adapter`, if their flags set them."""
    overlaps = {"--model_name_or_path": "--model", "--dtype": "--weights", "--quant_type": "--weights"}
    refuse_overlaps(theirs, ours, overlaps | {"--lora_path": "--adapter"})
    if "--model_name_or_path" not in theirs and "--model" not in ours:
        raise RequestError("There is no model. Give a folder or a Hugging Face name as --model_name_or_path.")
    weights = theirs.get("--quant_type", "").removeprefix("weight_only_") or theirs.get("--dtype")
    settings = {"model": theirs.get("--model_name_or_path"), "weights": weights, "adapter": theirs.get("--lora_path")}
    return {name: value for name, value in settings.items() if value is not None}


def note_what_has_no_effect(theirs: Mapping[str, Any]) -> None:
    for flag, why in ALWAYS_ON.items():
        if theirs.get(flag) is False:
            note(f"{flag} false has no effect: {why}.")
    if "--dtype" in theirs and "--quant_type" in theirs:
        note("--dtype has no effect beside --quant_type: what is not quantised is float32.")


def checked_device(theirs: Mapping[str, Any], backend: str) -> str:
    """As in PaddleNLP, the default is the GPU, but only where there is one."""
    device: str = theirs.get("--device", "auto")
    import_paddle_quietly()
    from paddle_infer.ops.selection import select_place

    try:
        select_place(backend, device)
    except PaddleInferError as error:
        raise (type(error)(f"--device {device}: {error}") if "--device" in theirs else error) from None
    return device
