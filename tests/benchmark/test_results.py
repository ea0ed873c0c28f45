"""What a run measures, how runs add up, and how the report judges them. Nothing here is timed."""

from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tools.benchmark.checkouts import Checkout
from tools.benchmark.contenders import ENGINES
from tools.benchmark.limits import limits_of
from tools.benchmark.models import MODELS
from tools.benchmark.plan import MEASUREMENTS, Selection, Skip
from tools.benchmark.results import Comparison, Machine, Results, ResultsError, Row, Timing
from tools.benchmark.table import render_table

MACHINE = Machine("any", 2, bandwidth=3e10, float32=2e11, bfloat16=0, int8=4e11, int4=5e11)
RUNS = st.tuples(
    st.sets(st.sampled_from("abc"), min_size=1), st.sets(st.sampled_from(["prefill", "decode", "quality"]), min_size=1)
)


@given(st.lists(RUNS, min_size=1, max_size=6))
def test_speeds_come_from_a_workloads_last_run_and_quality_from_a_rows_last(runs):
    results, speeds, kls = Results(), {}, {}
    for number, (labels, measurements) in enumerate(runs, 1):
        rows, workloads = [Row(label, "any", "any") for label in labels], measurements - {"quality"}
        speeds |= {workload: dict.fromkeys(labels, number) for workload in workloads}
        for row in rows:
            row.timings = {workload: Timing([number]) for workload in workloads}
            if "quality" in measurements:
                row.kl = kls[row.label] = number
        results.add(Comparison("smollm2", "int8", rows))
    (merged,) = results.comparisons
    found = {name: {row.label: row.speed(name) for row in merged.rows if row.speed(name)} for name in merged.workloads}
    assert found == speeds
    assert {row.label: row.kl for row in merged.rows if row.kl} == kls


def test_stored_results_keep_the_best_peaks_and_refuse_another_machine(tmp_path):
    path, comparison = tmp_path / "results.json", Comparison("smollm2", "int8", [decoder("peer", 10)])
    with Results.editing(path) as results:
        results.add_probe(MACHINE)
        results.add(comparison)
    with Results.editing(path) as results:
        results.add_probe(replace(MACHINE, bandwidth=4e10, int8=1.0))
    with pytest.raises(ResultsError, match="from 2 threads"), Results.editing(path) as results:
        results.add_probe(replace(MACHINE, threads=4))
    assert Results.load(path) == Results(replace(MACHINE, bandwidth=4e10), [comparison])
    path.write_text(path.read_text()[:-20])
    with pytest.raises(ResultsError, match="is damaged"):
        Results.load(path)


def decoder(engine, speed, weights="int4", memory=0, held=None, **fields):
    timings = {"decode": Timing([speed], memory, held)}
    return Row(f"{engine} {weights}", engine, weights, timings=timings, **fields)


def report_of(*rows):
    table = render_table(Results(MACHINE, [Comparison("smollm2", "int4", list(rows))]))
    return [line.strip("| ").split(" | ")[1:] for line in table.splitlines() if line.startswith("| **")]


def test_a_speed_is_met_by_its_ratio_to_the_peers_or_by_its_share_of_the_limit():
    limit = limits_of(Comparison("smollm2", "int4", [decoder("peer", 1)]), MACHINE)["decode"]

    def marks(int4, uint4, peer):
        ours = [decoder("dynamic", speed, name, is_ours=True) for speed, name in ((int4, "int4"), (uint4, "uint4"))]
        baseline = decoder("dynamic", limit, is_baseline=True)
        return "".join(cells[0][-1] for cells in report_of(*ours, baseline, decoder("peer", peer)))

    assert marks(20, 18.1, peer=10) == "✓✓"
    assert marks(19.9, 17.8, peer=10) == "✗✗"
    assert marks(0.81 * limit, 0.7 * limit, peer=limit) == "✓✗"


def test_a_gguf_file_is_judged_by_llamacpp_on_the_same_file():
    peers = decoder("llamacpp", 30, "Q4_0"), decoder("llamacpp", 10, "Q4_K_M")
    marks = [report_of(decoder("gguf", speed, "Q4_K_M", is_ours=True), *peers)[0][0][-1] for speed in (11, 9)]
    assert marks == ["✓", "✗"]


def test_memory_and_kl_are_shown_with_their_bounds():
    plain = decoder("dynamic", 1, memory=551e6, held=100e6, kl=0.15, is_ours=True)
    calibrated = decoder("calibrated", 1, memory=549e6, held=100e6, kl=0.15, is_ours=True)
    assert [cells[1:] for cells in report_of(plain, calibrated)] == [
        ["551 (550) ✗", "0.1500 (0.22) ✓"],
        ["549 (550) ✓", "0.1500 (0.1) ✗"],
    ]


def test_a_selection_drops_what_is_skipped_and_adds_the_baseline():
    skips = [Skip.parse(text) for text in ("openvino", "exported", "Q4_0:decode")]
    (cell,) = Selection([MODELS["phi-1.5"]], ["int4"], ENGINES, MEASUREMENTS, skips, Checkout("old", Path())).cells()
    everything = {"prefill", "decode", "quality"}
    assert {contender.label: measurements for contender, measurements in cell.entries} == {
        **dict.fromkeys(["paddle-infer int4", "paddle-infer uint4", "llama.cpp Q4_K_M", "old int4"], everything),
        "paddle-infer GGUF Q4_K_M": everything,
        "paddle-infer int4, calibrated": {"quality"},
        "paddle-infer uint4, calibrated": {"quality"},
        "llama.cpp Q4_0": {"prefill", "quality"},
    }
    for text, cause in (("vllm", "no row's label"), ("Q4_0:train", "is not one of")):
        with pytest.raises(ValueError, match=cause):
            Skip.parse(text)
