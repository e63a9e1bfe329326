from ka.launch.loading import LoadedKernel, compile_kernel  # noqa: F401  ALIAS
