"""Moving a trie's cursor as ops are recorded."""

import warnings
from functools import lru_cache
from types import CodeType, FrameType

from jitviz.capture.frames import outwards
from jitviz.errors import JitvizWarning
from jitviz.ir import Frame, Origin, SourceFile, Stack
from jitviz.ir.files import OWN_FOLDER, origin_of, source_file
from jitviz.ir.timed import path_of
from jitviz.trie.cache import THREAD, TrieCache, TrieNode
from jitviz.trie.op import Key, TrieOp

MARK_HINT = (
    "Call jv.mark_step() at the end of each step. In jv.watch you can instead loop over "
    "w.each(loader), or pass step=optimizer or step=model."
)


class Walker:
    """Walks a thread's own cache. A watch's walker also keeps track of steps."""

    floats_are_data = True

    def __init__(self, cache: TrieCache) -> None:
        self.cache = cache

    def make_room(self) -> None:
        """Call before building a key: a step that fills the trie goes on from the root."""
        cache = self.cache
        if cache._is_full():
            cache._rewind()
            message = f"a step ran more ops than the trie's limit of {cache.limit:,}. {MARK_HINT}"
            warnings.warn(f"jitviz: {message}", JitvizWarning, stacklevel=1)

    def find(self, key: Key, floats: list[float]) -> TrieNode | None:
        """On a hit, move to the node and return it. `floats` are the op's scalar inputs."""
        node = self.cache._current._children.get(key)
        if node is not None:
            self.cache._hit(node)
        return node

    def add(self, op: TrieOp, frame: FrameType | None) -> None:
        op.stack = stack_from(frame)
        self.cache.insert(op)

    def note_read(self, frame: FrameType | None) -> None:
        """Python is reading a lazy array's data."""


def current_walker() -> Walker:
    return THREAD.steppers[-1] if THREAD.steppers else Walker(THREAD.own)


def stack_from(frame: FrameType | None) -> Stack | None:
    """The frames from `frame` out to the first that is the user's."""
    frames = []
    for outer in outwards(frame):
        code = outer.f_code
        if not code.co_filename.startswith(OWN_FOLDER):
            frames.append(frame_at(code, outer.f_lineno or 0))
            if origin_of(code.co_filename) is Origin.USER:
                break
    stack = None
    for item in reversed(frames):
        stack = Stack(item, stack)
    return stack


def frame_at(code: CodeType, line: int) -> Frame:
    return Frame(_source_of(path_of(code), code), line, code.co_name)


@lru_cache(maxsize=256)
def _source_of(path: str, code: CodeType) -> SourceFile:
    # Keyed by the code too, so that a file is read again once it was edited and reloaded.
    return source_file(path)
