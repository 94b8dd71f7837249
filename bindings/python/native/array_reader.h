// Reads PyTorch's tensors through DLPack's C interface, and NumPy's arrays through the array
// interface, since NumPy's DLPack has no bfloat16 and in older releases no read-only arrays.
#pragma once

#include "array.h"
#include "python.h"

namespace flashway::python {

/// Null until PyTorch's frontend is imported.
inline const DLPackExchangeAPI* tensor_exchange = nullptr;
inline PyObject* numpy_array_type = nullptr;

inline Array sized_array(void* data, Type type, Index rank, const auto* shape,
                         const auto* strides) {
  require(rank <= 4, "an array has ", rank, " axes; expected at most 4");
  Array array{.data = static_cast<std::byte*>(data), .type = type, .rank = rank};
  std::copy_n(shape, rank, array.shape.end() - rank);
  std::copy_n(strides, rank, array.strides.end() - rank);
  return array;
}

inline Array read_tensor(PyObject* object) {
  DLTensor tensor;
  if (tensor_exchange->dltensor_from_py_object_no_sync(object, &tensor) != 0) throw PythonError();
  require(tensor.device.device_type == kDLCPU, "a tensor is not on the CPU");
  Array array = sized_array(static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
                            Type{type_code(tensor.dtype.code, tensor.dtype.bits)}, tensor.ndim,
                            tensor.shape, tensor.strides);
  array.is_tensor = true;
  return array;
}

inline Array read_numpy_array(PyObject* object) {
  // The start of NumPy's PyArrayInterface, and two of its flags.
  struct Interface {
    int two, rank;
    char kind;
    int item_bytes, flags;
    const Py_intptr_t *shape, *strides;
    void* data;
  };
  constexpr int aligned_and_native = 0x100 | 0x200;
  static PyObject* const name = PyUnicode_InternFromString("__array_struct__");
  const Object capsule = owned(PyObject_GetAttr(object, name));
  const auto& of = *static_cast<const Interface*>(PyCapsule_GetPointer(capsule.get(), nullptr));
  require((of.flags & aligned_and_native) == aligned_and_native,
          "an array's elements are not aligned to their size, or have another byte order");
  // Only a dtype's name tells bfloat16 from other types that NumPy does not define.
  const auto is_bfloat16 = [&] {
    const Object type = owned(PyObject_GetAttrString(object, "dtype"));
    const Object type_name = owned(PyObject_GetAttrString(type.get(), "name"));
    return PyUnicode_CompareWithASCIIString(type_name.get(), "bfloat16") == 0;
  };
  const int code = of.kind == 'f'   ? kDLFloat
                   : of.kind == 'i' ? kDLInt
                   : of.kind == 'u' ? kDLUInt
                   : of.kind == 'b' ? kDLBool
                   : is_bfloat16()  ? kDLBfloat
                                    : kDLOpaqueHandle;
  Array array =
      sized_array(of.data, Type{type_code(code, 8 * of.item_bytes)}, of.rank, of.shape, of.strides);
  const Index item_bytes = size_of(array.type);
  for (Index& stride : array.strides) stride /= item_bytes;
  return array;
}

/// For a NumPy array or a PyTorch tensor, whose memory the result borrows.
template <>
inline Array from_python<Array>(PyObject* object) {
  const bool is_numpy =
      tensor_exchange == nullptr ||
      PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(numpy_array_type)) != 0;
  return is_numpy ? read_numpy_array(object) : read_tensor(object);
}

}  // namespace flashway::python
