"""`jitviz compare`."""

import numpy as np
import onnx.parser
import pytest
import torch

import jitviz as jv
from jitviz import cli

X = np.random.default_rng(0).normal(size=(4, 16)).astype(np.float32)


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def command(*words):
        code = cli.main(["compare", *words])
        printed = capsys.readouterr()
        assert bool(printed.err) == (code == 2) != bool(printed.out)
        return code, printed.out + printed.err

    return command


def traced(scale):
    return jv.trace(lambda x: np.tanh(np.exp(x) * scale), X)


def save_onnx(name, scale, dtype="float"):
    text = f"""
        <ir_version: 9, opset_import: ["" : 18]>
        model ({dtype}[N, 16] x) => (float[N, 16] y) <float scale = {{{scale}}}> {{
            cast = Cast <to = 1> (x)
            grown = Exp(cast)
            scaled = Mul(grown, scale)
            y = Tanh(scaled)
        }}"""
    onnx.save(onnx.parser.parse_model(text), name)


def test_two_traces(compare):
    traced(0.5).save("a.jvt")
    traced(0.51).save("b.jvt")
    assert compare("a.jvt", "a.jvt")[0] == 0
    assert compare("a.jvt", "b.jvt", "--rtol", "0.1")[0] == 0
    code, text = compare("a.jvt", "b.jvt")
    assert code == 1 and "In b.jvt: numpy.multiply" in text
    assert text.count("np.exp(x) * scale") == 2


def test_reference_files_on_either_side(compare):
    jv.testing.assert_matches(traced(0.5), "reference.jvt", update=True)
    jv.testing.assert_matches(traced(0.6), "other.jvt", update=True)
    traced(0.5).save("a.jvt")
    assert compare("reference.jvt", "a.jvt")[0] == compare("a.jvt", "reference.jvt")[0] == 0
    code, text = compare("reference.jvt", "other.jvt")
    assert code == 1 and "In other.jvt: numpy.multiply" in text
    save_onnx("a.onnx", 0.5)
    np.save("x.npy", X)
    assert compare("reference.jvt", "a.onnx", "--sample", "x.npy")[0] == 0
    code, text = compare("reference.jvt", "a.onnx")
    assert code == 2 and "--sample" in text


@pytest.mark.front_end
def test_a_reference_file_opens_in_the_viewer(tmp_path):
    jv.testing.assert_matches(traced(0.5), tmp_path / "reference.jvt", update=True)
    page = tmp_path / "page.html"
    assert cli.main(["view", str(tmp_path / "reference.jvt"), "-o", str(page)]) == 0
    assert "reference.jvt" in page.read_text(encoding="utf-8")


def test_where_onnx_files_get_their_inputs(compare):
    save_onnx("a.onnx", 0.5)
    save_onnx("b.onnx", 0.6)
    traced(0.5).save("a.jvt")
    np.savez("x.npz", x=X.astype(np.float64))
    for words, expected, source in [
        (("a.onnx", "a.onnx"), 0, "a seeded random sample"),
        (("a.onnx", "b.onnx"), 1, "a seeded random sample"),
        (("a.onnx", "b.onnx", "--sample", "x.npz"), 1, "x.npz"),
        (("a.onnx", "a.jvt"), 0, "the inputs of a.jvt"),
        (("a.jvt", "b.onnx"), 1, "the inputs of a.jvt"),
    ]:
        code, text = compare(*words)
        assert code == expected and f"on {source}" in text, text


def test_an_exported_program_gives_its_example_or_takes_the_others_input(compare):
    class Model(torch.nn.Module):
        def forward(self, x):
            return (x.exp() * 0.5).tanh()

    torch.export.save(torch.export.export(Model(), (torch.from_numpy(X + 1),)), "a.pt2")
    save_onnx("a.onnx", 0.5)
    traced(0.5).save("a.jvt")
    assert compare("a.onnx", "a.pt2", "--trust")[0] == 0
    assert compare("a.pt2", "a.jvt", "--trust")[0] == 0
    code, text = compare("a.pt2", "a.jvt")
    assert code == 2 and "--trust" in text


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("a.jvt missing.jvt", "missing.jvt"),
        ("a.jvt small.jvt", "without its weights"),
        ("a.jvt a.jvt --rtol -1", "rtol"),
        ("a.jvt a.jvt --sample short.npy", "does not apply"),
        ("ids.onnx ids.onnx", "cannot be made up"),
        ("a.onnx a.onnx --sample short.npy", "a.onnx cannot run on short.npy"),
        ("a.onnx a.onnx --sample two.npz", "it takes x, and was given p, q"),
        ("a.onnx a.onnx --sample a.jvt", "not a .npy or .npz"),
    ],
)
def test_what_cannot_be_compared(compare, words, cause):
    traced(0.5).save("a.jvt")
    traced(0.5).save("small.jvt", weights=False)
    save_onnx("a.onnx", 0.5)
    save_onnx("ids.onnx", 0.5, "int64")
    np.save("short.npy", X[:, :3])
    np.savez("two.npz", p=X, q=X)
    code, text = compare(*words.split())
    assert code == 2 and cause in text and text.count("\n") == 1
