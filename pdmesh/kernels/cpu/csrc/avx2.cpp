// The avx2 build of the kernels. setup.py gives it its compiler flags.
#include "module.h"

DEFINE_MODULE(_avx2)
