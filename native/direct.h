// Reaching slots and compiled functions without Python's look-ups, which cost more than the work.
//
// Each of these learns from a class's own definitions, and asks Python if they are not as expected.
#pragma once

#include "python.h"

#include <structmember.h>

template <class Slot> Slot slot_of(PyObject *cls, int which) {
    return reinterpret_cast<Slot>(PyType_GetSlot(reinterpret_cast<PyTypeObject *>(cls), which));
}

// The row that defines a class's attribute, if that is a descriptor of this kind.
template <class Row> Row *definition(PyObject *cls, PyObject *name, PyTypeObject *kind, int table) {
    if (!PyObject_HasAttr(cls, name)) return nullptr;
    Ref descriptor = Ref::made(PyObject_GetAttr(cls, name));
    if (Py_TYPE(raw(descriptor)) != kind) return nullptr;
    Ref definer = Ref::made(PyObject_GetAttrString(descriptor, "__objclass__"));
    for (Row *row = slot_of<Row *>(definer, table); row; ++row) {
        const char *text = *reinterpret_cast<const char **>(row); // each kind starts with its name
        if (!text) break;
        if (PyUnicode_CompareWithASCIIString(name, text) == 0) return row;
    }
    return nullptr;
}

// 0 unless the class keeps the attribute in a slot.
inline Py_ssize_t offset_of(PyObject *cls, PyObject *name) {
    auto *member = definition<PyMemberDef>(cls, name, &PyMemberDescr_Type, Py_tp_members);
    return member && member->type == T_OBJECT_EX ? member->offset : 0;
}

inline PyObject *&slot_at(PyObject *object, Py_ssize_t offset) {
    return *reinterpret_cast<PyObject **>(reinterpret_cast<char *>(object) + offset);
}

// What is known of an attribute in each of the first two classes that it was used on.
template <class Way> class Learnt : public Name {
  public:
    using Name::Name;

  protected:
    Way way_for(PyObject *object) {
        if (owners_[0] == class_of(object)) return ways_[0];
        return owners_[1] == class_of(object) ? ways_[1] : learn(class_of(object));
    }

    PyObject *owners_[2] = {};
    Way ways_[2] = {};

  private:
    Py_NO_INLINE Way learn(PyObject *cls) {
        if (owners_[1]) return Way();
        Way way = Way::of(cls, *this);
        int at = owners_[0] ? 1 : 0;
        ways_[at] = way;
        owners_[at] = Ref(cls).release();
        return way;
    }
};

struct Place {
    Py_ssize_t offset = 0;
    PyGetSetDef *getter = nullptr;

    static Place of(PyObject *cls, PyObject *name) {
        return {offset_of(cls, name),
                definition<PyGetSetDef>(cls, name, &PyGetSetDescr_Type, Py_tp_getset)};
    }
};

// An attribute that is a slot, or has a compiled getter.
class Field : public Learnt<Place> {
  public:
    using Learnt::Learnt;

    Ref of(PyObject *object) {
        PyObject *item = in_slot(object);
        return item ? Ref(item) : fetch(object);
    }

    bool is_true(PyObject *object) {
        PyObject *item = in_slot(object);
        return item ? truth(item) : truth(fetch(object));
    }

    void set(PyObject *object, Ref item) {
        Place place = way_for(object);
        if (place.offset) {
            PyObject *before = std::exchange(slot_at(object, place.offset), item.release());
            Py_XDECREF(before);
        } else if (place.getter && place.getter->set) {
            checked(place.getter->set(object, item, place.getter->closure));
        } else {
            Name::set(object, item);
        }
    }

  private:
    PyObject *in_slot(PyObject *object) {
        bool is_usual = owners_[0] == class_of(object) && ways_[0].offset;
        return is_usual ? slot_at(object, ways_[0].offset) : nullptr;
    }

    Py_NO_INLINE Ref fetch(PyObject *object) {
        Place place = way_for(object);
        if (place.getter) return Ref::made(place.getter->get(object, place.getter->closure));
        if (place.offset && slot_at(object, place.offset)) return slot_at(object, place.offset);
        return Name::of(object);
    }
};

struct Compiled {
    PyMethodDef *method = nullptr;

    static Compiled of(PyObject *cls, PyObject *name) {
        return {definition<PyMethodDef>(cls, name, &PyMethodDescr_Type, Py_tp_methods)};
    }
};

// A compiled method that is called with no arguments.
class Method : public Learnt<Compiled> {
  public:
    using Learnt::Learnt;

    Ref call(PyObject *object) {
        PyMethodDef *method = way_for(object).method;
        int flags = method ? method->ml_flags : 0;
        if (flags == METH_NOARGS) return Ref::made(method->ml_meth(object, nullptr));
        if (flags != (METH_VARARGS | METH_KEYWORDS)) return Name::call(object);
        auto untyped = reinterpret_cast<void (*)()>(method->ml_meth);
        return Ref::made(
            reinterpret_cast<PyCFunctionWithKeywords>(untyped)(object, tuple(), nullptr));
    }
};

// A compiled function of a module, with one argument or none.
class Function : public Global {
  public:
    using Global::Global;

    Ref operator()(PyObject *argument = nullptr) {
        PyObject *function = *this;
        if (!is_learnt_ && PyCFunction_Check(function)) {
            bool fits = PyCFunction_GetFlags(function) == (argument ? METH_O : METH_NOARGS);
            compiled_ = fits ? PyCFunction_GetFunction(function) : nullptr;
            self_ = PyCFunction_GetSelf(function);
        }
        is_learnt_ = true;
        if (compiled_) return Ref::made(compiled_(self_, argument));
        return argument ? call(function, argument) : Ref::made(PyObject_CallNoArgs(function));
    }

  private:
    PyCFunction compiled_ = nullptr;
    PyObject *self_ = nullptr;
    bool is_learnt_ = false;
};

// A class whose `__init__` does nothing more than its `__new__`.
class Class : public Global {
  public:
    using Global::Global;

    Ref operator()(PyObject *args) {
        PyObject *cls = *this;
        if (!new_) new_ = slot_of<newfunc>(cls, Py_tp_new);
        return Ref::made(new_(reinterpret_cast<PyTypeObject *>(cls), args, nullptr));
    }

  private:
    newfunc new_ = nullptr;
};

// A `msgspec.Struct` with this many fields, which are all given in order.
template <size_t COUNT> class Struct : public Global {
  public:
    using Global::Global;

    template <class... Items> Ref operator()(Items &&...items) {
        static_assert(sizeof...(items) == COUNT);
        PyObject *cls = *this, *fields[] = {raw(items)...};
        if (!offsets_[COUNT - 1]) learn(cls);
        Ref made = Ref::made(PyType_GenericAlloc(reinterpret_cast<PyTypeObject *>(cls), 0));
        for (size_t at = 0; at < COUNT; ++at)
            slot_at(made, offsets_[at]) = Ref(fields[at]).release();
        return made;
    }

  private:
    Py_NO_INLINE void learn(PyObject *cls) {
        Ref names = Ref::made(PyObject_GetAttrString(cls, "__struct_fields__"));
        for (size_t at = 0; at < COUNT; ++at) {
            if (length(names) != COUNT || !(offsets_[at] = offset_of(cls, part(names, at)))) {
                PyErr_Format(PyExc_TypeError, "the speedups were built for another %R", cls);
                unwind();
            }
        }
    }

    Py_ssize_t offsets_[COUNT] = {};
};
