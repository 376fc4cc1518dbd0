// NVIDIA's runtime headers include this file, but it comes in a wheel that torch does not install.
// It marks where a function runs, which means nothing to a compiler for the host.
#pragma once

#define __host__
#define __device__
#define __device_builtin__
#define __cudart_builtin__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)
#define CUDARTAPI
#define CUDARTAPI_CDECL
