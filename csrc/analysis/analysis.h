// Statistics over long runs of floats. Part of the cffi cdef.
#pragma once
