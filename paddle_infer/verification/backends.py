"""Compares the native ops with the portable ones."""

from paddle_infer.errors import some_of
from paddle_infer.runtime.dynamic import DynamicRunner
from paddle_infer.verification.findings import Finding
from paddle_infer.verification.probe import Observation
from paddle_infer.verification.tolerance import layer_limit, model_limit
from paddle_infer.verification.trace import Trace, replay

CHECK = "backends"


def compare_backends(native: DynamicRunner, observed: Observation, portable: Trace) -> Finding:
    card, parts = native.card, list(replay(native, portable))
    depths = {
        observed.kind: sum(name.startswith(("layer", "encoder layer")) for name, _ in parts),
        "image features": sum(name.startswith("vision") for name, _ in parts),
    }
    limit = layer_limit(card, native.backend)
    details, agree = [], True
    for name, found in observed.differences(portable.observation).items():
        overall = model_limit(limit, depths[name])
        details.append(f"{name} differ by {found:.2g} (limit {overall:.2g})")
        agree = agree and found <= overall

    pair = f"{card.backend} and portable, with {card.weights} weights"
    if faulty := [(name, found) for name, found in parts if found > limit]:
        first, found = faulty[0]
        details.append(f"on the same input, {first} differs by {found:.2g} (limit {limit:.2g})")
        if others := list(dict.fromkeys(name for name, _ in faulty if name != first)):
            details.append(f"also over the limit: {some_of(others)}")
        return Finding(CHECK, "FAILED", f"{pair}, first differ in {first}", details)
    worst, found = max(parts, key=lambda part: part[1])
    details.append(f"on the same input, {worst} differs most, by {found:.2g} (limit {limit:.2g})")
    if not agree:
        return Finding(CHECK, "FAILED", f"{pair}, differ as a whole, though each layer agrees when run alone", details)
    return Finding(CHECK, "ok", f"{pair}, agree", details)
