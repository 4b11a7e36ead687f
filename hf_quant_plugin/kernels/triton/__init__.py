"""The Triton kernels. They read the checkpoint's layout. Only `variants` can be imported without Triton."""
