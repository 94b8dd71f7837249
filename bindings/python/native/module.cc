// The extension module `flashway._kernels`.
#include <Python.h>

#include <sstream>

#include "cache.h"
#include "delta_rule.h"
#include "flashway/tune.h"
#include "signature.h"

namespace flashway::python {
namespace {

using Arrays = std::vector<Array>;

void run(Index step, const Numbers& code, const Reals& reals, const Arrays& arrays, Index wanted) {
  CallReader reader(code, reals, arrays);
  Executor* const threads = threads_for(arrays.at(0));
  without_gil([&] { run_step(static_cast<Step>(step), {wanted}, reader, threads); });
}

/// `report` gets each measurement. An exception in it ends the search.
void tune(const Numbers& code, const Reals& reals, const Arrays& arrays, double seconds,
          bool backward, const Array& q_sizes, const Array& kv_sizes, PyObject* report) {
  CallReader reader(code, reals, arrays);
  Request request(reader);
  request.call.options.executor = threads_for(arrays[0]);
  const auto progress = [&](double spent, const BlockTiming& timing) {
    const PyGILState_STATE state = PyGILState_Ensure();
    const bool failed =
        !Object(PyObject_CallFunction(report, "dnndd", spent, timing.blocks.q, timing.blocks.kv,
                                      timing.forward, timing.backward));
    PyGILState_Release(state);
    if (failed) throw PythonError();
  };
  const TuneOptions options{seconds, backward, q_sizes.copied<Index>(), kv_sizes.copied<Index>(),
                            progress};
  without_gil([&] { detail::tune_call(request.call, request.mask, options); });
}

/// The share that is skipped, and the tiles as TileMap prints them.
Object tile_map(const Numbers& code, const Arrays& arrays) {
  CallReader reader(code, {}, arrays);
  const AnyMask mask = read_mask(reader.choice<MaskCode>(), reader);
  const auto next = [&] { return reader.number(); };
  const TileMap map{
      mask, next(), next(), {{next(), next()}, next(), next(), next(), next(), next()}};
  std::ostringstream picture;
  picture << map;
  return owned(Py_BuildValue("ds", map.skipped(), picture.str().c_str()));
}

/// The width of the runs of square_masks.h, and the bytes of its two arrays.
Object store(const Numbers& code, const Arrays& arrays) {
  CallReader reader(code, {}, arrays);
  const Request request(reader);
  const auto bits = without_gil([&] { return detail::stored_bits(request.call, request.mask); });
  const SquareRuns found(bits);
  const auto bytes = [](const auto& list) {
    return bytes_of(list.data(), std::ssize(list) * Index{sizeof list[0]});
  };
  return owned(
      Py_BuildValue("nOO", found.width, bytes(found.runs).get(), bytes(bits.squares()).get()));
}

void use_types(PyObject* numpy_array, PyObject* node) {
  numpy_array_type = Py_NewRef(numpy_array);
  node_type = Py_NewRef(node);
}

void use_torch(PyObject* tensor, PyObject* parameter, PyObject* exchange) {
  const auto* const found =
      static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(exchange, "dlpack_exchange_api"));
  if (found == nullptr) throw PythonError();
  require(found->header.version.major == DLPACK_MAJOR_VERSION &&
              found->dltensor_from_py_object_no_sync != nullptr,
          "this PyTorch has another DLPack than flashway reads; install the newest of both");
  tensor_exchange = found;
  tensor_type = Py_NewRef(tensor);
  parameter_type = Py_NewRef(parameter);
}

/// Takes the functions' addresses.
void set_torch_threads(Index parallel_for, Index count) {
  torch_threads.parallel_for = std::bit_cast<TorchThreads::ParallelFor>(parallel_for);
  torch_threads.count_threads = std::bit_cast<TorchThreads::Count>(count);
}

const char* version() { return FLASHWAY_PYTHON_VERSION; }
Object xla_capsule() {
  return owned(PyCapsule_New(reinterpret_cast<void*>(xla_handler), nullptr, nullptr));
}

}  // namespace

PyMODINIT_FUNC PyInit__kernels() {  // NOLINT(*-identifier*,cert-dcl*): Python chooses the name.
  static PyMethodDef methods[] = {method<run>("run"),
                                  method<delta_rule>("delta_rule"),
                                  method<tune>("tune"),
                                  method<tile_map>("tile_map"),
                                  method<store>("store"),
                                  method<Signature::of>("signature"),
                                  method<use_types>("use_types"),
                                  method<use_torch>("use_torch"),
                                  method<set_torch_threads>("set_torch_threads"),
                                  method<xla_capsule>("xla_handler"),
                                  method<version>("version"),
                                  method<active_target>("active_target"),
                                  method<KernelCall::count>("calls"),
                                  method<KernelCall::seconds>("kernel_seconds"),
                                  method<cache::create>("cache_create"),
                                  method<cache::copy>("cache_copy"),
                                  method<cache::add_sequence>("cache_add_sequence"),
                                  method<cache::fork>("cache_fork"),
                                  method<cache::release>("cache_release"),
                                  method<cache::roll_back>("cache_roll_back"),
                                  method<cache::keep>("cache_keep"),
                                  method<cache::length>("cache_length"),
                                  method<cache::first_held>("cache_first_held"),
                                  method<cache::free_tokens>("cache_free_tokens"),
                                  method<cache::bytes_used>("cache_bytes_used"),
                                  method<cache::stated_types>("cache_stated_types"),
                                  method<cache::save>("cache_save"),
                                  method<cache::load>("cache_load"),
                                  method<cache::restore>("cache_restore"),
                                  method<cache::append>("cache_append"),
                                  method<cache::read>("cache_read"),
                                  method<cache::attend>("cache_attend"),
                                  {}};
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, "_kernels", {}, -1, methods, {}, {}, {}, {}};
  cache_full_error = PyErr_NewExceptionWithDoc(
      "flashway.CacheFull", "A `PagedCache` has too few free pages. Nothing has changed.",
      PyExc_RuntimeError, nullptr);
  Object module(PyModule_Create(&definition));
  if (!module || PyModule_AddObjectRef(module.get(), "CacheFull", cache_full_error) != 0)
    return nullptr;
  return module.release();
}

}  // namespace flashway::python
