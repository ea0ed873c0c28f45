"""Lists the public interface as plain facts about each of its parts. A later release may add facts, but drop none."""

import dataclasses
import importlib
import inspect
import re

import typer
from prometheus_client.parser import text_string_to_metric_families

import paddle_infer
from paddle_infer.cli.app import app
from paddle_infer.cli.paddlenlp import flags as paddlenlp_flags
from paddle_infer.serving import fields
from paddle_infer.serving.app import create_app
from paddle_infer.serving.settings import ServerSettings
from tests.support.command import ROOT
from tests.support.server import CHAT, COMPLETIONS, LocalServer, user

_DOCUMENTED_PATHS = (
    "paddle_infer.ops.load_native_ops",
    "paddle_infer.serving.app.create_app",
    "paddle_infer.serving.settings.ServerSettings",
    "paddle_infer.ray_serve.build_app",
)
# Fields that OpenAI's clients send, with values that ask for nothing.
_IDLE = {
    "function_call": "none",
    "functions": [],
    "logit_bias": {},
    "metadata": {},
    "modalities": ["text"],
    "parallel_tool_calls": True,
    "prompt_cache_key": "key",
    "reasoning_effort": "none",
    "response_format": {"type": "text"},
    "safety_identifier": "name",
    "service_tier": "auto",
    "store": False,
    "suffix": "",
    "tool_choice": "auto",
    "tools": [],
    "user": "name",
    "verbosity": "medium",
}


def list_interface(engine):
    """{part: [fact]}. The engine is for the server, and needs a chat template."""
    parts = {"paddle_infer": [f"exports {name}" for name in paddle_infer.__all__]}
    for path in (*(f"paddle_infer.{name}" for name in paddle_infer.__all__), *_DOCUMENTED_PATHS):
        module, _, name = path.rpartition(".")
        value = getattr(importlib.import_module(module), name)
        parts |= _class_parts(path, value) if inspect.isclass(value) else {path: function_facts(value)}
    parts |= _command_parts() | _server_parts(engine)
    parts["tools"] = sorted(f"has {script.name}" for script in ROOT.glob("tools/[!_]*.py"))
    parts["PaddleNLP's flags"] = [f"takes {flag}" for flag in paddlenlp_flags._PARSERS]
    sources = [*ROOT.glob("paddle_infer/**/*.py"), *ROOT.glob("custom_ops/**/*.py"), *ROOT.glob("custom_ops/**/*.cc")]
    variables = {name for source in sources for name in re.findall(r'"(PADDLE_INFER_\w+)"', source.read_text("utf-8"))}
    parts["environment"] = [f"reads {name}" for name in sorted(variables)]
    return parts


def breaks(released, current):
    """What would stop a program that was written against `released`: a fact that is gone, or a new requirement."""
    found = []
    for part, facts in released.items():
        if part not in current:
            found.append(f"{part} is gone")
            continue
        lost = [fact for fact in facts if fact not in current[part] and not fact.startswith("requires ")]
        demanded = [fact for fact in current[part] if fact not in facts and fact.startswith("requires ")]
        found += [f"{part} no longer {fact}" for fact in lost] + [f"{part} now {fact}" for fact in demanded]
    return found


def function_facts(function):
    facts = []
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, each in enumerate(parameters, 1):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            facts.append(f"takes any {each.kind.description} arguments")
            continue
        if each.kind != each.KEYWORD_ONLY:
            facts.append(f"takes {each.name} at position {position}")
        if each.kind != each.POSITIONAL_ONLY:
            facts.append(f"takes {each.name} by keyword")
        facts.append(_default_fact(each.name, each.default, required=each.default is each.empty))
    return facts


def _default_fact(name, default, required):
    return f"requires {name}" if required else f"defaults {name} to {default!r}"


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("paddle_infer.")


def _class_parts(path, cls):
    bases = [base for base in cls.__mro__[1:-1] if not _is_ours(base) or base.__name__ in paddle_infer.__all__]
    members = sorted({name for base in cls.__mro__ if _is_ours(base) for name in vars(base) if name[0] != "_"})
    attributes = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    facts = [f"derives from {base.__name__}" for base in bases]
    facts += [f"has {name}" for name in sorted({*members, *attributes, *inspect.get_annotations(cls)})]
    # An engine is made by its class methods: the constructor takes internal objects.
    if cls is not paddle_infer.Engine and not issubclass(cls, Exception):
        facts += function_facts(cls)
    methods = {f"{path}.{name}": getattr(cls, name) for name in members if inspect.isroutine(getattr(cls, name))}
    return {path: facts} | {name: function_facts(method) for name, method in methods.items()}


def _command_parts():
    commands = typer.main.get_command(app).commands
    return {f"paddle-infer {name}": _command_facts(command) for name, command in commands.items() if not command.hidden}


def _command_facts(command):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    facts = []
    for each in command.params:
        if each in arguments:
            name = f"argument {arguments.index(each) + 1}"
            facts.append(f"takes {name}")
        else:
            name = each.opts[0]
            value = "alone" if each.is_flag else "with a value"
            facts += [f"takes {flag} {value}" for flag in each.opts + each.secondary_opts]
        if each.multiple or each.nargs == -1:
            facts.append(f"takes several of {name}")
        facts.append(_default_fact(name, each.default, each.required))
    return facts


def _server_parts(engine):
    with LocalServer(engine) as server:
        metrics = text_string_to_metric_families(server.ask("/metrics")[1].decode())
        parts = {
            COMPLETIONS: _field_facts(fields.CompletionFields) + _accepted(server, COMPLETIONS, prompt="a"),
            CHAT: _field_facts(fields.ChatFields) + _accepted(server, CHAT, messages=user("a")),
        }
    routes = create_app(engine, ServerSettings("model")).routes
    ours = [each for each in metrics if each.name.startswith("paddle_infer") and not each.name.endswith("_created")]
    return parts | {
        "stream_options": _field_facts(fields.StreamOptions),
        "server": [f"answers {method} {route.path}" for route in routes for method in sorted(route.methods)],
        "/metrics": [f"has the {each.type} {each.name}" for each in ours],
    }


def _field_facts(model):
    defaults = [_default_fact(name, each.default, each.is_required()) for name, each in model.model_fields.items()]
    return [f"takes {name}" for name in model.model_fields] + defaults


def _accepted(server, path, **body):
    statuses = {name: server.ask(path, body | {"max_tokens": 1, name: value})[0] for name, value in _IDLE.items()}
    return [f"accepts {name} as {_IDLE[name]!r}" for name, status in statuses.items() if status == 200]
