"""How a body's fields are read, and those that generate: OpenAI's defaults and ranges, as SamplingParams."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, ValidationError, field_validator

from paddle_infer.generation.params import SamplingParams, applicable_defaults
from paddle_infer.serving.constraints import CONSTRAINT_FIELDS, Constraint, read_constraint
from paddle_infer.serving.errors import ApiError
from paddle_infer.serving.extra_fields import EMPTY, check_extra_field
from paddle_infer.serving.settings import ServerSettings

_SAME_IN_SAMPLING_PARAMS = (
    "frequency_penalty",
    "ignore_eos",
    "min_p",
    "num_beams",
    "presence_penalty",
    "repetition_penalty",
    "seed",
    "skip_special_tokens",
    "speculate",
    "stop",
    "stop_token_ids",
)
_ABSENT_IF_EMPTY = ("chat_template_kwargs", "logit_bias", "mm_processor_kwargs", "tools")

Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=20)]
# Stop strings are searched for after each token, in the step that all requests share.
StopString = Annotated[str, Field(min_length=1, max_length=128)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]  # JSON's keys are strings.
Bias = Annotated[float, Field(ge=-100, le=100)]
B = TypeVar("B", bound="BodyFields")
F = TypeVar("F", bound="Fields")


def _plain(value: object) -> object:
    """A field's value without what JSON writers add: null members, and the point in a whole number."""
    if isinstance(value, dict):
        return {name: member for name, member in value.items() if member is not None}
    return int(value) if isinstance(value, float) and value.is_integer() else value


class StreamOptions(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class PixelLimits(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    min_pixels: Annotated[int | None, BeforeValidator(_plain)] = None
    max_pixels: Annotated[int | None, BeforeValidator(_plain)] = None


class BodyFields(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    job: ClassVar[str]  # What the model must be able to do.
    adds_special_tokens: ClassVar[bool] = True

    model: str

    @classmethod
    def read(cls: type[B], body: dict[str, Any], settings: ServerSettings, models: tuple[str, ...]) -> B:
        given = {
            name: value if name == "chat_template_kwargs" else _plain(value)  # A template can tell null from absent.
            for name, value in body.items()
            if value is not None
        }
        for name, value in given.items():
            if name not in cls.model_fields and (name, value) != ("add_special_tokens", cls.adds_special_tokens):
                check_extra_field(name, value, cls.model_fields)
        try:
            fields: B = cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            param = ".".join(map(str, first["loc"]))
            raise ApiError(f"{param}: {first['msg']}.", param) from None
        check_model(fields.model, models)
        return fields


class Fields(BodyFields):
    job: ClassVar[str] = "generate"
    default_tokens: ClassVar[int | None] = None  # None is as many as fit.
    adds_special_tokens: ClassVar[bool] = False  # A chat template writes its own.

    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    n: Annotated[int, Field(ge=1)] = 1
    best_of: Annotated[int, Field(ge=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[list[StopString], Field(max_length=16, fail_fast=True)] = []
    logit_bias: Annotated[dict[TokenId, Bias], Field(max_length=1024)] = {}
    stream: bool = False
    stream_options: StreamOptions | None = None
    # Beyond OpenAI's.
    min_tokens: Annotated[int, Field(ge=0)] = 0
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    repetition_penalty: float = 1.0
    stop_token_ids: Annotated[list[int], Field(max_length=64, fail_fast=True)] = []
    ignore_eos: bool = False
    num_beams: Annotated[int, Field(ge=1)] = 1
    length_penalty: float = 0.0
    speculate: bool = False
    return_token_ids: bool = False
    skip_special_tokens: bool = True

    _constraint: Constraint | None = PrivateAttr(None)

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: object) -> object:
        listed = [stop] if isinstance(stop, str) else stop
        return [each for each in listed if each != ""] if isinstance(listed, list) else listed

    @classmethod
    def read(cls: type[F], body: dict[str, Any], settings: ServerSettings, models: tuple[str, ...]) -> F:
        others = {
            name: value
            for name, value in body.items()
            if not (name in CONSTRAINT_FIELDS or (name in _ABSENT_IF_EMPTY and value in EMPTY))
        }
        fields = super().read(others, settings, models)
        fields._constraint = read_constraint(body)
        fields.check_together(settings)
        return fields

    def check_together(self, settings: ServerSettings) -> None:
        for name in ("n", "best_of", "num_beams"):
            if (getattr(self, name) or 1) > settings.max_n:
                raise ApiError(f"{name} is over this server's limit of {settings.max_n} (--max-n). Lower it.", name)
        if (self.best_of or self.n) < self.n:
            raise ApiError("best_of must be at least n.", "best_of")
        if self.stream and (self.num_beams > 1 or (self.best_of or 1) > self.n):
            name = "num_beams" if self.num_beams > 1 else "best_of"
            raise ApiError(f"With {name} the winner is known only at the end, so it cannot be streamed.", name)

    def take_defaults(self, defaults: Mapping[str, Any]) -> None:
        """A checkpoint's sampling settings replace OpenAI's defaults, but not what the request gives."""
        for name, value in applicable_defaults(defaults, self.num_beams).items():
            if name not in self.model_fields_set:
                setattr(self, name, value)

    @property
    def top_count(self) -> int | None:
        """How many top tokens each token's log-probability comes with. None if none is wanted."""
        raise NotImplementedError

    @property
    def constraint(self) -> Constraint | None:
        return self._constraint

    @property
    def may_need_grammar(self) -> bool:
        return self.constraint is not None

    @property
    def repeats_one_answer(self) -> bool:
        """Greedy choices are all the same, so one is computed."""
        return self.num_beams == 1 and (self.temperature == 0 or self.top_p == 0)

    def params(self, max_tokens: int) -> SamplingParams:
        if self.min_tokens > max_tokens:
            raise ApiError(f"min_tokens must not exceed the {max_tokens} tokens that may be generated.", "min_tokens")
        default_temperature = 0.0 if self.num_beams > 1 else 1.0
        temperature = default_temperature if self.temperature is None else self.temperature
        constraint = {self.constraint.parameter: self.constraint.value} if self.constraint else {}
        return SamplingParams(
            max_new_tokens=max_tokens,
            min_new_tokens=self.min_tokens,
            temperature=temperature if self.top_p else 0.0,
            top_p=self.top_p or 1.0,
            top_k=max(self.top_k, 0),
            n=1 if self.repeats_one_answer else self.n,
            best_of=None if self.repeats_one_answer or self.best_of == self.n else self.best_of,
            # Clients of vLLM and Transformers send their default of 1 even without beams.
            length_penalty=0.0 if self.num_beams == self.length_penalty == 1 else self.length_penalty,
            logprobs=self.top_count is not None,
            top_logprobs=self.top_count or 0,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()} or None,
            **{name: getattr(self, name) for name in _SAME_IN_SAMPLING_PARAMS},
            **constraint,
        )


class CompletionFields(Fields):
    default_tokens: ClassVar[int | None] = 16
    adds_special_tokens: ClassVar[bool] = True

    prompt: Any
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: TopCount | None = None
    echo: bool = False

    @field_validator("logprobs", mode="before")
    @classmethod
    def _flag_as_count(cls, logprobs: object) -> object:
        return None if logprobs is False else 1 if logprobs is True else logprobs

    @property
    def top_count(self) -> int | None:
        return self.logprobs

    def prompts(self, settings: ServerSettings) -> list[str | list[int]]:
        given = self.prompt
        is_one = not isinstance(given, list) or not given or isinstance(given[0], int)
        prompts = [given] if is_one else given
        if len(prompts) > settings.max_prompts:
            raise ApiError(
                f"There are {len(prompts)} prompts, but this server's limit is {settings.max_prompts} "
                "(--max-prompts). Split them over several requests.",
                "prompt",
            )
        if not all(isinstance(prompt, str | list) for prompt in prompts):
            raise ApiError("prompt must be a string, a list of token ids, or a list of either.", "prompt")
        return prompts


class ChatFields(Fields):
    messages: Any
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Annotated[list[Any], Field(max_length=128)] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    mm_processor_kwargs: PixelLimits = PixelLimits()

    def check_together(self, settings: ServerSettings) -> None:
        super().check_together(settings)
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if self.max_completion_tokens is not None:
            if self.max_tokens not in (None, self.max_completion_tokens):
                raise ApiError("max_tokens and max_completion_tokens differ. Give only one.", "max_tokens")
            self.max_tokens = self.max_completion_tokens

    @property
    def top_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def may_need_grammar(self) -> bool:
        return super().may_need_grammar or bool(self.tools)


def check_model(name: str, models: tuple[str, ...]) -> None:
    if name not in models:
        raise ApiError(
            f"This server has no model {name!r}. Ask for {models[0]!r}.",
            "model",
            status=404,
            code="model_not_found",
        )
