from weakref import WeakKeyDictionary

from jitviz.capture.interface import LibraryCapture
from jitviz.capture.patches import discard
from jitviz.capture.recorder import recording
from jitviz.ir import Kind
from tests.dialects import grids
from tests.dialects.toy.dialect import DIALECT


class GridCapture(LibraryCapture):
    def __init__(self, recorder):
        self._recorder = recorder
        self._values = WeakKeyDictionary()
        self._labels = WeakKeyDictionary()

    def start(self):
        self._recorder.cleanup.callback(discard, grids.hooks, self._run)
        grids.hooks.append(self._run)

    def enter(self, array, kind, label):
        output = (array, DIALECT.type_of(array), None)
        value = self._recorder.external(output, DIALECT.layout(array), kind, label)
        return value, self.bind(array, value)

    def known(self, array):
        return self._values.get(array)

    def bind(self, array, value):
        self._values[array] = value
        return array

    def name(self, array, label):
        self._labels[array] = label

    def value_of(self, array):
        if array in self._labels and array not in self._values:
            self.enter(array, Kind.CONSTANT, self._labels[array])
        return self.known(array)

    def _run(self, name, function, *args):
        if self._recorder not in recording():
            return function(*args)
        return self._recorder.call(f"grids.{name}", function, args)
