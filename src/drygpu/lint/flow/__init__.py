"""An abstract interpreter for PyTorch programs.

It walks a program as Python would run it on a machine with several GPUs, but its values only say what is certain:
this tensor is on the CPU, that module is inside DataParallel, this number differs between ranks. Everything else
is `UNKNOWN`, and nothing is reported about an unknown value. The interpreter judges nothing itself: it announces
events, and the rules listen. Throughout the checker, `it` is the running `Interpreter`.
"""
