"""Samplers named in a string, such as "nucleus(0.9, t=0.8)". The string is parsed, never evaluated."""

import re

from paddle_infer.errors import RequestError

# Each sampler's parameters, in the order of its positional arguments. The first is required.
_SAMPLERS = {
    "greedy": (),
    "temperature": ("temperature",),
    "nucleus": ("top_p", "temperature"),
    "top_p": ("top_p", "temperature"),
    "top_k": ("top_k", "temperature"),
    "min_p": ("min_p", "temperature"),
}
_SHORT_NAMES = {"t": ("temperature",), "p": ("top_p", "min_p"), "k": ("top_k",)}
_CALL = re.compile(r"(\w+)\s*(?:\((.*)\))?", re.DOTALL)
_ARGUMENT = re.compile(r"(?:(\w+)\s*=\s*)?([-+]?(?:\d{1,20}(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)", re.ASCII)


def parse_sampler(text: str) -> dict[str, float]:
    """The fields of SamplingParams that the sampler sets."""

    def refusal(cause: str) -> RequestError:
        examples = "greedy, temperature(0.7), nucleus(0.9, t=0.8), top_k(40, t=0.8) or min_p(0.05, t=0.8)"
        return RequestError(f"sampler {text!r} {cause}. Write it like {examples}.")

    call = _CALL.fullmatch(text.strip()) if isinstance(text, str) else None
    if not call or call[1] not in _SAMPLERS:
        raise refusal("is not known")
    parameters = _SAMPLERS[call[1]]
    values: dict[str, float] = {}
    for position, argument in enumerate(call[2].split(",") if (call[2] or "").strip() else []):
        parsed = _ARGUMENT.fullmatch(argument.strip())
        if not parsed:
            raise refusal(f"has the argument {argument.strip()!r}, which is not a number")
        names = _SHORT_NAMES.get(parsed[1], (parsed[1],)) if parsed[1] else parameters[position : position + 1]
        name = next((name for name in names if name in parameters and name not in values), None)
        if name is None:
            raise refusal(f"does not take the argument {argument.strip()!r}")
        values[name] = int(parsed[2]) if parsed[2].lstrip("+-").isdigit() else float(parsed[2])
    if parameters and parameters[0] not in values:
        raise refusal(f"needs a value for {parameters[0]}")
    return {"temperature": 1.0 if parameters else 0.0} | values
