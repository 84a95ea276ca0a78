// The Python module, compiled once for each instruction set.
//
// A kernel takes the fields of its argument struct, in order, as Python ints (addresses
// included) and floats. The Python side checks shapes; nothing here knows of torch.
#pragma once

#include <Python.h>

#include "attention.h"
#include "copy.h"
#include "embed.h"
#include "linear.h"
#include "pack.h"
#include "recurrent.h"
#include "rowwise.h"
#include "stack.h"

namespace {

template <class Args, void (*Kernel)(const Args&)>
PyObject* call(PyObject*, PyObject* const* values, Py_ssize_t count) {
  static_assert(sizeof(void*) == 8, "every field must be 8 bytes");
  if (count * 8 != sizeof(Args)) return PyErr_Format(PyExc_TypeError, "expected %zu arguments", sizeof(Args) / 8);
  Args args;
  char* field = reinterpret_cast<char*>(&args);
  for (Py_ssize_t i = 0; i < count; ++i, field += 8) {
    if (PyLong_Check(values[i])) {
      const int64_t number = PyLong_AsLongLong(values[i]);
      std::memcpy(field, &number, 8);
    } else {
      const double number = PyFloat_AsDouble(values[i]);
      std::memcpy(field, &number, 8);
    }
  }
  if (PyErr_Occurred()) return nullptr;
  bool out_of_memory = false;
  Py_BEGIN_ALLOW_THREADS
  try {
    Kernel(args);
  } catch (const std::bad_alloc&) {
    out_of_memory = true;
  }
  Py_END_ALLOW_THREADS
  if (out_of_memory) return PyErr_NoMemory();
  return Py_NewRef(Py_None);  // In later headers, Py_RETURN_NONE omits the reference that 3.11 needs.
}

// The instruction sets beyond the portable one that this CPU can run, best first.
PyObject* cpu_instruction_sets(PyObject*, PyObject*) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return __builtin_cpu_supports("avx512f") ? Py_BuildValue("(ss)", "avx512", "avx2") : Py_BuildValue("(s)", "avx2");
  }
#endif
  return PyTuple_New(0);
}

#define KERNEL(name, Args) \
  {#name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call<Args, name>)), METH_FASTCALL, nullptr}

PyMethodDef methods[] = {
    KERNEL(linear, LinearArgs),
    KERNEL(pack, PackArgs),
    KERNEL(embed, EmbedArgs),
    KERNEL(rms_norm, RmsNormArgs),
    KERNEL(rotate, RotateArgs),
    KERNEL(exponential, ExponentialArgs),
    KERNEL(convolve, ConvolveArgs),
    KERNEL(delta, DeltaArgs),
    KERNEL(write_cache, WriteCacheArgs),
    KERNEL(attend, AttendArgs),
    KERNEL(run_stack, StackArgs),
    KERNEL(copy_tokens, CopyTokensArgs),
    KERNEL(borrow, BorrowArgs),
    {"cpu_instruction_sets", cpu_instruction_sets, METH_NOARGS, nullptr},
    {},
};

}  // namespace

#define DEFINE_MODULE(name)                                                            \
  PyMODINIT_FUNC PyInit_##name() {                                                     \
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, #name, nullptr, -1, methods}; \
    return PyModule_Create(&module);                                                   \
  }
