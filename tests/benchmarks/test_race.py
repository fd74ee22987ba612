import math
import sys
import threading

import gaussian_worker
import pytest

from benchmarks.race import report
from benchmarks.race.__main__ import main
from benchmarks.race.results import METRICS, ResultStore
from benchmarks.race.timer import Timer
from benchmarks.race.trials import TOLERANCE


def make_record(target, sampler, seconds, seed=0, is_accurate=True):
    fields = {"kind": "speed", "target": target, "sampler": sampler, "seed": seed, "cap": 30}
    return {**fields, "right": is_accurate, "seconds": seconds, "ess_per_second": 1 / seconds}


def save_and_reload(tmp_path, *runs):
    results = ResultStore(tmp_path / "race.json")
    for record in runs:
        results.add_run(record)
    return ResultStore(results.path)


def test_improvement_factor_is_relative_to_the_best_accurate_baseline(tmp_path):
    results = save_and_reload(
        tmp_path,
        *[make_record("banana", "rhmc", seconds, seed) for seed, seconds in enumerate([9, 1, 0.5])],
        make_record("banana", "rhmc:64", 0.1),
        make_record("banana", "rhmc_jit", 0.25),
        make_record("banana", "laps", 0.1, is_accurate=False),
        make_record("banana", "chees", 2),
        make_record("banana", "meads", 5),
        make_record("german", "rhmc", 1),
        make_record("german", "meads", 8),
        make_record("funnel", "rhmc", 1),
        make_record("funnel", "meads", 1, is_accurate=False),
        make_record("garch", "rhmc", 1, is_accurate=False),
        make_record("garch", "meads", 1),
    )
    for key in "ab":
        improvement_factors = [
            (row.best_baseline, row.improvement_factor)
            for row in report.build_rows(results, METRICS[key])
        ]
        assert improvement_factors == [("chees", 2), (None, None), ("meads", 8), ("meads", 0)]
    markdown = report.format_markdown(results)
    assert "Geometric mean improvement factor of rhmc: **4** (minimum: 2; targets: 2)" in markdown
    assert "factor of rhmc_jit: **8** (minimum: 8; targets: 1)" in markdown
    assert "rhmc failed where a baseline succeeded: garch" in markdown


def test_pending_seeds_exclude_completed_runs_and_slow_baselines(tmp_path):
    seconds = {"rhmc": 1, "chees": 9, "meads": 11}
    results = save_and_reload(
        tmp_path, *[make_record("banana", *entry) for entry in seconds.items()]
    )
    names = [*seconds, "laps"]
    pending = [results.get_pending_seeds("speed", "banana", name, range(3)) for name in names]
    assert pending == [[1, 2], [1, 2], [], [0, 1, 2]]
    results.remove_runs("speed", "banana", "rhmc")
    assert list(results.group_by_sampler("speed", "banana")) == ["chees", "meads"]


@pytest.mark.parametrize(("rhmc_seconds", "pending"), [(2, []), (4, [1, 2])])
def test_timeout_is_the_cost_of_a_timed_out_baseline(tmp_path, rhmc_seconds, pending):
    timed_out = make_record("banana", "chees", 1000)
    del timed_out["seconds"]
    records = (
        make_record("banana", "rhmc", rhmc_seconds),
        make_record("banana", "rhmc_jit", 0.1),
        timed_out,
    )
    results = save_and_reload(tmp_path, *records)
    assert results.get_pending_seeds("speed", "banana", "chees", range(3)) == pending


def test_timers_are_mutually_exclusive():
    first, second, events = Timer(), Timer(), []

    def run_second_timer():
        with second.measure_time():
            events.append("second")

    thread = threading.Thread(target=run_second_timer)
    with first.lock_device():
        thread.start()
        thread.join(0.2)
        events.append("first")
    thread.join()
    assert events == ["first", "second"]
    assert first.run_seconds == 0 < second.run_seconds


@pytest.mark.parametrize("is_first_import", [True, False])
def test_lazy_import_counts_as_compilation(is_first_import, monkeypatch):
    import colorsys

    if is_first_import:
        monkeypatch.delitem(sys.modules, colorsys.__name__)
    timer = Timer()
    with timer.count_imports_as_compilation(), timer.measure_time():
        import colorsys
    assert (timer.compile_seconds > 0) == is_first_import


def test_a_target_without_data_is_skipped_with_a_message(tmp_path, capsys):
    main(["--targets", "garch", "--samplers", "rhmc", "--out", str(tmp_path / "race.json")])
    assert "skipping garch: requires a data directory" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("sampler", ["stan", "chees:0", "chees:many"])
def test_invalid_sampler_error_names_the_value(sampler, capsys):
    with pytest.raises(SystemExit):
        main(["--samplers", sampler])
    assert repr(sampler) in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sampler", "package"),
    [
        ("rhmc", "rhmc_jax"),
        ("rhmc_jit", "rhmc_jax"),
        ("chees", "blackjax"),
        ("numpyro_dense", "numpyro"),
    ],
)
def test_sampler_reaches_the_reference_moments_end_to_end(sampler, package, tmp_path, monkeypatch):
    pytest.importorskip(package)
    pytest.importorskip("matplotlib")
    # Unlike a script path, `-c` keeps the working directory, the repository root, on `sys.path`.
    script = f"import runpy; runpy.run_path({gaussian_worker.__file__!r}, run_name='__main__')"
    monkeypatch.setattr("benchmarks.race.__main__._WORKER_COMMAND", (sys.executable, "-c", script))
    output_path = tmp_path / "race.json"
    # The trials stop at a fixed ESS within seconds; the timeout only prevents a hang.
    options = ["--targets", "gaussian", "--trials", "speed", "--cap", "300"]
    options += ["--first-seed", str(gaussian_worker.SEED), "--seeds", "2"]
    main([*options, "--samplers", sampler, "--out", str(output_path)])

    record, control = ResultStore(output_path).runs
    assert (record["seed"], control["seed"]) == (gaussian_worker.SEED, gaussian_worker.CONTROL_SEED)
    assert min(record["ess"], control["ess"]) >= gaussian_worker.MIN_ESS
    assert record["moment_error"] <= TOLERANCE < control["moment_error"]
    assert record["right"] and not control["right"]
    for key in "abc":
        assert 0 < METRICS[key].compute_cost(record) < math.inf
        assert METRICS[key].compute_cost(control) == math.inf
    assert record["compile_seconds"] > 0
    assert output_path.with_suffix(".png").exists()
