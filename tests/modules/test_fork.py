import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import jitviz as jv
from tests.compare import assert_same, seed


class Program:
    def __init__(self, function):
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def method_of(function, *args):
    return jv.trace_module(Program(function), {"forward": args}).forward


def run_in_order(method, args, pick):
    """Run with a launcher that only queues, so that the test chooses the interleaving."""
    queue = []
    future = method.run_async(args, {}, queue.append)
    launches = 0
    while queue:
        queue.pop(pick(len(queue)))()
        launches += 1
    return future, launches


def nested(x):
    def branch(y):
        inner = jv.fork(np.cos, y)
        return np.sin(y) + jv.wait(inner)

    futures = [jv.fork(branch, x + index) for index in range(3)]
    return sum(jv.wait(future) for future in futures)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Dropout())
        self.right = nn.Sequential(nn.Linear(4, 4), nn.Dropout())

    def forward(self, x):
        left = jv.fork(self.left, x)
        right = self.right(x)
        return jv.wait(left) + right


def test_outside_a_trace_a_fork_simply_runs():
    assert jv.wait(jv.fork(max, 1, 2)) == 2
    future = jv.fork(int, "text")
    with pytest.raises(ValueError, match="invalid literal"):
        jv.wait(future)
    with pytest.raises(jv.JitvizError, match=r"what jv\.fork returned"):
        jv.wait(3)


def test_a_trace_with_forks_replays_and_gives_its_values():
    x = np.arange(3.0)
    traced = jv.trace(nested, x)
    traced.graph.verify()
    assert_same(traced(x + 1), nested(x + 1))
    frame = traced.to_frame()
    assert (frame.op == "python.fork").sum() == (frame.op == "python.wait").sum() == 6
    assert_same(traced.value(frame[frame.op == "numpy.cos"].node.iloc[1]), np.cos(x + 1))


def test_a_returned_future_holds_the_new_result():
    x = np.arange(3.0)
    traced = jv.trace(lambda x: jv.fork(np.sin, x), x)
    assert_same(jv.wait(traced.result), np.sin(x))
    assert_same(jv.wait(traced(x + 1)), np.sin(x + 1))


def test_a_saved_trace_keeps_its_forks(tmp_path):
    x = np.arange(3.0)
    jv.trace(lambda x: jv.fork(nested, x), x).save(tmp_path / "forks.jvt")
    loaded = jv.load(tmp_path / "forks.jvt")
    assert (loaded.to_frame().op == "python.fork").sum() == 7
    assert_same(jv.wait(loaded(x + 1)), nested(x + 1))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_the_first_nan_is_found_inside_a_fork():
    traced = jv.trace(lambda x: jv.wait(jv.fork(np.log, x)) + 1, -np.ones(2), stats=True)
    assert traced.first_nonfinite().op == "numpy.log"


def test_numpy_gradients_pass_through_forks():
    x = np.arange(3.0)
    expected = sum(np.cos(x + index) - np.sin(x + index) for index in range(3))
    np.testing.assert_allclose(jv.trace(nested, x, backward=True).gradients["x"], expected)


def test_torch_gradients_pass_through_forks():
    x = torch.arange(3.0)
    traced = jv.trace(lambda x: jv.wait(jv.fork(torch.sin, x)) + x, x, backward=True)
    torch.testing.assert_close(traced.gradients["x"], x.cos() + 1)


def test_a_forked_layer_keeps_its_scope():
    frame = jv.trace(Towers(), torch.ones(2, 4)).to_frame()
    assert list(frame[frame.op == "aten.addmm.default"].scope) == ["left.0", "right.0"]


def test_each_fork_is_one_launch_and_each_resumption_another():
    x = np.arange(3.0)
    method = method_of(nested, x)
    launches = []
    future = method.run_async([x], {}, lambda task: (launches.append(task), task()))
    assert len(launches) == 6
    assert_same(future.result(0), nested(x))

    method = method_of(lambda x: jv.wait(jv.fork(np.exp, x)) + 1, x)
    future, count = run_in_order(method, [x], lambda length: 0)
    assert count == 2
    assert_same(future.result(0), np.exp(x) + 1)


def test_one_thread_is_enough_even_for_the_caller():
    x = np.arange(3.0)
    method = method_of(nested, x)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(method.run_async, [x + 1], {}, pool.submit).result(60)
        assert_same(future.result(60), nested(x + 1))


def test_forks_run_at_the_same_time():
    def divide_twice(x):
        first, second = jv.fork(np.divide, 1, x), jv.fork(np.divide, 2, x)
        return jv.wait(first), jv.wait(second)

    method = method_of(divide_twice, np.ones(1))
    # NumPy calls this from inside each op, and neither gets past it without the other.
    meeting = threading.Barrier(2, timeout=60)
    with np.errstate(divide="call", call=lambda *_: meeting.wait()):
        assert np.isinf(method(np.zeros(1))).all()


def test_a_childs_error_surfaces_with_its_line():
    def look_up(table, index):
        return table[index]

    method = method_of(lambda *a: jv.wait(jv.fork(look_up, *a)), np.ones(3), np.array([0]))
    future, _ = run_in_order(method, [np.ones(3), np.array([7])], lambda length: 0)
    with pytest.raises(jv.ReplayError, match=r"(?s)out of bounds.*table\[index\]"):
        future.result(0)


def test_a_launcher_that_refuses_fails_the_future():
    pool = ThreadPoolExecutor(1)
    pool.shutdown()
    future = method_of(nested, np.ones(2)).run_async([np.ones(2)], {}, pool)
    with pytest.raises(RuntimeError, match="shutdown"):
        future.result(0)


def test_a_refusal_in_a_fork_leaves_the_arguments_alone():
    def program(x, y):
        future = jv.fork(lambda: x * 2 if x.sum() > 0 else x)
        y += 1
        return jv.wait(future)

    method, y = method_of(program, np.ones(2), np.ones(2)), np.ones(2)
    future, _ = run_in_order(method, [-np.ones(2), y], lambda length: 0)
    assert "another branch" in str(future.exception(0))
    assert_same(y, np.ones(2))


def random_program(number):
    """Tasks that write, read and draw on shared arrays and views, and are not all awaited."""

    def program(*arrays):
        choices = random.Random(number)
        pool = [*arrays, arrays[0][::-1]]
        futures = []

        def work(depth):
            for _ in range(4):
                first, second = choices.choice(pool), choices.choice(pool)
                action = choices.randrange(5)
                if action == 0:
                    first += np.sin(second)
                elif action == 1:
                    pool.append(first - second * np.random.rand(3))
                elif action == 2 and futures:
                    pool.append(jv.wait(choices.choice(futures)))
                elif depth < 3:
                    futures.append(jv.fork(work, depth + 1))
            return choices.choice(pool) + 1

        work(0)
        return pool

    return program


@pytest.mark.slow
@pytest.mark.parametrize("number", range(25))
def test_every_interleaving_gives_what_eager_gives(number):
    def inputs():
        return [np.arange(3.0), np.ones(3)]

    program = random_program(number)
    method = method_of(program, *inputs())
    seed(1)
    expected = program(*inputs())
    for pick in (lambda length: 0, lambda length: -1, random.Random(number).randrange):
        seed(1)
        assert_same(run_in_order(method, inputs(), pick)[0].result(0), expected)
    seed(1)
    assert_same(method(*inputs()), expected)


def test_torch_forks_draw_in_the_recorded_order():
    net, x = Towers(), torch.ones(8, 4)
    method = jv.trace_module(net, {"forward": x}).forward
    seed(2)
    expected = net(x).detach()
    seed(2)
    assert_same(run_in_order(method, [x], lambda length: -1)[0].result(0), expected)
    seed(2)
    with torch.inference_mode():
        assert_same(method(x), expected)


def test_a_trace_around_a_method_sees_into_its_forks():
    x = np.arange(3.0)
    method = method_of(nested, x)
    assert_same(jv.trace(lambda y: method(y), x)(x + 1), nested(x + 1))
