"""The groups of flags that commands share."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from paddle_infer.engine.startup import import_paddle_quietly
from paddle_infer.errors import RequestError
from paddle_infer.generation.params import SamplingParams

if TYPE_CHECKING:
    from paddle_infer.engine.engine import Engine

DEFAULT_TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_CAPTION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@dataclass(frozen=True)
class ModelFlags:
    model: Annotated[str, Option(help="A Hugging Face name, a checkpoint folder or an exported folder.")] = (
        DEFAULT_TEXT_MODEL
    )
    weights: Annotated[str, Option(help="auto (as stored), float32, float16, bfloat16, int8 or int4.")] = "auto"
    backend: Annotated[str, Option(help="auto, cpu or cuda (native ops), or portable (stock Paddle ops).")] = "auto"
    threads: Annotated[int | None, Option(help="By default, one for each physical core.")] = None
    device: Annotated[str, Option(help="auto (a GPU if Paddle has one), cpu, gpu or gpu:N.")] = "auto"
    tensor_parallel: Annotated[
        int | None,
        Option(help="Split the model over this many processes, or GPUs. By default 1, or as it was exported."),
    ] = None

    def folder(self) -> Path:
        """The model's files, downloaded if need be."""
        import_paddle_quietly()
        from paddle_infer.models.source import find_model

        return find_model(self.model)

    def load(self, **others: Any) -> "Engine":
        import_paddle_quietly()
        from paddle_infer.engine.engine import Engine

        return Engine.from_pretrained(
            self.model,
            self.weights,
            self.backend,
            self.threads,
            device=self.device,
            tensor_parallel=self.tensor_parallel,
            **others,
        )


@dataclass(frozen=True)
class EngineFlags(ModelFlags):
    cache_bytes: Annotated[
        str | None,
        Option(
            help="The KV cache's budget, such as 512M or 2G. By default, a quarter of the memory, or half of "
            "what a GPU has free."
        ),
    ] = None
    step_tokens: Annotated[
        int | None,
        Option(help="The most tokens in one step; longer prompts are chunked. By default 512, or 4096 on cuda."),
    ] = None
    prefix_caching: Annotated[bool, Option(help="Reuse the cache of prefixes seen before.")] = True
    special_tokens_in_messages: Annotated[
        bool,
        Option(
            "--special-tokens-in-messages",
            help="Read text such as <|im_end|> in a chat message as that token. By default it stays text.",
        ),
    ] = field(default=False, kw_only=True)

    def load(self, **others: Any) -> "Engine":
        cache_bytes = None if self.cache_bytes is None else parse_bytes("--cache-bytes", self.cache_bytes)
        return super().load(
            cache_bytes=cache_bytes,
            step_tokens=self.step_tokens,
            prefix_caching=self.prefix_caching,
            special_tokens_in_messages=self.special_tokens_in_messages,
            **others,
        )


@dataclass(frozen=True)
class CaptionFlags(EngineFlags):
    model: Annotated[str, Option(help="A Hugging Face name, a checkpoint folder or an exported folder.")] = (
        DEFAULT_CAPTION_MODEL
    )
    max_tiles: Annotated[
        int | None, Option(help="SmolVLM: the most tiles for an image. 1 is fastest; more see finer detail.")
    ] = None

    def load(self, **others: Any) -> "Engine":
        return super().load(max_tiles=self.max_tiles, **others)


@dataclass(frozen=True)
class SamplingFlags:
    """The fields of SamplingParams. None leaves a field at its default."""

    max_new_tokens: Annotated[int, Option(help="The most tokens to generate.")] = SamplingParams.max_new_tokens
    min_new_tokens: Annotated[int | None, Option(help="Do not stop before this many tokens.")] = None
    sampler: Annotated[str | None, Option(help='Such as greedy, "temperature(0.7)" or "nucleus(0.9, t=0.8)".')] = None
    temperature: Annotated[float | None, Option(help="0, the default, is greedy.")] = None
    top_k: Annotated[int | None, Option(help="Sample among this many likeliest tokens.")] = None
    top_p: Annotated[float | None, Option(help="Sample among the likeliest tokens with this much probability.")] = None
    min_p: Annotated[float | None, Option(help="Drop tokens below this share of the best one's probability.")] = None
    repetition_penalty: Annotated[float | None, Option(help="Above 1 discourages tokens seen before.")] = None
    frequency_penalty: Annotated[float | None, Option(help="Taken off a logit for each time it was generated.")] = None
    presence_penalty: Annotated[float | None, Option(help="Taken off a logit once it has been generated.")] = None
    stop: Annotated[list[str] | None, Option(help="Stop at this text. May be repeated.")] = None
    stop_token_ids: Annotated[list[int] | None, Option(help="Stop at this token. May be repeated.")] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Treat EOS as an ordinary token.")] = False
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None
    logprobs: Annotated[bool, Option("--logprobs", help="Report each token's log-probability.")] = False
    top_logprobs: Annotated[int | None, Option(help="Report this many likeliest tokens at each step.")] = None
    n: Annotated[int | None, Option("--n", help="Continuations for each prompt.")] = None
    best_of: Annotated[int | None, Option(help="Draw this many, and keep the n likeliest.")] = None
    num_beams: Annotated[int | None, Option(help="Above 1, search with this many beams.")] = None
    length_penalty: Annotated[float | None, Option(help="Rank beams by score / length ** this.")] = None
    speculate: Annotated[bool, Option("--speculate", help="Faster where the answer copies from the prompt.")] = False

    def params(self) -> SamplingParams:
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return SamplingParams.from_sampler(**given) if "sampler" in given else SamplingParams(**given)


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer each flag of a group in place of the parameter that takes the whole group."""
    signature = inspect.signature(command)
    groups: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in signature.parameters.items()
        if is_dataclass(parameter.annotation)
    }
    flags = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def run(**values: Any) -> None:
        filled = {name: group(**{flag: values.pop(flag) for flag in flags[name]}) for name, group in groups.items()}
        command(**values, **filled)

    parameters = [parameter for name, parameter in signature.parameters.items() if name not in groups]
    parameters += [parameter for group in flags.values() for parameter in group.values()]
    run.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    )
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def parse_bytes(flag: str, text: str) -> int:
    size = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([KMGT]?)(?:I?B)?", text.strip().upper())
    if not size:
        raise RequestError(f"{flag} must be a size such as 512M or 2G, not {text!r}.")
    return int(float(size[1]) * 1024 ** " KMGT".index(size[2] or " "))
