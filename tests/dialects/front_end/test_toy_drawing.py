from xml.etree import ElementTree

import jitviz as jv
from jitviz.views.trace.feed import TraceFeed
from tests.dialects.toy_programs import Net, X


def test_a_third_library_is_drawn_with_its_own_categories_and_costs(tmp_path, grids_registered):
    trace = jv.trace(Net(), X)
    trace.to_svg(tmp_path / "net.svg", expand="*", layers=False)

    calls = {call["op"]: call for call in TraceFeed(trace).read()[0]["graph"]["calls"]}
    words = " ".join(ElementTree.parse(tmp_path / "net.svg").getroot().itertext())

    facts = {op: (call["category"], call["flops"]) for op, call in calls.items()}
    assert facts["grids.matmul"] == ("product", 16)
    assert facts["grids.squash"] == ("activation", 24)
    assert "squash" in words
    assert "head" in words
