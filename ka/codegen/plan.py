from ka.compiler.gpu.passes.plan import *

Plan = VariantPlan  # noqa: F405
