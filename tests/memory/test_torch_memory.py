"""PyTorch's buffers, against its own profiler on the same code with no trace."""

import copy
import gc
from functools import partial
from itertools import accumulate

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import jitviz as jv

MB = 10**6


def profiled_peak(run):
    gc.collect()
    if (device := torch.get_default_device()).type != "cpu":
        allocator = torch.get_device_module(device)
        allocator.reset_peak_memory_stats()
        before = allocator.memory_allocated()
        run()
        return allocator.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.nbytes()]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))


def floats(megabytes, **options):
    return torch.ones(megabytes * MB // 4, **options)


def by_role(frame):
    return frame.groupby("role").bytes.sum().to_dict()


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self, reentrant=None, words=200, width=64):
        super().__init__()
        self.embed, self.head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
        self.head.weight = self.embed.weight
        self.blocks = nn.ModuleList(Block(width) for _ in range(4))
        self.reentrant = reentrant

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            plain = self.reentrant is None
            x = block(x) if plain else checkpoint(block, x, use_reentrant=self.reentrant)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), ids.flatten())


def training(model, ids, warm=False, **options):
    optimiser = torch.optim.AdamW(model.parameters(), **options)

    def step():
        loss = model(ids)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    if warm:
        step()
    return step


def made_step(reentrant=None, batch=16, **options):
    torch.manual_seed(0)
    return training(Model(reentrant), torch.randint(200, (batch, 32)), **options)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(
    "options", [{}, {"warm": True}, {"batch": 1}, {"batch": 1, "foreach": True}], ids=str
)
def test_the_peak_of_a_training_step_is_the_profilers(reentrant, options):
    expected = profiled_peak(made_step(reentrant, **options))
    memory = jv.trace(made_step(reentrant, **options)).memory()
    assert memory.peak == pytest.approx(expected, rel=0.02)
    frame = memory.to_frame()
    assert frame[frame.at_peak].bytes.sum() == memory.peak


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_peak_of_a_llama_step_is_the_profilers(checkpointing):
    from transformers import LlamaConfig, LlamaForCausalLM

    def made():
        torch.manual_seed(0)
        sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4}
        config = LlamaConfig(vocab_size=500, num_hidden_layers=3, use_cache=False, **sizes)
        model = LlamaForCausalLM(config).train()
        if checkpointing:
            model.gradient_checkpointing_enable()
        optimiser, ids = torch.optim.AdamW(model.parameters()), torch.randint(500, (8, 48))

        def step():
            model(ids, labels=ids).loss.backward()
            optimiser.step()

        return step

    assert jv.trace(made()).memory().peak == pytest.approx(profiled_peak(made()), rel=0.02)


def fan_out(x):
    (x * 2).sum().add((x * 3).sum()).add((x * 4).sum()).backward()


def gathered(x):
    x.gather(0, torch.tensor([1, 5])).sum().backward()


def indexed(x):
    x[torch.tensor([1, 5])].sum().backward()


def squared(x):
    (x * x).sum().backward()


def resized(x):
    out = torch.empty(0)
    torch.add(x.detach(), 1, out=out)
    out.resize_(3 * len(x))
    return torch.empty_strided((10, 10), (10_000, 1))


def several_outputs(x):
    values, _ = x.detach().view(-1, 2).max(1)
    head = (x.detach() * 2)[:1]
    return values + head


def lent_to_numpy(x):
    total = (x.detach() * 2).numpy().sum()
    return x.detach() * float(total)


class Helper:
    def twice(self, y):
        y = y + 1
        z = y + 1
        return z + 1


def in_a_method(x):
    return Helper().twice(x.detach() * 2)


@pytest.mark.parametrize(
    "program",
    [fan_out, gathered, indexed, squared, resized, several_outputs, lent_to_numpy, in_a_method],
)
def test_tracing_does_not_change_the_peak(program):
    expected = profiled_peak(partial(program, floats(1, requires_grad=True)))
    traced = jv.trace(program, floats(1, requires_grad=True), stats=True, keep="*")
    assert traced.memory().peak == pytest.approx(expected, rel=0.01)


def test_a_storage_that_no_op_made_counts(tmp_path):
    layer, x = nn.Linear(500, 500, bias=False), torch.ones(500, 500)
    torch.save(x, tmp_path / "x.pt")

    def copied():
        return copy.deepcopy(layer)(x).detach()

    def loaded():
        return torch.load(tmp_path / "x.pt") + x

    for program, resident in [(copied, 2 * MB), (loaded, MB)]:
        memory = jv.trace(program).memory()
        assert memory.peak == pytest.approx(profiled_peak(program), rel=0.01)
        assert memory.resident == resident


def test_a_block_does_not_hold_its_variables():
    layer = nn.Identity()
    with jv.tracing() as traced:
        first = floats(2)
        second = nn.Sequential(layer, nn.ReLU())(first)
        del first, second
        last = floats(3)
    assert traced.memory().peak == 4 * MB
    assert by_role(traced.memory().to_frame())["result"] == last.nbytes


@pytest.mark.parametrize("warm", [False, True])
def test_roles_in_a_training_step(warm):
    model, ids = Model(), torch.zeros(16, 32, dtype=torch.int64)
    weights = sum(weight.nbytes for weight in model.parameters())
    state = 2 * weights + 4 * len(list(model.parameters()))
    memory = jv.trace(training(model, ids, warm)).memory()
    frame = memory.to_frame()
    sizes = by_role(frame)
    assert (sizes["weight"], sizes["input"], sizes["result"]) == (weights, ids.nbytes, 4)
    assert sizes["optimiser state"] == state
    assert memory.resident == weights + ids.nbytes + warm * state
    assert sizes["gradient"] > weights


@pytest.mark.parametrize("backward", [False, True])
def test_what_is_saved_is_what_autograds_hooks_see(backward):
    model, ids, seen = Model(), torch.zeros(4, 32, dtype=torch.int64), {}

    def pack(tensor):
        seen[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(pack, print):
        model(ids)
    for found in (ids, *model.parameters()):
        seen.pop(found.data_ptr(), None)
    traced = jv.trace(lambda: model(ids).backward() if backward else model(ids))
    expected = sum(storage.nbytes() for storage in seen.values())
    assert by_role(traced.memory().to_frame())["saved for backward"] == expected
    with torch.no_grad():
        assert "saved for backward" not in by_role(jv.trace(model, ids).memory().to_frame())


def test_sparse_and_quantised_tensors_count_their_storages():
    def program(x):
        sparse = x.to_sparse()
        return sparse, sparse.values(), torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)

    assert jv.trace(program, torch.eye(100)).memory().peak == 100 * (2 * 8 + 4) + 100 * 100


def test_weights_that_a_block_makes_are_weights():
    with jv.tracing() as traced:
        layer = nn.Linear(100, 10, bias=False)
    assert by_role(traced.memory().to_frame()) == {"weight": layer.weight.nbytes}


def test_advice_names_the_scopes_that_save_most():
    memory = jv.trace(made_step()).memory()
    first = next(item for item in memory.advice if item.kind == "saved")
    frame = memory.to_frame()
    saved = frame[(frame.role == "saved for backward") & frame.scope.str.contains("blocks")]
    assert first.scope.endswith("blocks.*") and first.bytes == saved.bytes.sum()
    assert 0 < memory.peak - jv.trace(made_step(False)).memory().peak <= first.saves


def test_advice_says_when_no_backward_pass_read_what_was_saved():
    model, ids = Model(), torch.zeros(16, 32, dtype=torch.int64)
    hoarded = jv.trace(lambda: [model(ids) for _ in range(3)]).memory()
    assert "No backward pass read it" in hoarded.advice[0].text
    assert "No backward pass" not in repr(jv.trace(lambda: model(ids).backward()).memory())


def test_a_run_that_ran_out_of_memory_says_what_it_asked_for():
    def program(x):
        hidden = (x * 2).sin()
        return hidden, torch.empty(2**60, dtype=torch.uint8)

    with pytest.raises(RuntimeError, match="allocate"):
        jv.trace(program, floats(1, requires_grad=True))
    memory = jv.last_trace().memory()
    assert (memory.requested, memory.peak) == (2**60, 2 * MB)
    assert by_role(memory.to_frame())["saved for backward"] == MB
    assert "asked for 1.15 EB, with 3 MB alive" in repr(memory)


def test_devices_are_told_apart():
    traced = jv.trace(lambda: (floats(1), floats(3, device="meta")))
    assert traced.memory().devices == ["meta", "cpu"]
    assert [traced.memory(device).peak for device in (None, "cpu", "meta")] == [4 * MB, MB, 3 * MB]
    with pytest.raises(ValueError, match="no buffer on 'cuda:0': it used cpu, meta"):
        traced.memory("cuda:0")


def test_the_meta_device_gives_the_figures_of_the_cpu():
    with torch.device("meta"):
        model, ids = Model(), torch.zeros(16, 32, dtype=torch.int64)
    on_meta, on_cpu = jv.trace(training(model, ids)).memory(), jv.trace(made_step()).memory()
    assert on_meta.peak == pytest.approx(on_cpu.peak, rel=0.001)
    assert on_meta.resident == on_cpu.resident
    assert "attention" in repr(on_meta) and "attention" not in repr(on_cpu)


@pytest.mark.slow
def test_a_step_of_seven_billion_parameters_on_the_meta_device():
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(use_cache=False))
        ids = torch.zeros(1, 512, dtype=torch.int64)
    optimiser = torch.optim.AdamW(model.parameters())
    mask = torch.zeros(1, 1, 512, 512, device="meta")  # given none, transformers reads positions

    def step():
        model(ids, attention_mask=mask, labels=ids).loss.backward()
        optimiser.step()

    memory = jv.trace(step).memory("meta")
    weights = sum(weight.nbytes for weight in model.parameters())
    sizes = by_role(memory.to_frame().query("at_peak"))
    assert weights > 26e9 and memory.resident == pytest.approx(weights, rel=0.001)
    assert (sizes["gradient"], sizes["optimiser state"]) == (weights, 2 * weights)
