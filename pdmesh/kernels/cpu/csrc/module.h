// The Python module, compiled once for each instruction set.
//
// A kernel takes the fields of its argument struct, in order, as Python ints (addresses
// included) and floats. The Python side checks shapes; nothing here knows of torch.
#pragma once

#include <Python.h>
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include <string>

#include "attention.h"
#include "copy.h"
#include "embed.h"
#include "experts.h"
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

// The instruction sets beyond the portable one that this CPU can run, best first and with spaces between.
PyObject* cpu_instruction_sets(PyObject*, PyObject*) {
  std::string names;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  unsigned features = 0, unused;
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  constexpr unsigned kAvxVnni = 1 << 4, kAvx512BFloat16 = 1 << 5;  // Not every compiler has names for them.
  if (vnni && features & kAvx512BFloat16) names += "avx512_bf16 ";
  if (vnni) names += "avx512_vnni ";
  if (avx512) names += "avx512 ";
  if (avx2 && features & kAvxVnni) names += "avx_vnni ";
  if (avx2) names += "avx2 ";
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) names += "neon_dot ";
#elif defined(__ARM_FEATURE_DOTPROD)
  names += "neon_dot ";
#endif
  return PyUnicode_FromString(names.c_str());
}

#define KERNEL(name, Args) \
  {#name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call<Args, name>)), METH_FASTCALL, nullptr}

PyMethodDef methods[] = {
    KERNEL(linear, LinearArgs),
    KERNEL(pack, PackArgs),
    KERNEL(embed, EmbedArgs),
    KERNEL(rms_norm, RmsNormArgs),
    KERNEL(rotate, RotateArgs),
    KERNEL(sigmoids, SigmoidArgs),
    KERNEL(convolve, ConvolveArgs),
    KERNEL(delta, DeltaArgs),
    KERNEL(write_cache, WriteCacheArgs),
    KERNEL(attend, AttendArgs),
    KERNEL(route, RouteArgs),
    KERNEL(run_experts, ExpertsArgs),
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
