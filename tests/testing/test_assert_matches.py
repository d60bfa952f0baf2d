import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec import msgpack

import jitviz as jv
from jitviz import container
from jitviz.testing import reference_file
from jitviz.testing.projections import error_between, project
from jitviz.traces.file_format import FORMAT
from tests.cases import ports
from tests.testing import sample

X = np.random.default_rng(0).normal(size=(64, 1000)).astype(np.float32)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.delenv("JITVIZ_UPDATE", raising=False)
    return tmp_path / "references" / "model.jvt"


def record(trace, path):
    jv.testing.assert_matches(trace, path, update=True)


def failure(trace, path, **options):
    with pytest.raises(AssertionError) as caught:
        jv.testing.assert_matches(trace, path, **options)
    return str(caught.value)


def test_a_missing_file_fails_until_the_variable_writes_it(path, monkeypatch):
    trace = jv.trace(np.tanh, X)
    assert "JITVIZ_UPDATE=1" in failure(trace, path)
    monkeypatch.setenv("JITVIZ_UPDATE", "0")
    assert "no file" in failure(trace, path)
    monkeypatch.setenv("JITVIZ_UPDATE", "1")
    jv.testing.assert_matches(trace, path)
    monkeypatch.delenv("JITVIZ_UPDATE")
    jv.testing.assert_matches(trace, path)
    assert [node.op for node in jv.load(path).graph] == ["input", "numpy.tanh"]


def changed_at(index, change):
    def program(x):
        y = np.tanh(x)
        y[index] += change
        return y

    return program


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (lambda x: np.tanh(x)[:, ::-1], "result differs by 1."),
        (lambda x: np.tanh(x) * 1.0003, "result differs by 0.0003"),
        (changed_at((3, 7), 0.002), "in a few elements"),
        (changed_at((slice(None), 7), 0.001), "in a few elements"),
        (changed_at((3, 7), np.nan), "NaN"),
        (changed_at(3, 1), "y[index] += change"),
        (lambda x: np.tanh(x).reshape(1000, 64), "float32[1000, 64] in the trace"),
        (lambda x: np.tanh(x).astype(np.float64), "float64[64, 1000] in the trace"),
        (lambda x: (np.tanh(x), x + 1), "result[1] in the trace, and not in the file"),
        (lambda x: (np.tanh(x), 3), "result[1] is missing in the file"),
    ],
)
def test_another_result_fails(path, program, words):
    record(jv.trace(np.tanh, X), path)
    assert words in failure(jv.trace(program, X), path)


def test_swapped_results_name_the_two_ops(path):
    record(jv.trace(lambda x: {"mean": x + 1, "spread": x * 2}, X), path)
    message = failure(jv.trace(lambda x: {"spread": x + 1, "mean": x * 2}, X), path)
    assert "comes from another op" in message
    assert "In the trace: numpy.multiply" in message and "In the file: numpy.add" in message


def test_rounding_passes_and_rtol_is_the_limit(path):
    record(jv.trace(np.tanh, X), path)
    noise = 1 + 3e-5 * np.random.default_rng(1).normal(size=X.shape).astype(np.float32)
    noisy = jv.trace(lambda x: np.tanh(x) * noise, X)
    jv.testing.assert_matches(noisy, path)
    assert "rtol=1e-05" in failure(noisy, path, rtol=1e-5)


def test_integers_python_numbers_and_what_lies_beside_a_mask_are_checked(path):
    def program(step=0, factor=1.0, scale=1.0):
        return lambda x: (
            x.argmax(1) + 10**9 + step,
            float(x.std()) * factor,
            np.where(x > 0, x * scale, np.float32(-1e9)),
        )

    record(jv.trace(program(), X), path)
    jv.testing.assert_matches(jv.trace(program(factor=1 + 1e-6), X), path)
    assert "integers must be equal" in failure(jv.trace(program(step=1), X), path)
    assert "result[1] is" in failure(jv.trace(program(factor=1.01), X), path)
    assert "result[2] differs by 0.01" in failure(jv.trace(program(scale=1.01), X), path)


@pytest.mark.parametrize("fault", ports.TRANSFORMER_FAULTS)
def test_a_fault_is_placed_at_its_line(path, fault):
    model, ids = ports.transformer()
    weights = ports.weights_of(model)
    record(jv.trace(ports.transformer_port(weights), ids.numpy()), path)
    message = failure(jv.trace(ports.transformer_port(weights, fault), ids.numpy()), path)
    line = ports.line_of("transformer", fault) - (fault == "mask")  # made a line before its use
    assert f"ports.py:{line}:" in message


def test_a_refactoring_passes_with_its_gradients_and_a_fault_in_it_is_placed(path):
    def traced(renamed=False, **options):
        model, ids = ports.transformer(**options)
        return jv.trace(torch.nn.Sequential(model) if renamed else model, ids, backward=True)

    record(traced(), path)
    jv.testing.assert_matches(traced(renamed=True, fused=False), path)
    message = failure(traced(fused=False, scale=0.5), path)
    assert f"ports.py:{ports.line_of('manual', 'scale')}" in message


def test_a_changed_weight_or_input_is_named(path):
    model, images = ports.convnet()
    record(jv.trace(model, images), path)
    assert "The input input differs by 0.01" in failure(jv.trace(model, images * 1.01), path)
    with torch.no_grad():
        model[3].weight[0, 0, 0, 0] += 0.1
    message = failure(jv.trace(model, images), path)
    assert "aten.convolution.default in 3 " in message
    assert "reads 3.weight" in message


def test_a_changed_gradient_fails_where_the_result_is_the_same(path):
    x = torch.from_numpy(X)
    record(jv.trace(lambda x: x * x, x, backward=True), path)
    assert "x.grad differs by 0.5" in failure(
        jv.trace(lambda x: x * x.detach(), x, backward=True), path
    )
    assert "x.grad in the file" in failure(jv.trace(lambda x: x * x, x), path)


def test_a_gradient_that_is_only_rounding_noise_passes(path):
    torch.manual_seed(0)
    layer, x, target = torch.nn.Linear(8, 8), torch.randn(32, 8), torch.randn(32, 8)
    record(jv.trace(lambda x: layer(x).softmax(0) * target, x, backward=True), path)

    def by_hand(x):
        odds = layer(x).exp()
        return odds / odds.sum(0) * target

    jv.testing.assert_matches(jv.trace(by_hand, x, backward=True), path)


def test_a_training_step_is_guarded_by_the_weights_that_it_leaves(path):
    def traced(rate):
        model, images = ports.convnet()
        optimiser = torch.optim.SGD(model.parameters(), lr=rate)

        def step(images):
            loss = model(images).square().mean()
            loss.backward()
            optimiser.step()
            return loss.item()

        return jv.trace(step, images)

    record(traced(0.1), path)
    jv.testing.assert_matches(traced(0.1), path)
    assert "optimiser.step()" in failure(traced(0.2), path)


def test_a_python_number_alone_is_guarded_and_placed(path):
    record(jv.trace(lambda x: float(np.exp(x * 2).mean()), X), path)
    wrong = jv.trace(lambda x: float(np.exp(x * 2.1).mean()), X)
    assert "In the trace: numpy.multiply" in failure(wrong, path)


def test_a_block_may_gain_a_scratch_variable(path):
    with jv.tracing() as before:
        y = np.tanh(before.input(X, "x")) * 2
    record(before, path)
    with jv.tracing() as after:
        half = np.tanh(after.input(X, "x"))
        y = half + half
    jv.testing.assert_matches(after, path)
    with jv.tracing() as wrong:
        y = np.tanh(wrong.input(X, "x")) * 3
    assert y.shape == X.shape and "differs by 0.5" in failure(wrong, path)


def test_an_ordinary_file_serves_only_with_its_values(tmp_path):
    trace, path = jv.trace(np.tanh, X), tmp_path / "saved.jvt"
    trace.save(path)
    jv.testing.assert_matches(trace, path)
    assert "numpy.sin" in failure(jv.trace(np.sin, X), path)
    trace.save(path, weights=False)
    assert "weights=True" in failure(trace, path)


@pytest.mark.parametrize("update", [False, True])
def test_nothing_passes_or_is_written_unseen(path, update):
    x = X.copy()
    stale = jv.trace(np.tanh, x)
    record(stale, path)
    before = path.read_bytes()
    assert "no array" in failure(jv.trace(lambda x: None, x), path, update=update)
    with pytest.raises(ZeroDivisionError):
        jv.trace(lambda x: (np.tanh(x), 1 / 0), x)
    assert "raised ZeroDivisionError" in failure(jv.last_trace(), path, update=update)
    assert "not in the file" in failure(jv.load(path), path, update=update)
    x += 1
    assert "changed since" in failure(stale, path, update=update)
    assert path.read_bytes() == before


def test_bad_arguments_are_refused(tmp_path):
    trace, other = jv.trace(np.tanh, X), tmp_path / "model.py"
    other.write_text("precious")
    with pytest.raises(jv.JitvizError, match="would be lost"):
        record(trace, other)
    with pytest.raises(jv.JitvizError, match="rtol"):
        jv.testing.assert_matches(trace, other, rtol=math.nan)
    with pytest.raises(jv.JitvizError, match="takes a trace"):
        jv.testing.assert_matches(X, other)
    with pytest.warns(jv.JitvizWarning, match="NaN"):
        record(jv.trace(lambda x: x * np.nan, X), tmp_path / "nan.jvt")


def test_the_file_has_no_arrays_or_folders_and_is_the_same_each_time(path):
    written = []
    for _ in range(2):
        model, images = ports.convnet()
        record(jv.trace(model, images, stats=True, backward=True), path)
        written.append(path.read_bytes())
    assert written[0] == written[1]
    parts = container.read(path, FORMAT).parts
    assert sorted(parts) == ["content", "summary", "tables"]
    for folder in (Path(__file__).parent, Path(torch.__file__).parent, sys.prefix):
        assert not any(str(folder).encode() in bytes(part) for part in parts.values())
    trace, summary = reference_file.read(path)
    assert not any(
        value.buffer.node in {n.id for n in trace.graph.parameters} for value in summary.projections
    )
    assert all(item.width <= max(1, item.size // 4) for item in summary.projections.values())


def test_how_python_was_started_does_not_change_the_file(path):
    call = f"jv.testing.assert_matches(trace(), {str(path)!r}, update=True)"
    code = f"from tests.testing.sample import *; {call}"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)
    before = path.read_bytes()
    record(sample.trace(), path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("version", range(1, reference_file.VERSION + 1))
def test_the_sample_of_each_version_still_guards(version):
    path = sample.FOLDER / f"v{version}.jvt"
    recorded = reference_file.read(path)[1]
    assert recorded.results["result['waves']"].shape == (150_000,)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("JITVIZ_UPDATE", raising=False)
        jv.testing.assert_matches(sample.trace(), path)
        assert "waves = np.sin(x) * scale" in failure(sample.trace(2.1), path)


def test_a_newer_summary_is_refused_and_its_graph_opens(path):
    trace = jv.trace(np.tanh, X)
    record(trace, path)
    parts = container.read(path, FORMAT).parts | {"summary": msgpack.encode([99, "new"])}
    container.write(path, FORMAT, parts)
    assert len(jv.load(path).graph) == 2
    with pytest.raises(jv.FormatError, match="newer"):
        jv.testing.assert_matches(trace, path)


@pytest.mark.parametrize("seed", range(10))
def test_projections_of_any_widths_estimate_the_error(seed):
    rng = np.random.default_rng(seed)
    data = rng.normal(rng.normal(), size=int(10 ** rng.uniform(2.5, 5.5))) * 10 ** rng.uniform(
        -9, 2
    )
    other = data * (1 + 10 ** rng.uniform(-8, -1) * rng.normal(size=data.size))
    estimate = error_between(project(data, 1024)[0], project(other, 256)[0])
    assert estimate == pytest.approx(np.linalg.norm(other - data) / np.linalg.norm(data), rel=0.25)
