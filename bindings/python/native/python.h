// Calls between Python and C++, through CPython's stable ABI. nanobind reaches that ABI on Python
// 3.10 only through a second package, which every user would have to install.
#pragma once

#include <Python.h>

#include <memory>
#include <utility>
#include <vector>

#include "errors.h"

namespace flashway::python {

/// Python's own exception is already set.
struct PythonError : std::exception {};

struct DropReference {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Object = std::unique_ptr<PyObject, DropReference>;

/// Takes the new reference that a function of Python has returned.
inline Object owned(PyObject* object) {
  if (object == nullptr) throw PythonError();
  return Object(object);
}

/// Reads an argument of the type T, which may borrow from the object.
template <class T>
T from_python(PyObject* object) {
  if constexpr (std::integral<T>) {
    int overflow = 0;
    const Index number = PyLong_AsLongLongAndOverflow(object, &overflow);
    detail::require(overflow == 0, "a size, an offset or an id is no 64-bit integer");
    if (number == -1 && PyErr_Occurred() != nullptr) throw PythonError();
    return static_cast<T>(number);
  } else if constexpr (std::floating_point<T>) {
    const double real = PyFloat_AsDouble(object);
    if (real == -1 && PyErr_Occurred() != nullptr) throw PythonError();
    return real;
  } else if constexpr (std::same_as<T, PyObject*>) {
    return object;
  } else {
    const Object items = owned(PySequence_Tuple(object));
    T values(detail::to_size(PyTuple_Size(items.get())));
    for (Index i = 0; auto& value : values)
      value = from_python<typename T::value_type>(PyTuple_GetItem(items.get(), i++));
    return values;
  }
}

inline PyObject* to_python(Object object) { return object.release(); }
inline PyObject* to_python(Index number) { return PyLong_FromLongLong(number); }
inline PyObject* to_python(double real) { return PyFloat_FromDouble(real); }
inline PyObject* to_python(const char* text) { return PyUnicode_FromString(text); }

inline Object bytes_of(const void* data, Index size) {
  return owned(PyBytes_FromStringAndSize(static_cast<const char*>(data), size));
}

/// Lets other threads run Python meanwhile, so the work may touch no Python object.
template <class Work>
auto without_gil(const Work& work) {
  const std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> saved(PyEval_SaveThread(),
                                                                       PyEval_RestoreThread);
  return work();
}

inline PyObject* cache_full_error = nullptr;

template <class Result, class... Arguments>
PyObject* call(Result (*function)(Arguments...), PyObject* const* given, Index count) {
  PyObject* result = nullptr;
  const flashway_status status = guarded([&] {
    detail::require(count == sizeof...(Arguments), "a native function got ", count, " arguments");
    const auto run = [&]<std::size_t... Place>(std::index_sequence<Place...> /*all*/) {
      return function(from_python<std::decay_t<Arguments>>(given[Place])...);
    };
    if constexpr (std::is_void_v<Result>) {
      run(std::index_sequence_for<Arguments...>());
      result = Py_NewRef(Py_None);
    } else {
      result = to_python(run(std::index_sequence_for<Arguments...>()));
    }
  });
  if (status == FLASHWAY_OK || PyErr_Occurred() != nullptr) return result;
  PyErr_SetString(status == FLASHWAY_INVALID_ARGUMENT ? PyExc_ValueError
                  : status == FLASHWAY_OUT_OF_MEMORY  ? PyExc_MemoryError
                  : status == FLASHWAY_CACHE_FULL     ? cache_full_error
                                                      : PyExc_RuntimeError,
                  c::last_error.data());
  return nullptr;
}

/// A row of a module's table. The function's parameters say how its arguments are read.
template <auto Function>
PyMethodDef method(const char* name) {
  const auto entry = +[](PyObject* /*module*/, PyObject* const* given, Py_ssize_t count) {
    return call(Function, given, count);
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(entry)), METH_FASTCALL,
          nullptr};
}

}  // namespace flashway::python
