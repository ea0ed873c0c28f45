"""What both scripts make of the flags that choose the model, its weights and its device."""

import re
import sys
from collections.abc import Collection, Mapping
from typing import Any

from paddle_infer.cli.paddlenlp.flags import ALWAYS_ON
from paddle_infer.cli.startup import import_paddle_quietly
from paddle_infer.errors import BackendError, RequestError

MODEL_FLAGS = ("--model_name_or_path", "--mode", "--device", "--dtype", "--quant_type")


def note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)


def refuse_overlaps(theirs: Collection[str], ours: Collection[str], overlaps: Mapping[str, str]) -> None:
    for their_flag, our_flag in overlaps.items():
        if their_flag in theirs and our_flag in ours:
            raise RequestError(f"{their_flag} and {our_flag} set the same thing. Give only one of them.")


def model_settings(theirs: Mapping[str, Any], ours: Collection[str]) -> dict[str, Any]:
    """The values of our `model` and `weights`, if their flags set them."""
    overlaps = {"--model_name_or_path": "--model", "--dtype": "--weights", "--quant_type": "--weights"}
    refuse_overlaps(theirs, ours, overlaps)
    if "--model_name_or_path" not in theirs and "--model" not in ours:
        raise RequestError("There is no model. Give a folder or a Hugging Face name as --model_name_or_path.")
    weights = theirs.get("--quant_type", "").removeprefix("weight_only_") or theirs.get("--dtype")
    settings = {"model": theirs.get("--model_name_or_path"), "weights": weights}
    return {name: value for name, value in settings.items() if value is not None}


def note_what_has_no_effect(theirs: Mapping[str, Any]) -> None:
    for flag, why in ALWAYS_ON.items():
        if theirs.get(flag) is False:
            note(f"{flag} false has no effect: {why}.")
    if "--dtype" in theirs and "--quant_type" in theirs:
        note("--dtype has no effect beside --quant_type: what is not quantised is float32.")


def backend_on(device: str | None, backend: str) -> str:
    """Makes the device Paddle's current one. As in PaddleNLP, the default is the GPU, but only where there is one."""
    chosen = re.fullmatch(r"cpu|gpu(?::([0-9]{1,4}))?", device or "cpu")
    if not chosen:
        raise RequestError(f"--device {device} is not supported. Give cpu, gpu or gpu:N.")
    import_paddle_quietly()
    import paddle

    gpus = paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0
    device = device or ("gpu" if gpus and backend != "cpu" else "cpu")
    if device == "cpu":
        paddle.set_device("cpu")
        return backend
    if int(chosen[1] or 0) >= gpus:
        if paddle.is_compiled_with_cuda():
            raise BackendError(f"--device {device}: Paddle sees {gpus} GPUs. Check CUDA_VISIBLE_DEVICES, or give cpu.")
        raise BackendError(
            f"--device {device}: this Paddle is built without GPU support. Give --device cpu, or install "
            "paddlepaddle-gpu and then paddle-infer again."
        )
    if backend == "cpu":
        raise RequestError(f"--device {device} cannot run the backend cpu. Give --device cpu, or use portable.")
    paddle.set_device(device)
    return "portable" if backend == "auto" else backend
