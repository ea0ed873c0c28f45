"""The groups of flags that commands share. The engine's and the sampler's are derived from their dataclasses."""

from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Annotated, Any, NamedTuple

from typer import Option

from paddle_infer.cli.flag_groups import FlagGroup, field_flag, flag, flag_name
from paddle_infer.cli.grammar_flags import PARSED_FLAGS
from paddle_infer.cli.notes import note_unused_sampling
from paddle_infer.engine.factory import EngineFactory
from paddle_infer.errors import RequestError
from paddle_infer.generation.params import SamplingParams, constraint_names, merged_params
from paddle_infer.jobs.inputs.source import PromptFile
from paddle_infer.jobs.workers import Workers
from paddle_infer.options import EngineOptions
from paddle_infer.validation import check_size

DEFAULT_TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_CAPTION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

RayAddress = Annotated[
    str | None, Option(metavar="HOST:PORT", help="Use this Ray cluster, or `auto`, rather than start one here.")
]


def _option_flags(scopes: Collection[str]) -> FlagGroup[EngineOptions]:
    options = [each for each in fields(EngineOptions) if each.metadata["scope"] in scopes]
    sizes = {each.name for each in options if each.metadata["is_size"]}

    def build(**values: Any) -> EngineOptions:
        for name in sizes & values.keys():
            values[name] = check_size(flag_name(name), values[name])
        return EngineOptions(**values)

    return FlagGroup({each.name: field_flag(each, each.default) for each in options}, build)


def _engine_flags(default_model: str, scopes: Collection[str]) -> FlagGroup[EngineFactory]:
    options = _option_flags(scopes)
    model = flag(
        "model",
        str,
        default_model,
        "A Hugging Face name, a GGUF file, or the folder of a checkpoint, a LoRA adapter or an export.",
    )

    def build(model: str = default_model, **values: Any) -> EngineFactory:
        return EngineFactory(model, options.build(**values))

    return FlagGroup({"model": model, **options.flags}, build)


def _sampling_flags() -> FlagGroup[SamplingParams]:
    flags = {}
    for each in fields(SamplingParams):
        # A default of None tells whether a flag was given, and so whether it clashes with --sampler.
        keeps_default = each.type is bool or each.name == "max_new_tokens"
        if each.name in PARSED_FLAGS:
            flags[each.name] = PARSED_FLAGS[each.name].parameter
        else:
            flags[each.name] = field_flag(each, each.default if keeps_default else None)
    sampler = flag(
        "sampler", str, None, 'Sets the sampling flags at once: greedy, "temperature(0.7)" or "nucleus(0.9, t=0.8)".'
    )

    return FlagGroup({"sampler": sampler, **flags}, lambda **values: _sampling_params(values, {}))


def _sampling_params(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> SamplingParams:
    values = {**given, **{name: each.parse(given[name]) for name, each in PARSED_FLAGS.items() if given.get(name)}}
    params = merged_params(values.pop("sampler", None), values, defaults)
    if constraint_names(params):
        from paddle_infer.generation.grammars.compiler import check_grammar  # Too slow an import for --help.

        check_grammar(params)
    return params


class Generation(NamedTuple):
    factory: EngineFactory
    params: SamplingParams


def _generation_flags(engine: FlagGroup[EngineFactory]) -> FlagGroup[Generation]:
    """One group, as --generation-config decides which sampling flags agree, and what a resumed run must match."""

    def build(**values: Any) -> Generation:
        factory, given, defaults = engine.build(**engine.pick(values)), SAMPLING_FLAGS.pick(values), {}
        if factory.options.generation_config:
            source = factory.source()
            from paddle_infer.engine.generation_config import read_generation_config, sampling_defaults

            defaults = sampling_defaults(read_generation_config(source))
        params = _sampling_params(given, defaults)
        note_unused_sampling(params, given)
        return Generation(factory.with_options(generation_config=False), params)  # The params have it all now.

    return FlagGroup({**engine.flags, **SAMPLING_FLAGS.flags}, build)


def _prompt_file(
    input_file: Annotated[
        str | None, Option("--input", metavar="FILE", help="Text, JSON Lines, JSON, CSV or TSV. - is stdin.")
    ] = None,
    input_format: Annotated[
        str | None, Option(help="text, jsonl, json, csv or tsv. By default, the file's name tells.")
    ] = None,
    prompt_column: Annotated[str | None, Option(help="The column or field to read, if not `prompt`.")] = None,
    input_encoding: Annotated[
        str | None, Option(help="The file's encoding if it is not Unicode, such as cp1252.")
    ] = None,
    input_quoting: Annotated[
        str | None, Option(help="In a table: csv if quotes enclose cells, or none if they are text.")
    ] = None,
) -> PromptFile | None:
    if input_file is not None:
        return PromptFile(input_file, input_format, prompt_column, input_encoding, input_quoting)
    _refuse_any(
        "describes a file of prompts. Give one with --input, or `--input -` for stdin.",
        input_format=input_format,
        prompt_column=prompt_column,
        input_encoding=input_encoding,
        input_quoting=input_quoting,
    )
    return None


def _workers(
    workers: Annotated[int | None, Option(help="Run this many engines on Ray.")] = None,
    ray_address: RayAddress = None,
    batch_rows: Annotated[
        int | None, Option(help="With --workers: the rows sent at once. By default, 128 prompts or 16 images.")
    ] = None,
) -> Workers | None:
    if workers is not None:
        return Workers(workers, ray_address, batch_rows)
    _refuse_any("is for a job on Ray. Give --workers too.", ray_address=ray_address, batch_rows=batch_rows)
    return None


def _refuse_any(reason: str, **values: object) -> None:
    for name, value in values.items():
        if value is not None:
            raise RequestError(f"{flag_name(name)} {reason}")


MODEL_OPTION_FLAGS = _option_flags({"model"})
MODEL_FLAGS = _engine_flags(DEFAULT_TEXT_MODEL, {"model"})
TEXT_ENGINE_FLAGS = _engine_flags(DEFAULT_TEXT_MODEL, {"model", "engine"})
EMBEDDER_FLAGS = _engine_flags(DEFAULT_EMBEDDER, {"model", "engine"})
RERANKER_FLAGS = _engine_flags(DEFAULT_RERANKER, {"model", "engine"})
SERVED_ENGINE_FLAGS = _engine_flags(DEFAULT_TEXT_MODEL, {"model", "engine", "images"})
SAMPLING_FLAGS = _sampling_flags()
TEXT_GENERATION_FLAGS = _generation_flags(TEXT_ENGINE_FLAGS)
CAPTION_GENERATION_FLAGS = _generation_flags(_engine_flags(DEFAULT_CAPTION_MODEL, {"model", "engine", "images"}))
INPUT_FLAGS = FlagGroup.of(_prompt_file)
WORKER_FLAGS = FlagGroup.of(_workers)
