"""Doubles a matrix."""

import triton_python_backend_utils as backend


class TritonPythonModel:
    def execute(self, requests):
        inputs = [request.inputs()[0].as_numpy() for request in requests]
        return [backend.InferenceResponse([backend.Tensor("Y", 2 * x)]) for x in inputs]
