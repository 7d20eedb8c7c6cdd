// What the verifier and the timer need from C. Part of the cffi cdef.
#pragma once
