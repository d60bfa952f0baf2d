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


def nothing_finite(scale):
    return lambda x: np.log(-abs(x)) * scale


@pytest.mark.parametrize(
    ("function", "other", "expected", "words"),
    [
        (lambda x: (x * 2, np.exp(x)), lambda x: x * 2, 1, "run's result[1]"),
        (lambda x: (x * 2, 3), lambda x: (x * 2, None), 1, "run's result[1]"),
        (lambda x: float(x.sum()), lambda x: float(x.sum()) + 1, 1, "returns the number"),
        (lambda x: (-x, "cat"), lambda x: (-x, "dog"), 1, "'cat'"),
        (lambda x: (-x, np.array(["a", "b"])), lambda x: (-x, np.array(["b", "a"])), 1, "'a'"),
        (lambda x: (-x, np.array(["a", "b"])), lambda x: (-x, np.array(["a", "b"])), 0, "agree"),
        (lambda x: (-x, {1}), lambda x: (-x, {2}), 2, "cannot be read"),
        (nothing_finite(2), nothing_finite(3), 2, "finite number"),
        (np.log, np.log, 0, "agree"),
        (lambda x: (x * 2)[x > 100], lambda x: (x * 3)[x > 100], 2, "finite number"),
        (lambda x: (-x, x[:0] * 2), lambda x: (-x, x[:0] * 2), 0, "agree"),
        (lambda x: x * 2, lambda x: (x * 2).T, 0, "transposed"),
    ],
)
def test_files_agree_only_if_every_result_does(compare, function, other, expected, words):
    with np.errstate(invalid="ignore"):
        jv.trace(function, X).save("a.jvt")
        jv.trace(other, X).save("b.jvt")
    for names in (("a.jvt", "b.jvt"), ("b.jvt", "a.jvt")):
        code, text = compare(*names)
        assert code == expected and words in text, text


def test_a_reference_file_of_nan_vouches_for_nothing(compare):
    with np.errstate(invalid="ignore"), pytest.warns(jv.JitvizWarning, match="NaN"):
        jv.testing.assert_matches(jv.trace(nothing_finite(2), X), "a.jvt", update=True)
        jv.trace(nothing_finite(3), X).save("b.jvt")
    assert compare("a.jvt", "b.jvt")[0] == 2


def test_other_inputs_are_named_though_the_results_agree(compare):
    jv.trace(lambda x: x.argmax(-1), X).save("a.jvt")
    jv.trace(lambda x: x.argmax(-1), X * 3).save("b.jvt")
    assert "The input x differs by 2." in compare("a.jvt", "b.jvt")[1]


def save_twins(text, *variants):
    header = '<ir_version: 9, opset_import: ["" : 19, "ai.onnx.ml" : 3]> model '
    for name, variant in zip(("a.onnx", "b.onnx"), variants, strict=True):
        onnx.save(onnx.parser.parse_model(header + text.replace("@", str(variant))), name)


SOFTMAX = "(float[N, T] x) => (float[N, T] y) <float s = {@}> { z = Mul(x, s) y = Softmax(z) }"
ARGMAX = """(float[1, 4] x) => (int64[1, 1] y) <float[4] s = {1, 1, 1, @}>
    { z = Mul(x, s) y = ArgMax <axis = 1> (z) }"""
ONE_ROW = """(float[N, 4] x) => (float[4] y) <int64[1] shape = {4}>
    { z = @(x) y = Reshape(z, shape) }"""
ZIP_MAP = """(float[N, 2] x) => (seq(map(int64, float)) p)
    { p = ai.onnx.ml.ZipMap <classlabels_int64s = [@]> (x) }"""


@pytest.mark.parametrize(
    ("text", "variants", "expected", "words"),
    [
        (SOFTMAX, (1.0, 8.0), 1, "x[2, 32]"),
        (ARGMAX, (1.0, 2.0), 2, "--sample"),
        (ARGMAX, (1.0, 1.0), 0, "agree"),
        (ONE_ROW, ("Exp", "Exp"), 0, "x[1, 4]"),
        ("(float[@] x) => (float[A, B] y) { y = Exp(x) }", ("N, 8", "3, T"), 0, "x[3, 8]"),
        (ZIP_MAP, ("0, 1", "0, 1"), 0, "agree"),
        (ZIP_MAP, ("0, 1", "1, 0"), 1, "returns the number"),
        (ZIP_MAP, ("0, 1", "5, 6"), 1, "returns the number"),
    ],
)
def test_onnx_files_on_a_random_sample(compare, text, variants, expected, words):
    save_twins(text, *variants)
    code, said = compare("a.onnx", "b.onnx")
    assert code == expected and words in said, said


def test_a_model_that_ran_on_a_larger_sample_first_is_compared_on_the_last(compare):
    text = "(float[N, 4] x) => (float[M] y) <int64[1] to = {@}> { z = Exp(x) y = Reshape(z, to) }"
    save_twins(text, -1, 4)
    assert compare("a.onnx", "b.onnx")[0] == 0


@pytest.mark.parametrize(
    ("dtype", "sample", "words"),
    [
        ("int8", [1, 257], "cannot hold"),
        ("uint8", [1, -1], "cannot hold"),
        ("float16", [1, 1e6], "cannot hold"),
        ("float", ["a", "b"], "was given <U1"),
        ("float", [1j, 2], "was given complex"),
    ],
)
def test_a_sample_that_does_not_fit_is_refused(compare, dtype, sample, words):
    save_twins(f"({dtype}[2] x) => ({dtype}[2] y) {{ y = @(x) }}", "Abs", "Identity")
    np.save("x.npy", sample)
    code, text = compare("a.onnx", "b.onnx", "--sample", "x.npy")
    assert code == 2 and words in text


def test_a_bfloat16_program_takes_a_float_input(compare):
    torch.export.save(
        torch.export.export(torch.nn.Tanh(), (torch.ones(4, 16).bfloat16(),)), "a.pt2"
    )
    jv.trace(lambda x: np.tanh(x), X).save("a.jvt")
    assert compare("a.jvt", "a.pt2", "--trust", "--rtol", "0.02")[0] == 0


def test_an_unforeseen_error_is_not_taken_for_a_difference(compare, monkeypatch):
    def run_out(*_):
        raise MemoryError

    monkeypatch.setattr("jitviz.file_comparison.compare_files", run_out)
    code, text = compare("a.jvt", "b.jvt")
    assert code == 2 and "MemoryError" in text
