from tests.gpu.conftest import simulated, simulated_libraries  # noqa: F401
