"""Ends a process whose parent is gone, even while its other threads never let go of the GIL."""

cdef extern from *:
    """
    #include <stdlib.h>
    #ifdef _WIN32
    #include <windows.h>
    static void fastrl_end_after(long parent, int seconds) {
        HANDLE process = OpenProcess(SYNCHRONIZE, FALSE, (DWORD)parent);
        if (process) WaitForSingleObject(process, INFINITE);
        Sleep(1000 * seconds);
        _Exit(1);
    }
    #else
    #include <unistd.h>
    static void fastrl_end_after(long parent, int seconds) {
        while (getppid() == parent) sleep(1);
        while (seconds--) sleep(1);
        _Exit(1);
    }
    #endif
    """
    void fastrl_end_after(long parent, int seconds) nogil


def end_after(long parent, int seconds):
    with nogil:
        fastrl_end_after(parent, seconds)
