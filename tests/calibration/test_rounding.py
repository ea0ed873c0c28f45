"""The blocked linear algebra against plain statements of it in float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer.calibration.rounding import round_matrix
from paddle_infer.calibration.scales import fit_scales
from paddle_infer.calibration.statistics import input_statistics
from paddle_infer.calibration.threads import start_threads
from paddle_infer.ops.portable.quantization import quantize


@pytest.fixture(scope="module")
def threads():
    with start_threads(2) as started:
        yield started


def problem(seed, outputs, width, tokens):
    """A matrix, and correlated inputs of unlike sizes."""
    random = np.random.default_rng(seed)
    inputs = random.normal(size=(tokens, 8)) @ random.normal(size=(8, width)) + random.normal(size=(tokens, width))
    inputs *= random.lognormal(size=width)
    return random.normal(size=(outputs, width)).astype(np.float32), inputs.astype(np.float32)


def damped_hessian(inputs, statistics):
    hessian = inputs.T.astype(np.float64) @ inputs
    assert (statistics.importance > hessian.diagonal()).all()
    np.fill_diagonal(hessian, statistics.importance)
    return hessian


def per_weight(values, width):
    return values.astype(np.float64).repeat(32, 1)[:, :width]


@pytest.mark.parametrize(("width", "tokens"), [(1, 5), (77, 20), (600, 1100)])
def test_the_factor_is_choleskys(threads, width, tokens):
    _, inputs = problem(0, 1, width, tokens)
    statistics = input_statistics(inputs, tokens, threads)
    order = statistics.order
    expected = np.linalg.cholesky(damped_hessian(inputs, statistics)[np.ix_(order, order)])
    assert (np.diff(statistics.importance[order]) >= 0).all()
    found = statistics.factor * expected.diagonal()
    assert (np.abs(found - expected).max(1) < 1e-4 * np.linalg.norm(expected, axis=1)).all()


@settings(max_examples=20)
@given(st.integers(0, 1000), st.integers(1, 20), st.integers(1, 80), st.integers(3, 200), st.booleans())
def test_each_level_is_the_best_given_those_before_it(threads, seed, outputs, width, tokens, with_offsets):
    """After each column, least squares is solved afresh for all the columns that are still free."""
    matrix, inputs = problem(seed, outputs, width, tokens)
    statistics = input_statistics(inputs, tokens, threads)
    rounded, hessian = round_matrix(matrix, statistics, with_offsets, threads), damped_hessian(inputs, statistics)
    assert rounded.format == ("uint4" if with_offsets else "int4")
    scales, offsets = per_weight(rounded.scales, width), per_weight(rounded.offsets, width) if with_offsets else 0
    grid = np.arange(-8, 8)[:, None, None] * scales + offsets
    weights = rounded.dequantize().astype(np.float64)
    for count in range(width, 0, -1):
        free, fixed = statistics.order[:count], statistics.order[count:]
        pull = hessian[np.ix_(free, fixed)] @ (matrix - weights)[:, fixed].T
        column = free[-1]
        ideal = matrix[:, column] + np.linalg.solve(hessian[np.ix_(free, free)], pull)[-1]
        assert (np.abs(weights[:, column] - ideal) <= np.abs(grid[:, :, column] - ideal).min(0) + 1e-3).all()


@pytest.mark.parametrize("with_offsets", [False, True])
def test_scales_come_close_to_an_exhaustive_search(threads, with_offsets):
    random = np.random.default_rng(0)
    members, importance = random.normal(size=(32, 60)).astype(np.float32), random.lognormal(0, 1, 32).astype(np.float32)

    def error(scale, offset):
        levels = np.clip(np.rint((members - offset) / scale), -8, 7)
        return importance @ (levels * scale + offset - members) ** 2

    offsets = np.linspace(-1, 1, 81)[:, None, None] if with_offsets else np.zeros((1, 1, 1))
    best = np.min([error(scale, offsets).min(0) for scale in np.linspace(-0.6, 0.6, 300)], axis=0)
    assert error(*fit_scales(members, importance, with_offsets, threads)).sum() < 1.15 * best.sum()


@pytest.mark.parametrize("weights", ["int4", "uint4"])
def test_outputs_on_unseen_inputs_change_less(threads, weights):
    matrix, inputs = problem(0, 40, 100, 1200)
    rounded = round_matrix(matrix, input_statistics(inputs[:1000], 1000, threads), weights == "uint4", threads)
    calibrated, plain = (
        np.square(inputs[1000:] @ (each.dequantize() - matrix).T).sum() for each in (rounded, quantize(matrix, weights))
    )
    assert calibrated < plain / 2


def test_one_huge_token_does_not_spoil_the_others(threads):
    matrix, inputs = problem(0, 40, 96, 1000)
    huge = inputs.copy()
    huge[0, ::16] = 1e5
    errors = [
        np.square(inputs @ (round_matrix(matrix, each, False, threads).dequantize() - matrix).T).sum()
        for each in (input_statistics(inputs, 1000, threads), input_statistics(huge, 1000, threads))
    ]
    assert errors[1] < 3 * errors[0]


@pytest.mark.parametrize("with_offsets", [False, True])
def test_inputs_that_are_all_zero_and_rows_that_are_constant(threads, with_offsets):
    matrix, _ = problem(0, 6, 45, 1)
    matrix[0], matrix[1] = 0, 0.25
    statistics = input_statistics(np.zeros((9, 45), np.float32), 9, threads)
    errors = np.abs(round_matrix(matrix, statistics, with_offsets, threads).dequantize() - matrix)
    assert errors[0].max() == 0 and errors[1].max() < 1e-3 and errors.mean() < 0.1


def test_the_number_of_threads_changes_no_bit():
    matrix, inputs = problem(0, 530, 530, 600)
    results = []
    for count in (1, 3):
        with start_threads(count) as threads:
            statistics = input_statistics(inputs, 600, threads)
            weights = round_matrix(matrix, statistics, True, threads).dequantize()
            results.append([statistics.factor, weights, threads.project(inputs, matrix)])
    assert all(map(np.array_equal, *results))
