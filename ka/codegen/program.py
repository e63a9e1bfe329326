from ka.compiler.gpu.program import *

Program, Launches = GpuProgram, VariantChooser  # noqa: F405
