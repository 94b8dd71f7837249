// The key under which flashway/_core/plans.py keeps a plan: all of some arguments but the arrays'
// addresses and values.
#pragma once

#include <algorithm>

#include "array_reader.h"

namespace flashway::python {

inline PyObject* node_type = nullptr;
inline PyObject* tensor_type = nullptr;
inline PyObject* parameter_type = nullptr;

class Signature {
 public:
  /// Returns the key and a list of the arrays and caches. The key is None for arguments that may
  /// hold more than it can tell, such as a function or a subclass of Tensor.
  static Object of(PyObject* arguments) {
    Signature signature;
    signature.key_.reserve(usual_key_bytes);
    const Object key = signature.add(arguments, deepest_nesting)
                           ? bytes_of(signature.key_.data(), std::ssize(signature.key_))
                           : Object(Py_NewRef(Py_None));
    return owned(PyTuple_Pack(2, key.get(), signature.leaves_.get()));
  }

 private:
  static constexpr int deepest_nesting = 32;
  static constexpr std::size_t usual_key_bytes = 1000;

  template <class... Parts>
  bool append(const Parts&... parts) {
    (key_.append(reinterpret_cast<const char*>(&parts), sizeof parts), ...);
    return true;
  }

  /// Each value comes with its type, as True equals 1.0 and may yet be refused in its place.
  bool add(PyObject* object, int depth) {
    auto* const type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    append(reinterpret_cast<std::uintptr_t>(type));
    if (object == Py_None || PyBool_Check(object)) return append(object == Py_True);
    if (PyFloat_CheckExact(object)) return append(PyFloat_AsDouble(object));
    if (PyLong_CheckExact(object)) {
      int overflow = 0;
      return append(PyLong_AsLongLongAndOverflow(object, &overflow)) && overflow == 0;
    }
    if (PyUnicode_CheckExact(object)) {
      Py_ssize_t size = 0;
      const char* text = PyUnicode_AsUTF8AndSize(object, &size);
      if (text == nullptr) throw PythonError();
      append(size);
      key_.append(text, detail::to_size(size));
      return true;
    }
    if (type == tensor_type || type == parameter_type || type == numpy_array_type)
      return add_array(object) && add_leaf(object);
    if (PyCapsule_CheckExact(object)) return add_leaf(object);
    return depth > 0 && add_members(object, depth - 1);
  }

  bool add_members(PyObject* object, int depth) {
    if (PyDict_CheckExact(object)) {
      append(PyDict_Size(object));
      PyObject *name = nullptr, *value = nullptr;
      for (Py_ssize_t place = 0; PyDict_Next(object, &place, &name, &value) != 0;) {
        if (!add(name, depth) || !add(value, depth)) return false;
      }
      return true;
    }
    if (PyTuple_Check(object) || PyList_CheckExact(object)) {
      const auto items = from_python<std::vector<PyObject*>>(object);
      return append(items.size()) &&
             std::ranges::all_of(items, [&](PyObject* item) { return add(item, depth); });
    }
    return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(node_type)) != 0 &&
           add(owned(PyObject_GenericGetDict(object, nullptr)).get(), depth);
  }

  bool add_array(PyObject* object) {
    try {
      const Array array = from_python<Array>(object);
      append(array.type, array.rank, array.shape, array.strides);
      if (!array.is_tensor) return true;
    } catch (const std::exception&) {  // The plan will name what is wrong with it.
      PyErr_Clear();
      return false;
    }
    static PyObject* const requires_grad = PyUnicode_InternFromString("requires_grad");
    static PyObject* const is_neg = PyUnicode_InternFromString("is_neg");
    return append(owned(PyObject_GetAttr(object, requires_grad)).get() == Py_True,
                  owned(PyObject_CallMethodObjArgs(object, is_neg, nullptr)).get() == Py_True);
  }

  /// A leaf that is given twice is listed once, and the key tells where it first came.
  bool add_leaf(PyObject* object) {
    const Index count = PyList_Size(leaves_.get());
    Index place = 0;
    while (place < count && PyList_GetItem(leaves_.get(), place) != object) ++place;
    if (place == count && PyList_Append(leaves_.get(), object) != 0) throw PythonError();
    return append(place);
  }

  std::string key_;
  Object leaves_ = owned(PyList_New(0));
};

}  // namespace flashway::python
