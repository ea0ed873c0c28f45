"""The flags follow EngineOptions and SamplingParams."""

import json
import subprocess
import sys
from unittest import mock

import pytest

from paddle_infer import Engine, RequestError
from paddle_infer.options import EngineOptions
from tests.support.command import assert_refused, run_command

# Declares an option and a parameter before the commands are imported, and prints where their values arrive.
WITH_NEW_FIELDS = """
import json, pickle, sys
from collections.abc import Sequence
from dataclasses import dataclass
from unittest import mock

from paddle_infer import options
from paddle_infer.generation import params

@dataclass(frozen=True)
class LaterOptions(options.EngineOptions):
    adapter_scale: float = options._option(1.0, "Scales the adapter.")

@dataclass(frozen=True, kw_only=True)
class LaterParams(params.SamplingParams):
    choices: Sequence[str] | None = params._param(None, "Answer with one of these.")

options.EngineOptions, params.SamplingParams = LaterOptions, LaterParams

from paddle_infer import ray_serve
from paddle_infer.cli.app import app
from paddle_infer.engine.factory import EngineFactory
from paddle_infer.jobs.job import Job
from paddle_infer.jobs.outputs.run_settings import answer_settings

def caught(owner, method, *arguments):
    with mock.patch.object(owner, method, autospec=True, side_effect=SystemExit) as spy:
        try:
            app([*arguments, "--adapter-scale", "0.5"])
        except SystemExit:
            return pickle.loads(pickle.dumps(spy.call_args.args[0]))  # As for a worker.

app(["caption", "--help"], standalone_mode=False)
job = caught(Job, "run", "generate", "Hi", "--choices", "yes", "--choices", "no")
arrived = {
    "generate": answer_settings(job.factory.options) | job.task.settings(),
    "chat": answer_settings(caught(EngineFactory, "load", "chat").options),
}
with mock.patch.dict(sys.modules, {"paddle_infer.cluster.replicas": (replicas := mock.Mock())}):
    with mock.patch.object(ray_serve, "check_ray"):
        # A hub model would also get the revision that is cached here.
        ray_serve.build_app({"model": "/models/local", "adapter-scale": "0.5"})
arrived["build_app"] = answer_settings(replicas.application.call_args.args[0].args[0].options)
print(json.dumps(arrived | {"imports Paddle": "paddle" in sys.modules}))
"""


def test_a_new_field_arrives_as_a_flag_and_among_the_settings_of_a_resume():
    ran = subprocess.run([sys.executable, "-c", WITH_NEW_FIELDS], capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stderr
    assert "Scales the adapter." in ran.stdout and "Answer with one of these." in ran.stdout
    scale = {"adapter_scale": 0.5}
    assert json.loads(ran.stdout.splitlines()[-1]) == {
        "generate": scale | {"chat": None, "system": None, "template": None, "choices": ["yes", "no"]},
        "chat": scale,
        "build_app": scale,
        "imports Paddle": False,
    }


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            ["generate", "Hi", "--cache-bytes", "1.5K", "--no-prefix-caching"],
            {"cache_bytes": 1536, "prefix_caching": False},
        ),
        (["chat", "--special-tokens-in-messages"], {"special_tokens_in_messages": True}),
        (["caption", __file__, "--max-tiles", 2, "--step-tokens", 9], {"max_tiles": 2, "step_tokens": 9}),
        (["info", "--weights", "int8", "--tensor-parallel", 2], {"weights": "int8", "tensor_parallel": 2}),
    ],
)
def test_flags_reach_the_engine(arguments, expected):
    with mock.patch.object(Engine, "from_pretrained", side_effect=RequestError("Far enough.")) as load:
        assert_refused(run_command(*arguments, "--model", "some/model"), "Far enough.")
    load.assert_called_once_with("some/model", **vars(EngineOptions(**expected)))


@pytest.mark.parametrize("arguments", [["generate", "Hi", "--max-tiles", 1], ["verify", "--step-tokens", 8]])
def test_a_command_refuses_an_option_that_it_would_not_use(arguments):
    outcome = run_command(*arguments)
    assert outcome.code == 2 and "No such option" in outcome.err
