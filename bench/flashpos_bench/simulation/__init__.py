"""Tools that run kernels without a GPU: the interpreter, the Gluon emulator, dry runs and work counts."""
