cdef extern from *:
    """
    #if defined(__GNUC__)
    #define fastrl_prefetch(address) __builtin_prefetch(address)
    #else
    #define fastrl_prefetch(address) ((void)(address))
    #endif
    """
    void prefetch "fastrl_prefetch"(const void* address) noexcept nogil
