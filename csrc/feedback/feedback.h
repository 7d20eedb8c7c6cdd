// Rounding with error feedback. Part of the cffi cdef.
#pragma once
