"""Prints a file's view, as a notebook would store it. The server extension runs this."""

import sys

import msgspec

from jitviz import container
from jitviz.errors import FormatError, JitvizError
from jitviz.importers import load
from jitviz.importers.detect import FileKind, kind_of_file
from jitviz.traces.file_format import FORMAT
from jitviz.traces.loading import from_container
from jitviz.views import feed_of, stored

_WITHOUT_PICKLES = (FileKind.TRACE, FileKind.DEBUG, FileKind.TRIE, FileKind.ONNX)


def main(path: str) -> int:
    try:
        kind = kind_of_file(path)
        if kind not in _WITHOUT_PICKLES:
            raise FormatError(f"{path} is {kind.value}, which opens only with jv.load in a kernel.")
        if kind is FileKind.TRACE:  # it runs nothing, so it needs no device and no PyTorch
            feed = feed_of(from_container(container.read(path, FORMAT)))
        else:  # without its weights, an ONNX model makes us open no other file
            feed = feed_of(load(path, weights=False) if kind is FileKind.ONNX else load(path))
        sys.stdout.buffer.write(msgspec.json.encode(stored.pack(feed.kind, feed.read()[0])))
    except JitvizError as error:
        # The server reports the last line, and a library may have left one open.
        print("\n" + " ".join(str(error).splitlines()), file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
