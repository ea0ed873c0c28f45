"""A step has one upload and one small download, and nothing else in it waits for the device."""

import sys
from collections import Counter

import numpy as np
import paddle
import pytest

from paddle_infer import Engine, Prompt, SamplingParams
from paddle_infer.ops import gpu, paddle_internals, transfers
from tests.support.oracle import TINY_LLAMA, random_prompts
from tests.support.vision import build, random_image

# Calls into Paddle that only queue work, or touch no data. Any other might wait, and is counted.
QUEUED = {
    "_run_custom_op",
    "as_strided",
    "view_dtype",
    "full_like",
    "cumsum",
    "split_with_num",
    "element_size",
    "copy_",
    "empty",
    "contiguous",
}
ONE_DOWNLOAD = {"wait_for_stream": 1, "numpy": 1}


class Step:
    def __init__(self):
        self.uploads, self.downloads, self.calls = [], [], Counter()

    def notice(self, frame, event, function):
        if event != "c_call" or function.__name__ in QUEUED:
            return
        owner = function.__self__
        if any(str(module).split(".")[0] == "paddle" for module in (function.__module__, type(owner).__module__)):
            self.calls[function.__name__] += 1
            if function.__name__ == "numpy":
                self.downloads.append(owner.size)


@pytest.fixture
def watch(monkeypatch):
    """Records each of an engine's steps, and the sizes of its copies in words."""

    def watch(engine):
        steps, run, initialize, copy = [], engine._core.stepper.step, paddle_internals._initialize, paddle.Tensor.copy_

        def uploading(tensor, array, *others):
            if sys.getprofile():
                steps[-1].uploads.append(array.size)
            initialize(tensor, array, *others)

        def copying(target, source, blocking):
            assert not (blocking and sys.getprofile()), "A blocking copy would ignore the current stream."
            copy(target, source, blocking)

        def waiting(place):
            if sys.getprofile():
                steps[-1].calls["wait_for_stream"] += 1

        def recording():
            steps.append(Step())
            sys.setprofile(steps[-1].notice)
            try:
                run()
            finally:
                sys.setprofile(None)
            if not steps[-1].uploads and not steps[-1].calls:
                steps.pop()  # Nothing was scheduled, as while a request's image is being encoded.

        monkeypatch.setattr(paddle_internals, "_initialize", uploading)
        monkeypatch.setattr(paddle.Tensor, "copy_", copying)
        monkeypatch.setattr(gpu, "wait_for_stream", waiting)
        monkeypatch.setattr(engine._core.stepper, "step", recording)
        return steps

    return watch


def load(folder, **options):
    return Engine.from_pretrained(folder, "float32", "cuda", cache_bytes=1 << 20, **options)


def test_whatever_the_requests_read(tiny_folder, watch):
    engine = load(tiny_folder)
    steps = watch(engine)
    options = [{"temperature": 1.0, "top_p": 0.9, "seed": 0, "top_logprobs": 2, "repetition_penalty": 1.2}]
    options += [{"num_beams": 2, "frequency_penalty": 1.0}, {"speculate": True}]
    params = [SamplingParams(max_new_tokens=3, min_new_tokens=3, **each) for each in options]
    engine.generate([[4, 4]] * len(params), params)
    engine.score([[1]], [[2, 3]])
    assert len(steps) == engine.info.steps == 4
    for step in steps:
        assert (len(step.uploads), step.calls) == (1, ONE_DOWNLOAD)
        assert step.downloads[0] < TINY_LLAMA["vocab_size"] / 4


def test_the_middle_of_a_prompt_is_not_waited_for(tiny_folder, watch):
    engine = load(tiny_folder, step_tokens=3)
    steps = watch(engine)
    engine.generate(random_prompts([7]), SamplingParams(max_new_tokens=1))
    assert [(len(step.uploads), step.calls) for step in steps] == [(1, {}), (1, {}), (1, ONE_DOWNLOAD)]
    assert steps[-1].downloads == [1]


def test_images_for_cross_attention_go_up_once(tmp_path, watch):
    build("idefics", tmp_path, vision_config={"image_size": 8, "num_hidden_layers": 1})
    engine = load(tmp_path)
    steps = watch(engine)
    engine.generate([Prompt("<image>", images=[random_image(0)])], SamplingParams(max_new_tokens=2, ignore_eos=True))
    assert [(len(step.uploads), step.calls) for step in steps] == [(1, ONE_DOWNLOAD)] * 2
    assert steps[1].uploads[0] < engine._runner._packed_images[1].size < steps[0].uploads[0]


@pytest.mark.parametrize("wait", [bool, float, np.asarray, np.from_dlpack, paddle.Tensor.item, paddle.unique])
def test_other_waits_would_be_noticed(wait):
    step, tensor = Step(), paddle.ones([])
    sys.setprofile(step.notice)
    try:
        wait(tensor)
    finally:
        sys.setprofile(None)
    assert step.calls


def test_an_upload_is_aligned_views_of_one_copy(gpu_place):
    shapes = [(1,), (3, 5), (2, 1), (4,), (1, 7)]
    arrays = [
        np.random.default_rng(index).normal(0, 99, shape).astype(np.float32 if index % 2 else np.int32)
        for index, shape in enumerate(shapes)
    ]
    tensors = transfers.upload(arrays, gpu_place)
    assert [tensor.data_ptr() - tensors[0].data_ptr() for tensor in tensors] == [0, 16, 80, 96, 112]
    for array, tensor in zip(arrays, tensors, strict=True):
        assert tensor.is_contiguous()
        np.testing.assert_array_equal(transfers.download(tensor), array, strict=True)
