"""Takes the names of training wrappers out of a state dict's keys."""

import re
from collections.abc import Collection

from paddle_infer.checkpoint.folder import MERGE_ADAPTER
from paddle_infer.errors import TensorError, some_of

# Each may wrap the whole model or any module in it.
_WRAPPERS = {
    "module",  # DataParallel, DistributedDataParallel and DeepSpeed
    "_orig_mod",  # torch.compile
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "_forward_module",  # Lightning
    "_original_module",
    "_module",  # Opacus
    "_layers",  # Paddle's fleet
    "base_layer",  # PEFT
}
_PEFT = re.compile(r"^(model\.)?(base_model\.model\.)+")
# A trainer that keeps the model as its attribute `model` doubles that name, or puts it before these.
_UNDER_A_TRAINER = re.compile(r"model\.(model|transformer|lm_head|query_tokens|llama|opt)\b")
_ADAPTER_KEY = re.compile(r"\.lora_(embedding_)?[AB]\b")


def without_wrappers(key: str) -> str:
    return _PEFT.sub("", ".".join(part for part in key.split(".") if part not in _WRAPPERS))


def unwrapped_keys(keys: Collection[str]) -> list[str]:
    """In the same order."""
    if adapter := list(filter(_ADAPTER_KEY.search, keys)):
        raise TensorError(
            f"The checkpoint has unexpected tensors {some_of(adapter, 2)}. They are a LoRA adapter without its "
            f"config. {MERGE_ADAPTER}. Or save the adapter by itself, and give its folder as the adapter."
        )
    names = list(map(without_wrappers, keys))
    if all(name.startswith("model.") for name in names) and any(map(_UNDER_A_TRAINER.match, names)):
        return [name.removeprefix("model.") for name in names]
    return names
