// As host_defines.h. This one checks the compiler that nvcc drives, and we use no nvcc.
#pragma once
