"""Doubles a matrix. It goes through DLPack, since the server's numpy bridge predates numpy 2."""

import numpy
import triton_python_backend_utils as backend


class TritonPythonModel:
    def execute(self, requests):
        inputs = [numpy.from_dlpack(request.inputs()[0]) for request in requests]
        return [backend.InferenceResponse([backend.Tensor.from_dlpack("Y", 2 * x)]) for x in inputs]
