from playwright.sync_api import expect

CONNECT = """
table = np.arange(10.0)

def look_up(table, ids):
    rows = table[ids]
    return rows * 2

cluster = jv.rpc.connect(workers=2, threads=1, timeout=120)
remote = cluster.deploy(jv.trace(look_up, (table, np.array([1, 2]))))
cluster
"""

WORK = """
import pathlib, time
remote.map([(table, np.array([n % 10, 2])) for n in range(40)])
remote.submit((table, np.array([1, 99]))).exception()
while not pathlib.Path("cluster-seen").exists():
    time.sleep(0.05)
"""

PENDING = """
from tests.rpc.models import busy
held = busy(cluster.client)
held.__enter__()
waiting = remote.submit((table, np.array([1, 2])))
"""


def test_calls_arrive_live_and_a_failed_one_leads_to_its_line(lab, notebook):
    view = notebook.run(CONNECT)
    expect(view.locator(".jv-lane")).to_have_count(2)

    notebook.start(notebook.add(WORK))
    expect(view.get_by_role("button", name="40 done")).to_be_visible()
    expect(view.get_by_role("button", name="1 failed")).to_be_visible()
    (lab.files / "cluster-seen").touch()
    notebook.finish()

    view.locator(".jv-bars.jv-bad").click()
    details = view.locator(".jv-call")
    expect(details).to_contain_text("look_up.forward")
    expect(details).to_contain_text("numpy int64[2]")
    expect(details.locator(".jv-marked")).to_contain_text("rows = table[ids]")
    notebook.wait_until("jv.show(cluster).selection == [40]")

    view.locator("tr[data-call='39']").click()
    expect(details).to_contain_text("[numpy float64[2]]")

    notebook.run(PENDING)
    view.get_by_role("button", name="Cancel", exact=True).click()
    notebook.wait_until("waiting.cancelled()")
    notebook.run("held.__exit__(None, None, None)\ncluster.close()")
    expect(view.locator(".jv-toolbar")).to_contain_text("closed")


ENDLESS = "import itertools\nremote.map(itertools.repeat((table, np.array([1, 2]))))"
GATED = """
import os, time

def slow_loader():
    while not os.path.exists({gate!r}):
        time.sleep(0.05)
    yield table, np.array([1, 2])

remote.map(slow_loader());
"""


def test_cancel_stops_a_map_in_the_middle_of_its_cell(lab, notebook):
    view = notebook.run(CONNECT)
    cancel = view.get_by_role("button", name="Cancel", exact=True)
    endless = notebook.add(ENDLESS)
    notebook.start(endless)
    cancel.click()
    expect(notebook.cell(endless)).to_contain_text("was cancelled at sample")
    expect(cancel).to_be_hidden()

    notebook.run("remote.map([(table, np.array([1, 2])), (table, np.arange(3))])", raises=True)
    expect(view.get_by_role("button", name="1 failed")).to_be_visible()
    expect(view.locator(".jv-call header")).to_contain_text("sample 1")
    expect(view.locator(".jv-call")).to_contain_text("Refused before it was sent")

    # A host with no control channel can only wait its turn.
    notebook.page.evaluate("delete globalThis.jitvizRequestNow")
    plain = notebook.run("cluster")
    gate = lab.files / f"{notebook.path.stem}.gate"
    notebook.start(notebook.add(GATED.format(gate=gate.name)))
    plain.get_by_role("button", name="Cancel", exact=True).click()
    expect(plain.get_by_role("status")).to_contain_text("Waiting for the notebook's kernel")
    gate.touch()
    expect(plain.get_by_role("status")).to_be_hidden()
    notebook.run("cluster.close()")
