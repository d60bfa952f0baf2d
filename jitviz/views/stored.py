"""Views without a kernel: the data in a notebook's output, and offline pages."""

import gzip
from base64 import b64encode
from html import escape
from pathlib import Path
from string import Template

import msgspec

from jitviz.errors import JitvizError
from jitviz.views.feed import Data, Feed

STORED_MIME = "application/vnd.jitviz.view+json"
STORED_VERSION = 2
# What one output may add to a notebook file, less room for its text and keys.
OUTPUT_BYTES = 195_000
PICTURE_BYTES = 70_000

_FOLDER = Path(__file__).parent


def front_end(name: str) -> str:
    try:
        return (_FOLDER / "static" / name).read_text(encoding="utf-8")
    except FileNotFoundError:
        raise JitvizError("jitviz's front end is not built: run `make setup`") from None


def pack(kind: str, snapshot: Data) -> Data:
    packed = gzip.compress(msgspec.json.encode(snapshot), compresslevel=6, mtime=0)
    return {"version": STORED_VERSION, "kind": kind, "data": b64encode(packed).decode("ascii")}


def static_output(feed: Feed) -> Data:
    """The parts of a MIME bundle that outlive the kernel, within `OUTPUT_BYTES`."""
    output: Data = {"text/plain": feed.summary()}
    room = OUTPUT_BYTES
    try:
        picture = feed.picture()
    except Exception as error:  # the view itself is worth more than its picture
        picture = None
        output["text/plain"] += f"\nNo picture could be drawn: {error!r}"
    if picture:
        # A notebook file spends a dozen bytes on each line of a string.
        picture = picture.replace("\n", " ")
        size = len(msgspec.json.encode(picture))
        if size <= PICTURE_BYTES:
            output["image/svg+xml"] = picture
            room -= size
    for read in (feed.stored, feed.overview):
        snapshot = read()
        if snapshot is not None and len((stored := pack(feed.kind, snapshot))["data"]) <= room:
            output[STORED_MIME] = stored
            break
    return output


def page(feed: Feed, title: str) -> str:
    """One HTML page that holds the whole view and loads nothing."""
    return page_of(pack(feed.kind, feed.read()[0]), title)


def page_of(stored: Data, title: str) -> str:
    template = Template((_FOLDER / "page.html").read_text(encoding="utf-8"))
    return template.substitute(
        title=escape(title),
        stored=msgspec.json.encode(stored).decode(),
        views=b64encode(front_end("views.js").encode()).decode("ascii"),
    )
