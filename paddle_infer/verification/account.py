"""Accounts for a checkpoint's tensors by watching which of them a real load reads."""

import re
from collections import defaultdict
from collections.abc import Callable

from paddle_infer.checkpoint.stored import Window
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.errors import some_of
from paddle_infer.quantization import Values
from paddle_infer.verification.findings import Finding

CHECK = "tensors"

_HEAD = r"(.*\.)?lm_head\..*"
# The loader refuses any tensor that it neither reads nor knows to be spare; this only says why those are spare.
_REASONS = {
    _HEAD: "tied copy of the embedding",
    r".*\.inv_freq": "rotary buffer, computed from the config",
    r".*\.attn\.(masked_)?bias": "causal mask, which is never built",
    r".*\.position_ids": "position buffer, computed at each step",
    r".*decoder\.version": "version number",
    r".*vision_model\.(head|post_layernorm)\..*": "part of the image tower that the features do not pass",
    r".*\.packing_position_embedding\.weight": "second table of positions, in place of which the first is interpolated",
    r"(model\.)?(vision_tower|multi_modal_projector)\..*": "for images, which this family does not take",
    r"(.*\.)?pooler\..*": "BERT's pooler, which the vectors do not pass",
    r"cls\..*": "head for pre-training",
    r".*(en|de)coder\.embed_tokens\.weight": "copy of the shared embedding",
    r".*\.bias": "bias of zeros, which the model does not have",
    r".*": "known to hold no weights of this model",
}


class TensorAccount:
    def __init__(self, tensors: Tensors) -> None:
        """Call this before the load."""
        self._shapes = {entry.stored_key: entry.shape for entry in tensors.entries.values()}
        self._read: set[str] = set()
        self.watch(tensors)

    def watch(self, tensors: Tensors) -> None:
        """Also notes what is read from these, which are the same checkpoint's."""

        def noting(read: Callable[[str, Window | None], Values]) -> Callable[..., Values]:
            def read_and_note(key: str, window: Window | None = None) -> Values:
                self._read.add(tensors.entries[key].stored_key)
                return read(key, window)

            return read_and_note

        for name in ("read", "read_as_stored"):
            setattr(tensors, name, noting(getattr(tensors, name)))

    def finding(self, tied: bool) -> Finding:
        skipped = defaultdict(list)
        for key in self._shapes:
            if key not in self._read or (tied and self._is_second_vocabulary(key)):
                skipped[next(why for pattern, why in _REASONS.items() if re.fullmatch(pattern, key))].append(key)
        total, unused = len(self._shapes), sum(map(len, skipped.values()))
        summary = f"{total} stored: {total - unused} used, {unused} skipped; none missing, unexpected or misshapen"
        return Finding(CHECK, "ok", summary, [f"{len(keys)} x {why}: {some_of(keys)}" for why, keys in skipped.items()])

    def _is_second_vocabulary(self, key: str) -> bool:
        """The loader reads a tied head that is stored beside its embedding, but only to see that they are equal."""
        shape = sorted(self._shapes[key])
        others = (sorted(self._shapes[other]) for other in self._read if not re.fullmatch(_HEAD, other))
        return bool(re.fullmatch(_HEAD, key)) and len(shape) == 2 and shape in others
