cdef int spend(long long size) except -1
cpdef built(value)
cpdef steps(items)
cdef foresee(str name, subject, arguments)
