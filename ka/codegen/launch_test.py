from ka.compiler.gpu.passes.launch_test import *
