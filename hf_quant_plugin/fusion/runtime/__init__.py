"""Guards a plan, binds it to a module, and runs it on the kernels."""
