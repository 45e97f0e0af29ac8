from tests.gpu.conftest import simulated, simulated_libraries

__all__ = ["simulated", "simulated_libraries"]
