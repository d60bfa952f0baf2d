import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import jitviz as jv
from tests.compare import assert_same

RNG = np.random.default_rng(0)


class Dense:
    def __init__(self):
        self.w = RNG.normal(size=(4, 4))

    def __call__(self, x):
        return np.tanh(x @ self.w)


class Plain:
    def __init__(self):
        self.layers = [Dense(), Dense()]
        self.head = Dense()
        self.tables = {"bias": RNG.normal(size=4)}
        self.total = np.zeros(4)

    def forward(self, x, scale=2.0, *, shift=0.0):
        for layer in self.layers:
            x = layer(x)
        return self.head(x) * scale + self.tables["bias"] + shift

    def add(self, x):
        self.total = self.total + x
        return self.total


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU())
        self.head = nn.Linear(4, 2)

    def embed(self, x):
        return self.body(x)

    def forward(self, x):
        return self.head(self.embed(x))


@pytest.fixture
def x():
    return RNG.normal(size=4)


def test_torch_module_has_methods_submodules_and_parameters():
    net, x, other = Net().eval(), torch.randn(3, 4), torch.randn(3, 4)
    net.register_forward_hook(lambda module, args, result: result + 1)
    module = jv.trace_module(net, {"forward": x, "embed": x, "head.forward": x})
    with torch.no_grad():
        assert_same(module(other), net(other))
        assert_same(module.embed(other), net.embed(other))
        assert_same(module.head(other), net.head(other))
    assert list(dict(module.named_modules())) == list(dict(net.named_modules()))
    assert list(dict(module.named_parameters())) == list(dict(net.named_parameters()))
    assert list(dict(module.named_buffers())) == list(dict(net.named_buffers()))
    assert list(dict(module.named_methods())) == ["forward", "embed", "head.forward"]
    assert module.body[0].weight is net.body[0].weight
    assert module["head.forward"].owner is module.head


def test_plain_object_names_its_parameters_as_its_graph_does(x):
    plain = Plain()
    module = jv.trace_module(plain, {"forward": x, "head.__call__": x})
    labels = {node.label for node in module.forward.graph.parameters}
    assert labels == set(dict(module.named_parameters()))
    assert "layers[1].w" in labels
    assert module.layers[1].w is plain.layers[1].w
    assert_same(module(x + 1), plain.forward(x + 1))
    assert_same(module.head(x + 1), plain.head(x + 1))


def test_methods_follow_and_change_the_objects_state(x):
    plain = Plain()
    module = jv.trace_module(plain, {"forward": x, "add": x})
    plain.head.w = plain.head.w * 2
    assert_same(module.forward(x), plain.forward(x))
    assert_same(module.add(x), x + x)
    assert module.total is plain.total


def test_members_of_a_method(x):
    plain = Plain()
    module = jv.trace_module(plain, {"forward": x})
    method = module.forward
    assert (method.name, method.num_inputs) == ("forward", 4)
    assert method.argument_names == ["x", "scale", "shift"]
    assert method.owner is module
    assert method.raw_owner is plain
    for name in ("owner", "raw_owner", "function"):
        with pytest.raises(AttributeError):
            setattr(method, name, None)
    assert method.get_executor() is method.get_executor()
    method.graph.verify()
    assert_same(method.function(module, x), plain.forward(x))
    with pytest.raises(jv.JitvizError, match="traced on another object"):
        method.function(Plain(), x)


@pytest.mark.slow
def test_a_method_keeps_its_owner_alive(x):
    module = jv.trace_module(Plain(), {"forward": x})
    method, owner = module.forward, weakref.ref(module)
    del module
    gc.collect()
    assert method.owner is owner()
    del method
    jv.last_trace().close()
    gc.collect()
    assert owner() is None


def test_run_replaces_the_arguments_and_fills_in_no_defaults(x):
    plain = Plain()
    method = jv.trace_module(plain, {"forward": jv.Args(x, 3.0, shift=1.0)}).forward
    stack = [x, 3.0, 1.0]
    assert method.run(stack) is None
    assert_same(stack, [plain.forward(x, 3.0, shift=1.0)])
    with pytest.raises(TypeError, match="no defaults"):
        method.run([x])


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ([np.zeros(4), 2.0, 1], {}, "too many"),
        ([], {}, "missing argument x"),
        (["text"], {}, "argument x was"),
        ([torch.zeros(4)], {}, "library"),
        ([np.zeros(4)], {"other": 1}, "unexpected keyword"),
        ([np.zeros(4)], {"x": np.zeros(4)}, "multiple values"),
    ],
)
def test_unfit_arguments_raise_at_once(x, args, kwargs, message):
    method = jv.trace_module(Plain(), {"forward": x}).forward
    with pytest.raises(jv.JitvizError, match=message):
        method(*args, **kwargs)
    with pytest.raises(jv.JitvizError, match=message):
        method.run_async(args, kwargs)


def test_run_async_without_forks_is_complete_and_launches_nothing(x):
    plain, launched = Plain(), []
    method = jv.trace_module(plain, {"forward": x}).forward
    future = method.run_async([], {"x": x}, launched.append)
    assert future.done() and not launched
    assert_same(future.result(), plain.forward(x))
    assert "shape" in str(method.run_async([np.zeros(5)]).exception())


def test_a_method_of_a_python_function_has_no_graph(x):
    plain = Plain()
    method = jv.Method(plain, Plain.forward)
    assert method.argument_names == ["x", "scale", "shift"]
    assert method.owner.head.w is plain.head.w
    assert_same(method.run_async([x]).result(), plain.forward(x))
    with pytest.raises(jv.JitvizError, match="Python function"):
        method.get_executor()


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ({}, "a sample for each method"),
        ({"add": np.ones(4), "predict": 1}, "no method 'predict'"),
        ({"tail.forward": 1}, "no submodule 'tail'"),
    ],
)
def test_wrong_names_are_refused_before_anything_runs(samples, message):
    plain = Plain()
    with pytest.raises(jv.JitvizError, match=message):
        jv.trace_module(plain, samples)
    assert not plain.total.any()


def test_a_missing_member_names_the_traced_methods(x):
    module = jv.trace_module(Plain(), {"forward": x})
    with pytest.raises(AttributeError, match="traced methods: forward"):
        module.add(x)
