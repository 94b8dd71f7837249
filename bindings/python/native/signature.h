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
  /// Returns the key and a list of the arrays and caches. The key is None for arguments that are
  /// too many, or may hold more than it can tell, such as a function or a subclass of Tensor.
  static Object of(PyObject* arguments) {
    Signature signature;
    const Object key = signature.add(arguments) ? bytes_of(signature.key_.data(), signature.size_)
                                                : Object(Py_NewRef(Py_None));
    return owned(PyTuple_Pack(2, key.get(), signature.leaves_.get()));
  }

 private:
  enum Kind { none, no, yes, real, integer, text, dict, other };

  /// In LEB128, since hashing the key takes time for each byte. Fails when the key is full.
  bool append(std::initializer_list<Index> numbers) {
    for (const Index number : numbers) {
      if (size_ + 10 > std::ssize(key_)) return false;
      auto rest = static_cast<std::uint64_t>(number);
      for (; rest >= 128; rest >>= 7) key_[detail::to_size(size_++)] = (rest & 127) | 128;
      key_[detail::to_size(size_++)] = rest & 127;
    }
    return true;
  }

  /// Each value comes with its kind, as True equals 1.0 and may yet be refused in its place.
  bool add(PyObject* object) {
    if (object == Py_None) return append({none});
    if (PyBool_Check(object)) return append({object == Py_True ? yes : no});
    if (PyFloat_CheckExact(object))
      return append({real, std::bit_cast<Index>(PyFloat_AsDouble(object))});
    if (PyLong_CheckExact(object)) {
      int overflow = 0;
      return append({integer, PyLong_AsLongLongAndOverflow(object, &overflow)}) && overflow == 0;
    }
    if (PyUnicode_CheckExact(object)) {
      Py_ssize_t size = 0;
      const char* const bytes = PyUnicode_AsUTF8AndSize(object, &size);
      if (bytes == nullptr) throw PythonError();
      if (!append({text, size}) || size_ + size > std::ssize(key_)) return false;
      size_ = std::copy_n(bytes, size, key_.begin() + size_) - key_.begin();
      return true;
    }
    if (PyDict_CheckExact(object)) {
      bool fits = append({dict, PyDict_Size(object)});
      PyObject *name = nullptr, *value = nullptr;
      for (Py_ssize_t place = 0; fits && PyDict_Next(object, &place, &name, &value) != 0;)
        fits = add(name) && add(value);
      return fits;
    }
    auto* const type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    if (!append({other, std::bit_cast<Index>(type)})) return false;
    if (type == tensor_type || type == parameter_type || type == numpy_array_type)
      return add_array(object) && add_leaf(object);
    if (PyCapsule_CheckExact(object)) return add_leaf(object);
    if (PyTuple_Check(object) || PyList_CheckExact(object)) {
      const Object items = owned(PySequence_Tuple(object));
      const Index count = PyTuple_Size(items.get());
      bool fits = append({count});
      for (Index i = 0; fits && i < count; ++i) fits = add(PyTuple_GetItem(items.get(), i));
      return fits;
    }
    return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(node_type)) != 0 &&
           add(owned(PyObject_GenericGetDict(object, nullptr)).get());
  }

  bool add_array(PyObject* object) {
    static PyObject* const requires_grad = PyUnicode_InternFromString("requires_grad");
    static PyObject* const is_neg = PyUnicode_InternFromString("is_neg");
    try {
      const auto [data, type, shape, strides, rank, is_tensor] = from_python<Array>(object);
      const auto flag = [](PyObject* answer) -> Index {
        return owned(answer).get() == Py_True ? 1 : 0;
      };
      return append({static_cast<Index>(type), rank, shape[0], shape[1], shape[2], shape[3],
                     strides[0], strides[1], strides[2], strides[3]}) &&
             (!is_tensor || append({flag(PyObject_GetAttr(object, requires_grad)),
                                    flag(PyObject_CallMethodObjArgs(object, is_neg, nullptr))}));
    } catch (const std::exception&) {  // The plan will name what is wrong with it.
      PyErr_Clear();
      return false;
    }
  }

  /// A leaf that is given twice is listed once, and the key tells where it first came.
  bool add_leaf(PyObject* object) {
    const Index count = PyList_Size(leaves_.get());
    Index place = 0;
    while (place < count && PyList_GetItem(leaves_.get(), place) != object) ++place;
    if (place == count && PyList_Append(leaves_.get(), object) != 0) throw PythonError();
    return append({place});
  }

  std::array<std::uint8_t, 2048> key_;
  Index size_ = 0;
  Object leaves_ = owned(PyList_New(0));
};

}  // namespace flashway::python
