// `Gate` of jitviz/speedups/_native.pyi. A profile hook hears of a function's call, but not of
// this.
#pragma once

#include "python.h"

namespace gate {

// It is no container to the collector, since only modules hold one.
struct Object {
    PyObject_HEAD PyObject *function, *classes;
};

PyObject *create(PyTypeObject *cls, PyObject *args, PyObject *) {
    return answer([&] {
        Ref function = part(args, 0), classes = Ref::made(PySequence_Tuple(part(args, 1)));
        Ref made = Ref::made(PyType_GenericAlloc(cls, 0));
        reinterpret_cast<Object *>(raw(made))->function = function.release();
        reinterpret_cast<Object *>(raw(made))->classes = classes.release();
        return made;
    });
}

void destroy(PyObject *object) {
    PyObject *cls = class_of(object);
    Py_DECREF(reinterpret_cast<Object *>(object)->function);
    Py_DECREF(reinterpret_cast<Object *>(object)->classes);
    PyObject_Free(object);
    Py_DECREF(cls);
}

PyObject *pass(PyObject *object, PyObject *args, PyObject *kwargs) {
    return answer([&] {
        auto *gate = reinterpret_cast<Object *>(object);
        for (Py_ssize_t at = 0, count = length(gate->classes); at < count; ++at) {
            if (part(gate->classes, at) != class_of(part(args, 0))) continue;
            return Ref::made(PyObject_Call(gate->function, args, kwargs));
        }
        return Ref(part(args, 0));
    });
}

PyType_Slot SLOTS[] = {
    {Py_tp_new, reinterpret_cast<void *>(create)},
    {Py_tp_dealloc, reinterpret_cast<void *>(destroy)},
    {Py_tp_call, reinterpret_cast<void *>(pass)},
    {0, nullptr},
};

PyType_Spec SPEC = {"jitviz.speedups._native.Gate", sizeof(Object), 0, Py_TPFLAGS_DEFAULT, SLOTS};

} // namespace gate
