"""The server extension gives out only what the file browser does."""

import json
import urllib.error
import urllib.parse
import urllib.request

import numpy as np
import pytest
import torch

import jitviz as jv


def ask(lab, endpoint, path, *, signed_in=True):
    url = f"{lab.address}/jitviz/{endpoint}?{urllib.parse.urlencode({'path': path})}"
    headers = {"Authorization": f"token {lab.token}"} if signed_in else {}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        reply = opener.open(urllib.request.Request(url, headers=headers))
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, json.load(reply)


def test_only_served_files_are_read_and_located(lab, tmp_path):
    trace = jv.trace(np.sin, np.ones(2))
    inside, hidden, outside = lab.files / "100% in.jvt", lab.files / ".in.jvt", tmp_path / "out.jvt"
    for path in (inside, hidden, outside, lab.files.parent / "above.jvt"):
        trace.save(path)
    (lab.files / "linked").symlink_to(tmp_path)

    for path in (inside.name, "linked/out.jvt"):
        assert ask(lab, "view", path)[1]["kind"] == "trace"
        assert ask(lab, "locate", lab.files / path) == (200, {"path": path})
    for path in (hidden.name, outside, "../above.jvt", "linked", "missing.jvt"):
        status, reply = ask(lab, "view", path)
        assert status == 404
        assert reply["message"].startswith(f"{path} is not among")
        assert ask(lab, "locate", path) == (200, {"path": None})
    for endpoint in ("view", "locate"):
        assert ask(lab, endpoint, inside.name, signed_in=False)[0] == 403


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_format_with_pickles_is_refused_under_any_name(lab):
    torch.jit.trace(torch.nn.ReLU(), torch.ones(2)).save(lab.files / "script.onnx")

    status, reply = ask(lab, "view", "script.onnx")

    assert status == 422
    assert reply["message"].startswith("script.onnx is a TorchScript module")
