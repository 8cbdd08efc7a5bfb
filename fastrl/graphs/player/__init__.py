"""Plays the graphs that TensorFlow defines in a kernel of our own. `playing.compile_scan` is the way in.

`lowering` turns one traced step into a program over one float32 arena. `checker` proves that the program stays inside
that arena, also when it comes from the cache. `kernel` plays it with six routines, of which the matrix product and the
element-wise map do nearly all the work. Each routine is compiled once, for all programs.

It plays layer norms, masks, recurrent cells, the trust-region step, second derivatives and sorting. The gradients of
convolutions stay in TensorFlow: oneDNN runs them about as efficiently as the kernel runs dense layers, and on images
the call into TensorFlow is a small part of an update.

A step is shared among threads as whole networks or as tiles of rows. Only the shapes decide where a sum is cut, so the
bits do not depend on the number of threads. Passing work between cores takes time, so the kernel times both ways as it
runs, and keeps a small step on one thread.

The tests compare every operation, and random graphs, with TensorFlow, at odd sizes and with NaN and infinities. They
also play altered programs between guard pages.
"""
