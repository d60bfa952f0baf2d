"""One-line PyTorch programs. Each is traced, replayed and compared with a plain run."""
# ruff: noqa: E501, F401

import copy
import ctypes
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from jitviz.dialects.torch.private import address_of
from tests.compare import check_against_eager

WEIGHT = torch.linspace(-1, 1, 16).reshape(4, 4)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, grad):
        return grad * 2


class Tagged(torch.Tensor):
    pass


@torch.library.custom_op("jitviz_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


def kernel(x):
    """Fills its result through a pointer, as a C++ extension does."""
    out = torch.empty_like(x)
    ctypes.memmove(address_of(out), address_of(x), x.nbytes)
    return out


# `a` is 4 x 4, `v` has 4 elements, and `i` holds 3 indices. `r`, if set, is the result.
REPLAYED = """
r = (a + v).relu() @ WEIGHT, a.max(1), a.sort(), torch.cat([a, a]), a.split(2), a[i], a[:, [0, 1]]
a[0] = 3; a[:, 1] += v; a.t().mul_(2); torch.add(v, 1, out=v); a[i] = 0; a[a > 0] = 1
torch._foreach_add_([a, v], 1); a.t_(); v.unsqueeze_(0); r = a.contiguous(), a.reshape(-1)
r = torch.tensor([1.0, 2, 3, 4]); r += v
r = torch.vmap(lambda y: F.one_hot(y, 5))(i[None]), torch.func.hessian(lambda x: x.sin().sum())(v)
r = F.one_hot(i, 4), F.one_hot(a.argmax(1), num_classes=5), torch.cdist(a, a), torch.einsum("ij,j", a, v), F.dropout(a, 0.0)
r = torch.zeros(4); r[i] = v[:3]; s = torch.empty(0); torch.mul(a, 2, out=s); r = r + s
r = F.dropout(a, 0.5), torch.randn(4) + v, torch.multinomial(v.softmax(0), 2), v.clone().normal_()
torch.manual_seed(5); r = v + torch.rand(4)
r = v + torch.rand(4, generator=torch.Generator(v.device).manual_seed(1))
r = a.double().half().bfloat16(), a.to(torch.complex64).conj().imag, a.view(torch.int32)
r = nn.Parameter(a * 2).detach() + 1, (a * 2).as_subclass(Tagged).as_subclass(torch.Tensor), a.data + 1
r = copy.deepcopy(a) + 1
r = torch.zeros(4); r.data = v * 2; r = r + 1
with torch.autocast("cpu"): r = F.linear(a, WEIGHT).softmax(1)
with torch.inference_mode(): r = F.dropout(F.linear(a, WEIGHT, v), training=False).contiguous()
r = F.batch_norm(a, v, v.abs(), training=True)
r = nn.Linear(4, 2)(a).detach(), nn.LSTM(4, 2)(a)[0].detach()
x = a.clone().requires_grad_(); Doubled.apply(x).sin().sum().backward(); r = x.grad
x = a.clone().requires_grad_(); nn.LSTM(4, 2)(x)[0].sum().backward(); r = x.grad
x = a.clone().requires_grad_(); checkpoint(F.dropout, x * x, use_reentrant=False).square().sum().backward(); r = x.grad
r = torch.func.vmap(torch.func.grad(lambda x: x.sin().sum()))(a)
r = (a.to_sparse() @ a), triple(v), torch.linalg.solve(a, v), torch.fft.rfft(a)
r = F.scaled_dot_product_attention(a[None, None], a[None, None], a[None, None], is_causal=True)
r = a[np.random.permutation(4)] + torch.from_numpy(np.arange(4)) + torch.tensor(np.ones(4))
print(a, f"{v.sum():.2f}", file=io.StringIO()); r = a * 2
b = a.clone(); b[np.arange(2)] = 0; r = b, a[np.arange(2)], a[np.arange(4).reshape(2, 2)]
r = torch.compile(lambda x: x.sin() + 1, backend="eager")(a)
r = torch.jit.trace(torch.tanh, torch.ones(1))(a)
"""

MAY_REFUSE = """
r = torch.func.grad(lambda x: (x * x.tolist()[0] * len(str(x)) * torch.tensor([x[0].detach()])).sum())(v)
r = a if a.sum() > 0 else -a
r = float(v[0]), v[1].item(), int(i[0]), v.tolist(), torch.equal(a, a.T), torch.zeros(i[0]), v[: i[1]]
r = a[a > 0].mean(), a.nonzero(), i.unique(), torch.ones(len(v[v > 0])), F.one_hot(i)
r = torch.tensor([v[0], v[1]]) + 1
r = torch.tensor([i[0], i[1]]) + 1, torch.FloatTensor([v[0]])
r = torch.tensor_split(a, i.sort().values)
r = a.tensor_split(i.sort().values)
r = np.asarray(a).sum(), np.from_dlpack(v).copy(), f"{v[0]:.3f}", str(a)
v.numpy()[0] = 5; r = v * 2
p = v.numpy(); v += a[0]; r = torch.tensor(p)
torch.from_numpy(v.numpy()).add_(a[0]); r = v * 2
p = WEIGHT.numpy().copy(); t = torch.from_numpy(p); p[0] = 9; t += a; r = p.sum(), t
r = ThreadPoolExecutor(1).submit(lambda: a * 2).result() + 1
with torch.inference_mode(): r = torch.where(a > 0), bool(v[0] > 0), v[0].item()
r = torch.cond(a.sum() > 0, lambda x: x + 1, lambda x: x - 1, (a,))
(a * 1).data_ptr(); v.apply_(lambda x: x * 2); r = v + 1
r = kernel(a)[1] + 1
r = kernel(a)
p = nn.utils.rnn.pack_padded_sequence(a[:3], i + 1, True, False); r = nn.utils.rnn.pad_packed_sequence(p)
f = io.BytesIO(); torch.save(a * 2, f); f.seek(0); r = torch.load(f)
"""


def program(line):
    namespace = dict(globals())
    exec(f"def fn(a, v, i):\n    r = None\n    {line}\n    return r", namespace)
    return namespace["fn"]


def inputs():
    return torch.randn(4, 4), torch.randn(4), torch.randint(0, 4, (3,))


@pytest.mark.parametrize("line", REPLAYED.strip().splitlines())
def test_replays(line):
    check_against_eager(program(line), inputs)


@pytest.mark.parametrize("line", MAY_REFUSE.strip().splitlines())
def test_is_right_or_refuses(line):
    check_against_eager(program(line), inputs, may_refuse=True)
